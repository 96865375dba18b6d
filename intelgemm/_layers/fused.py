"""Layers that run several Linears in one dispatch, on the same packed weights."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from intelgemm import _core
from intelgemm._base import checks
from intelgemm._layers import arrays, dtypes
from intelgemm._layers.dtypes import AnyDtype, Array, ArrayOrTensor
from intelgemm._layers.layer import Layer, SingleLayer, matrices_of, named_as_a_call
from intelgemm._layers.linear import Linear, matrix_of, plans_of
from intelgemm._layers.stacked import Stack
from intelgemm._layers.team import Team, planner_of, team_or_default, workers_of
from intelgemm._machine.cpu import candidate_isas

_Part = TypeVar("_Part", bound=Layer)

_PLANNED_EXPERTS = (1, 2, 4, 8, 16)  # a mixture has knobs for each of these numbers of active experts
ACTIVATIONS = "silu", "gelu", "gelu_tanh"
CLAMPED = "swigluoai"  # vLLM's name


class Clamped(NamedTuple):
    """gpt-oss's activation. It is `Gating` in cpp/kernels/kernels.h."""

    steepness: float = 1.702
    limit: float = 7.0


class _MlpParts(NamedTuple):
    """What a gated MLP is made of, which a mixture builds on."""

    gate: Linear
    up: Linear
    down: Linear
    weights: _core.MlpWeights
    gate_up_knobs: _core.KnobTable


def _by_name(name: str, parts: Iterable[_Part]) -> dict[str, _Part]:
    """Names each layer of a list as errors do: `experts[3]`."""
    if not isinstance(parts, Iterable) or isinstance(parts, str):
        raise TypeError(f"{name} must be a list of layers, got {type(parts).__name__}")
    named = {f"{name}[{index}]": part for index, part in enumerate(parts)}
    if not named:
        raise ValueError(f"{name} must hold at least one layer, got none")
    return named


def _require_same(parts: Mapping[str, Layer], *attributes: str) -> None:
    (first_name, first), *others = parts.items()
    for name, part in others:
        for attribute in attributes:
            wanted = getattr(first, attribute)
            given = getattr(part, attribute)
            if given != wanted:
                advice = "; give them all one Team object" if attribute == "team" else ""
                problem = f"the {attribute} of {first_name}, {wanted!r}, got {given!r}"
                raise ValueError(f"{name} must have {problem}{advice}")


def _team_and_activations(parts: dict[str, _Part], kind: type[_Part]) -> tuple[Team, str]:
    """Checks that all the parts are a `kind`, and returns the team and activations that they must share."""
    for name, part in parts.items():
        checks.of_type(name, part, kind, f"an intelgemm.{kind.__name__}")
    _require_same(parts, "team", "activations")
    first = next(iter(parts.values()))
    return first.team, first.activations


def _joint_knobs(layers: Sequence[Linear], copies: int = 1) -> _core.KnobTable:
    """Plans matrices on the same rows as one: each in whole panels, and in the largest one's format."""
    largest = max(layers, key=lambda layer: layer.oc)
    oc = copies * sum(layer.oc + -layer.oc % _core.PANEL_WIDTH for layer in layers)
    planner = planner_of(largest.team)
    return planner.table(largest.ic, oc, largest.activations, plans_of(largest).form).native


def _gating(activation: str | Clamped) -> tuple[int, float, float]:
    """The activation's code, steepness and limit."""
    if isinstance(activation, Clamped):
        return _core.GATE_ACTIVATIONS.index("clamped"), *activation
    return _core.GATE_ACTIVATIONS.index(activation), 0, 0


def _checked_activation(activation: str | Clamped, alpha: float | None, limit: float | None) -> str | Clamped:
    if isinstance(activation, Clamped):
        return activation
    if checks.choice("activation", activation, (*ACTIVATIONS, CLAMPED)) != CLAMPED:
        if (alpha, limit) != (None, None):
            raise ValueError(f"alpha and limit go with the activation {CLAMPED!r}, got {activation!r}")
        return activation
    usual = Clamped()
    return Clamped(
        steepness=usual.steepness if alpha is None else checks.real("alpha", alpha, 1e-30, 1e30),
        limit=usual.limit if limit is None else checks.real("limit", limit, 1e-30, 1e30),
    )


class MultiLinear(Layer):
    """Several Linears on the same x, which is quantized once: `q, k, v = MultiLinear([wq, wk, wv])(x)`.

    `out`, if given, is an array for each.
    """

    _returns_tuple = True

    def __init__(self, layers: Iterable[Linear]) -> None:
        parts = _by_name("layers", layers)
        checks.integer("the number of layers", len(parts), 1, _core.MAX_OUTPUTS)
        team, activations = _team_and_activations(parts, Linear)
        _require_same(parts, "ic")
        linears = list(parts.values())
        matrices = [matrix_of(layer) for layer in linears]
        op = _core.Linear(_core.ROUNDINGS[activations], matrices, _joint_knobs(linears))
        self._bind(op, team, activations, matrices, *(matrix.oc for matrix in matrices))
        self._layers = linears

    @named_as_a_call
    def _call(
        self,
        x: ArrayOrTensor,
        *,
        out: Sequence[ArrayOrTensor] | None = None,
        scales: ArrayOrTensor | None = None,
        out_dtype: AnyDtype | None = None,
    ) -> tuple[ArrayOrTensor, ...]:
        checks.of_type("out", out, tuple | list | None, f"a tuple of {len(self._ocs)} arrays")
        if out is not None and len(out) != len(self._ocs):
            raise ValueError(f"out must hold {len(self._ocs)} arrays, got {len(out)}")
        return tuple(self._run(x, out or [None] * len(self._ocs), scales, out_dtype))

    if TYPE_CHECKING:
        __call__ = _call

    def __repr__(self) -> str:
        return f"<intelgemm.MultiLinear ic={self.ic} oc={self._ocs}>"


