"""Layers that run several Linears in one dispatch, on the same packed weights."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from intelgemm import _core
from intelgemm._base import checks
from intelgemm._layers import arrays, dtypes
from intelgemm._layers.layer import PICKLE_VERSION, Layer, SingleLayer, check_pickle_version, named_as_a_call
from intelgemm._layers.linear import Linear
from intelgemm._layers.team import Team, planner_of

_Part = TypeVar("_Part", bound=Layer)

_PLANNED_EXPERTS = (1, 2, 4, 8, 16)
ACTIVATIONS = "silu", "gelu", "gelu_tanh"


class Clamped(NamedTuple):
    """gpt-oss's activation, which only the decoder gives. It is `Gating` in cpp/kernels/kernels.h."""

    steepness: float
    limit: float


def _listed(name: str, parts: Any) -> dict[str, Any]:
    if not isinstance(parts, Iterable) or isinstance(parts, str):
        raise TypeError(f"{name} must be a list of layers, got {type(parts).__name__}")
    if not (named := {f"{name}[{index}]": part for index, part in enumerate(parts)}):
        raise ValueError(f"{name} must hold at least one layer, got none")
    return named


def _require_same(parts: dict[str, Any], *attributes: str) -> None:
    (first_name, first), *others = parts.items()
    for name, part in others:
        for attribute in attributes:
            if (theirs := getattr(part, attribute)) != (wanted := getattr(first, attribute)):
                advice = "; give them all one Team object" if attribute == "team" else ""
                problem = f"the {attribute} of {first_name}, {wanted!r}, got {theirs!r}"
                raise ValueError(f"{name} must have {problem}{advice}")


def _common(parts: dict[str, _Part], kind: type[_Part]) -> tuple[Team, str]:
    for name, part in parts.items():
        checks.of_type(name, part, kind, f"an intelgemm.{kind.__name__}")
    _require_same(parts, "team", "activations")
    first = next(iter(parts.values()))
    return first.team, first.activations


def _knobs(layers: Sequence[Linear], copies: int = 1) -> _core.KnobTable:
    """Matrices on the same rows are planned as one, each in whole panels, and in the largest one's format."""
    largest = max(layers, key=lambda layer: layer.oc)
    oc = copies * sum(layer.oc + -layer.oc % _core.PANEL_WIDTH for layer in layers)
    return planner_of(largest.team).table(largest.ic, oc, largest.activations, largest._plans.form).native


class MultiLinear(Layer):
    """Several Linears on the same x, which is quantized once: `q, k, v = MultiLinear([wq, wk, wv])(x)`.

    `out`, if given, is an array for each.
    """

    _returns_tuple = True

    def __init__(self, layers: Iterable[Linear]) -> None:
        parts = _listed("layers", layers)
        checks.integer("the number of layers", len(parts), 1, _core.MAX_OUTPUTS)
        team, activations = _common(parts, Linear)
        _require_same(parts, "ic")
        matrices = [layer._matrix for layer in parts.values()]
        op = _core.Linear(_core.ROUNDINGS[activations], matrices, _knobs(list(parts.values())))
        self._bind(op, team, activations, matrices, *(matrix.oc for matrix in matrices))
        self._layers: list[Linear] = list(parts.values())

    @named_as_a_call
    def _call(self, x: Any, *, out: Any = None, scales: Any = None, out_dtype: Any = None) -> tuple[Any, ...]:
        checks.of_type("out", out, tuple | list | None, f"a tuple of {len(self._ocs)} arrays")
        if out is not None and len(out) != len(self._ocs):
            raise ValueError(f"out must hold {len(self._ocs)} arrays, got {len(out)}")
        return tuple(self._run(x, out or [None] * len(self._ocs), scales, out_dtype))

    if TYPE_CHECKING:
        __call__ = _call

    def __repr__(self) -> str:
        return f"<intelgemm.MultiLinear ic={self.ic} oc={self._ocs}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (PICKLE_VERSION, "MultiLinear", {"layers": self._layers})


