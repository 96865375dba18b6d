"""Causal attention, with its heads and its windows."""

from collections.abc import Callable
from dataclasses import dataclass

from intelgemm import _core
from intelgemm._decoder.model import Model
from intelgemm._decoder.settings import Settings
from intelgemm._decoder.steps import Folds, Loaded, Step, Wires, linear
from intelgemm._decoder.tensors import FAST, Module, Weights
from intelgemm._decoder.trial import Trial
from intelgemm._decoder.values import Value

Window = int | None  # the positions that a query sees, its own included; None for all


class Attention(Step):
    """Its state is the keys and values. Without `v`, a value is the start of its key."""

    kind, folds = "attention", Folds.ALL

    def __init__(self, q: Value, k: Value, v: Value | None, scale: float, window: Window) -> None:
        if q.size != k.size or (v and v.heads != k.heads):
            raise ValueError("keys must have the size of the queries, and as many heads as the values")
        super().__init__(*filter(None, (q, k, v)))
        self._scale, self._window = scale, min(window or _core.MAX_POSITIONS, _core.MAX_POSITIONS)

    def problem(self) -> str | None:
        queries, keys = self.inputs[0].heads, self.inputs[1].heads
        if queries % keys:
            return f"num_attention_heads, {queries}, must be a multiple of num_key_value_heads, {keys}"
        return None

    def load(self, weights: Weights, wires: Wires) -> Loaded:
        fast, precise = (
            _core.Attention(planes, self._window, self._scale, wires.inputs, wires.outputs[0])
            for planes in (1, 2)
        )
        if weights.options.activations != FAST:
            return Loaded(precise)
        if weights.are_made_up:
            return Loaded(fast)
        return Loaded(
            precise, fast=(fast, Trial(self.inputs, wires.inputs, self.outputs[0].size, self._scale))
        )


def attend(q: Value, k: Value, v: Value, *, scale: float | None = None, window: Window = None) -> Value:
    """`scale` multiplies the scores, and is one over the root of a head's size by default."""
    return Attention(q, k, v, scale or q.size**-0.5, window).new_output(q.heads, v.size)


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int
    size: int

    def project(self, x: Value, module: Module, bias: bool = False) -> tuple[Value, Value, Value]:
        """Through the module's q_proj, k_proj and v_proj."""
        q = linear(x, module.q_proj, self.queries * self.size, bias)
        k = linear(x, module.k_proj, self.keys * self.size, bias)
        v = linear(x, module.v_proj, self.keys * self.size, bias)
        return q.in_heads(self.queries), k.in_heads(self.keys), v.in_heads(self.keys)


def read_heads(model: Model, keys: int | None = None, size: int | None = None) -> Heads:
    """By default each query head has a key head of its own, and the heads add up to the hidden size."""
    settings = model.settings
    queries = settings.size("num_attention_heads")
    if keys is None or settings.is_null("num_key_value_heads"):
        keys = queries
    size = settings.size("head_dim", size or model.hidden // queries, high=_core.MAX_HEAD_SIZE)
    return Heads(queries, settings.size("num_key_value_heads", keys), size)


def read_window(settings: Settings, default: Window = 4096) -> Window:
    if settings.is_null("sliding_window") or (default is None and "sliding_window" not in settings):
        return None
    return settings.size("sliding_window", default, high=1 << 40)


def read_windows(
    model: Model, window: Window, slides: Callable[[int], bool] = lambda layer: True
) -> list[Window]:
    """For each layer. `layer_types` says which ones have the window, or where that is not given, `slides`."""
    settings = model.settings
    if "layer_types" not in settings:
        return [window if slides(layer) else None for layer in range(model.layer_count)]
    kinds = settings.items("layer_types")
    allowed = ["full_attention", "sliding_attention"] if window else ["full_attention"]
    if wrong := [kind for kind in kinds if kind not in allowed]:
        raise settings.error(
            f"with this sliding_window, layer_types can hold {' or '.join(allowed)}, got {wrong[0]!r:.60}"
        )
    if len(kinds) != model.layer_count:
        raise settings.error(f"layer_types must name {model.layer_count} layers, got {len(kinds)}")
    return [window if kind == "sliding_attention" else None for kind in kinds]