class GatedMLP(SingleLayer):
    """down(activation(gate(x)) * up(x)), with float32 in between. It is called as a Linear is.

    `activation` is "silu", "gelu" or "gelu_tanh". With gpt-oss's "swigluoai", down takes
    g * sigmoid(alpha * g) * (u + 1), where g is gate(x) up to `limit`, and u is up(x) within that on both
    sides. Those default to 1.702 and 7.
    """

    def __init__(
        self,
        gate: Linear,
        up: Linear,
        down: Linear,
        *,
        activation: str | Clamped = "silu",
        alpha: float | None = None,
        limit: float | None = None,
    ) -> None:
        activation = _checked_activation(activation, alpha, limit)
        team, activations = _team_and_activations({"gate": gate, "up": up, "down": down}, Linear)
        _require_same({"gate": gate, "up": up}, "ic", "oc")
        if down.ic != gate.oc:
            raise ValueError(f"down's ic must be gate's oc, {gate.oc}, got {down.ic}")
        weights = _core.MlpWeights(matrix_of(gate), matrix_of(up), matrix_of(down), *_gating(activation))
        gate_up_knobs = _joint_knobs([gate, up])
        op = _core.GatedMlp(_core.ROUNDINGS[activations], weights, gate_up_knobs, plans_of(down).native)
        self._bind(op, team, activations, [matrix_of(gate), matrix_of(up), matrix_of(down)], down.oc)
        self._parts = _MlpParts(gate, up, down, weights, gate_up_knobs)
        self._activation = activation

    def __repr__(self) -> str:
        width = self._parts.gate.oc
        activation = CLAMPED if isinstance(self._activation, Clamped) else self._activation
        return f"<intelgemm.GatedMLP ic={self.ic} width={width} oc={self.oc} {activation}>"


def parts_of(mlp: GatedMLP) -> _MlpParts:
    return mlp._parts


def hidden_rows(mlp: GatedMLP, x: Array) -> Array:
    """The rows that the MLP's down matrix takes, for these float32 rows."""
    parts = parts_of(mlp)
    width = parts.gate.oc
    padding = (0, 0), (0, -width % _core.PANEL_WIDTH)  # the kernel takes whole lines
    gate, up = MultiLinear([parts.gate, parts.up])(x)
    if width % _core.PANEL_WIDTH:
        gate = np.pad(gate, padding)
        up = np.pad(up, padding)
    _core.gate_rows(candidate_isas()[0], gate, up, *_gating(mlp._activation), out=gate)
    return np.asarray(gate[:, :width])


def _typical(experts: Sequence[GatedMLP]) -> _MlpParts:
    """The first expert of the commonest width. A mixture is planned as if all were like it."""
    widths = [parts_of(expert).gate.oc for expert in experts]
    commonest, _ = Counter(widths).most_common(1)[0]
    return parts_of(experts[widths.index(commonest)])