class GatedMLP(SingleLayer):
    """down(activation(gate(x)) * up(x)), with float32 in between. It is called as a Linear is.

    `activation` is "silu", "gelu" or "gelu_tanh".
    """

    def __init__(self, gate: Linear, up: Linear, down: Linear, *, activation: str | Clamped = "silu") -> None:
        team, activations = _common({"gate": gate, "up": up, "down": down}, Linear)
        _require_same({"gate": gate, "up": up}, "ic", "oc")
        if down.ic != gate.oc:
            raise ValueError(f"down's ic must be gate's oc, {gate.oc}, got {down.ic}")
        matrices = [gate._matrix, up._matrix, down._matrix]
        if isinstance(activation, Clamped):
            name, numbers = "clamped", activation
        else:
            name, numbers = checks.choice("activation", activation, ACTIVATIONS), Clamped(0, 0)
        code = _core.GATE_ACTIVATIONS.index(name)
        weights = _core.MlpWeights(gate._matrix, up._matrix, down._matrix, code, *numbers)
        first = _knobs([gate, up])
        op = _core.GatedMlp(_core.ROUNDINGS[activations], weights, first, down._plans.native)
        self._bind(op, team, activations, matrices, down.oc)
        self._weights, self._width, self._activation = weights, gate.oc, activation
        self._first_knobs = first
        self._parts = {"gate": gate, "up": up, "down": down}

    def __repr__(self) -> str:
        return f"<intelgemm.GatedMLP ic={self.ic} width={self._width} oc={self.oc} {self._activation}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (PICKLE_VERSION, "GatedMLP", {**self._parts, "activation": self._activation})


class MoE(Layer):
    """A mixture of GatedMLP experts, and optionally a `shared` one that every row goes through.

    Call it as `moe(x, ids, weights)` or with `out=y`. `ids` and `weights` are [..., top_k], and an id
    of -1 is no expert. A row's result is the float32 sum of weight * expert(x) in the order of its
    ids, plus shared(x), rounded once to x's dtype.
    """

    def __init__(self, experts: Iterable[GatedMLP], shared: GatedMLP | None = None) -> None:
        parts = _listed("experts", experts)
        routed: list[GatedMLP] = list(parts.values())
        parts |= {} if shared is None else {"shared": shared}
        team, activations = _common(parts, GatedMLP)
        _require_same(parts, "ic", "oc")
        ((width, _),) = Counter(expert._width for expert in routed).most_common(1)
        gate, up, down = next(expert for expert in routed if expert._width == width)._parts.values()
        weights = [part._weights for part in parts.values()]
        first, second = ([_knobs(own, count) for count in _PLANNED_EXPERTS] for own in ([gate, up], [down]))
        op = _core.Moe(_core.ROUNDINGS[activations], weights, shared and shared._first_knobs, first, second)
        matrices = [matrix for part in parts.values() for matrix in part._matrices]
        self._bind(op, team, activations, matrices, routed[0].oc)
        self._experts, self._shared = routed, shared

    @property
    def oc(self) -> int:
        """The width of the output."""
        return self._ocs[0]

    @named_as_a_call
    def _call(
        self, x: Any, ids: Any, weights: Any, *, out: Any = None, scales: Any = None, out_dtype: Any = None
    ) -> Any:
        ids, weights = arrays.as_array("ids", ids), arrays.as_array("weights", weights)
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
        # A large unsigned id might wrap to -1.
        if ids.dtype.kind == "u" and (largest := int(ids.max(initial=0))) >= len(self._experts):
            raise ValueError(f"ids must be from 0 to {len(self._experts) - 1}, got {largest}")
        with _core.DefaultFloatMode():
            ids, weights = ids.astype(np.int64, order="C"), weights.astype(np.float32, order="C")
        routing = _core.address(ids), _core.address(weights), ids.shape[-1] if ids.ndim else 0
        return self._run(x, [out], scales, out_dtype, routing)[0]

    if TYPE_CHECKING:
        __call__ = _call

    def __repr__(self) -> str:
        shared = "" if self._shared is None else " and a shared one"
        return f"<intelgemm.MoE ic={self.ic} oc={self.oc} of {len(self._experts)} experts{shared}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (PICKLE_VERSION, "MoE", {"experts": self._experts, "shared": self._shared})


def _unpickle(version: int, *state: Any) -> Layer:
    """Stored pickles name this function; see _pickles.py."""
    check_pickle_version(version)
    kind, arguments = state
    layer: Layer = {"MultiLinear": MultiLinear, "GatedMLP": GatedMLP, "MoE": MoE}[kind](**arguments)
    return layer