class MoE(Layer):
    """A mixture of GatedMLP experts, and optionally a `shared` one that every row goes through.

    Call it as `moe(x, ids, weights)` or with `out=y`. `ids` and `weights` are [..., top_k], and an id
    of -1 is no expert. A row's result is the float32 sum of weight * expert(x) in the order of its
    ids, plus shared(x), rounded once to x's dtype.
    """

    def __init__(self, experts: Iterable[GatedMLP], shared: GatedMLP | None = None) -> None:
        parts = _by_name("experts", experts)
        routed = list(parts.values())
        if shared is not None:
            parts["shared"] = shared
        team, activations = _team_and_activations(parts, GatedMLP)
        _require_same(parts, "ic", "oc")

        typical = _typical(routed)
        gate_up_knobs = [_joint_knobs([typical.gate, typical.up], count) for count in _PLANNED_EXPERTS]
        down_knobs = [_joint_knobs([typical.down], count) for count in _PLANNED_EXPERTS]
        shared_knobs = None if shared is None else parts_of(shared).gate_up_knobs
        weights = [parts_of(mlp).weights for mlp in parts.values()]
        op = _core.Moe(_core.ROUNDINGS[activations], weights, shared_knobs, gate_up_knobs, down_knobs)
        matrices = [matrix for mlp in parts.values() for matrix in matrices_of(mlp)]
        self._bind(op, team, activations, matrices, routed[0].oc)
        self._experts = routed
        self._shared = shared

    @classmethod
    def from_stacked(
        cls,
        w13: ArrayOrTensor,
        w2: ArrayOrTensor,
        w13_scale: ArrayOrTensor | None = None,
        w2_scale: ArrayOrTensor | None = None,
        *,
        w13_bias: ArrayOrTensor | None = None,
        w2_bias: ArrayOrTensor | None = None,
        interleaved: bool | None = None,
        activation: str = "silu",
        alpha: float | None = None,
        limit: float | None = None,
        shared: GatedMLP | None = None,
        team: Team | None = None,
        activations: str = "int8",
    ) -> "MoE":
        """Packs experts as SGLang and vLLM hold them, on all of the team's threads.

        Args:
            w13, w2: [E, 2N, K] with the gate's rows first, and [E, K, N]. int8 is taken bit for bit, with a
                scale for each row. Floats have no scales, and are quantized.
            interleaved: the rows of gate and up alternate instead. "swigluoai" needs it said, since engines
                differ.
        """
        checks.choice("activations", activations, checks.PLANES)
        gating = _checked_activation(activation, alpha, limit)
        if interleaved is None and isinstance(gating, Clamped):
            raise ValueError(
                f"with {CLAMPED!r}, interleaved must say whether the rows of gate and up alternate"
            )
        gate_up = Stack("w13", w13, w13_scale, w13_bias)
        down = Stack("w2", w2, w2_scale, w2_bias)
        experts, hidden, width = down.weights.shape
        if gate_up.weights.shape != (experts, 2 * width, hidden):
            shapes = f"{[experts, 2 * width, hidden]} to go with w2, got {list(gate_up.weights.shape)}"
            raise ValueError(f"w13 must have shape {shapes}")
        halves = slice(width), slice(width, None)
        if interleaved is not None and checks.flag("interleaved", interleaved):
            halves = slice(0, None, 2), slice(1, None, 2)

        team = team_or_default(team)
        workers_of(team).make_room(3 * down.weights.size, "the experts")
        gates, ups = (gate_up.layers(rows, team, activations) for rows in halves)
        downs = down.layers(slice(None), team, activations)
        return cls(
            [GatedMLP(*parts, activation=gating) for parts in zip(gates, ups, downs, strict=True)], shared
        )

    @property
    def oc(self) -> int:
        """The width of the output."""
        return self._ocs[0]

    @named_as_a_call
    def _call(
        self,
        x: ArrayOrTensor,
        ids: ArrayOrTensor,
        weights: ArrayOrTensor,
        *,
        out: ArrayOrTensor | None = None,
        scales: ArrayOrTensor | None = None,
        out_dtype: AnyDtype | None = None,
    ) -> ArrayOrTensor:
        ids = arrays.as_array("ids", ids)
        weights = arrays.as_array("weights", weights)
        if ids.dtype.kind not in "iu":
            raise TypeError(f"ids must be an array of integers, got {ids.dtype}")
        if not dtypes.is_float(weights.dtype):
            raise TypeError(f"weights must be an array of floats, got {weights.dtype}")
        if hasattr(x, "shape") and (ids.ndim == 0 or ids.shape[:-1] != x.shape[:-1]):
            wanted = ", ".join([*map(str, x.shape[:-1]), "top_k"])
            raise ValueError(f"ids must have shape [{wanted}], got {list(ids.shape)}")
        if weights.shape != ids.shape:
            shapes = f"{list(ids.shape)}, got {list(weights.shape)}"
            raise ValueError(f"weights must have the shape of ids, {shapes}")
        # The extension checks the ids, but the cast might wrap a large unsigned one to -1 first.
        if ids.dtype.kind == "u" and int(ids.max(initial=0)) >= len(self._experts):
            raise ValueError(f"ids must be from 0 to {len(self._experts) - 1}, got {int(ids.max())}")
        with _core.DefaultFloatMode():
            ids = ids.astype(np.int64, order="C")
            weights = weights.astype(np.float32, order="C")
        top_k = ids.shape[-1] if ids.ndim else 0
        routing = _core.address(ids), _core.address(weights), top_k
        return self._run(x, [out], scales, out_dtype, routing)[0]

    if TYPE_CHECKING:
        __call__ = _call

    def __repr__(self) -> str:
        shared = "" if self._shared is None else " and a shared one"
        return f"<intelgemm.MoE ic={self.ic} oc={self.oc} of {len(self._experts)} experts{shared}>"


FusedLayer = MultiLinear | GatedMLP | MoE


def arguments_of(layer: FusedLayer) -> dict[str, object]:
    """The keyword arguments that build this layer again."""
    if isinstance(layer, MultiLinear):
        return {"layers": layer._layers}
    if isinstance(layer, MoE):
        return {"experts": layer._experts, "shared": layer._shared}
    parts = parts_of(layer)
    matrices = {"gate": parts.gate, "up": parts.up, "down": parts.down}
    activation = layer._activation
    if isinstance(activation, Clamped):
        return {**matrices, "activation": CLAMPED, "alpha": activation.steepness, "limit": activation.limit}
    return {**matrices, "activation": activation}
