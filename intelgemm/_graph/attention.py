"""Causal attention, with its heads and its windows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from intelgemm import _core
from intelgemm._files.names import FULL, SLIDING
from intelgemm._graph.model import Model
from intelgemm._graph.settings import Settings
from intelgemm._graph.steps import Folds, Loaded, Projection, Step, Wires, linear
from intelgemm._graph.tensors import FAST, Module, Vector, Weights
from intelgemm._graph.trial import Trial
from intelgemm._graph.values import Node, Recut, Value

Window = int | None  # the positions that a query sees, its own included; None for all
_Slides = Callable[[int], bool]


class Attention(Step):
    """Its state is the keys and values. Without `v`, a value is the start of its key.

    With a `lender`, it reads that step's state, and has only queries. A `selection` comes from an indexer.
    """

    kind, folds = "attention", Folds.ALL

    def __init__(self, *inputs: Value, scale: float, window: Window = None, **options: Any) -> None:
        sinks, selection, lender = (options.pop(name, None) for name in ("sinks", "selection", "lender"))
        if options:
            raise TypeError(f"attention has no option {', '.join(options)}")
        self.stored: tuple[Value, ...] = lender.stored if lender else inputs[1:]
        if inputs[0].size != self.stored[0].size or self.stored[0].heads != self.stored[-1].heads:
            raise ValueError("keys must have the size of the queries, and as many heads as the values")
        self._sinks = [Vector(str(sinks), inputs[0].heads)] if sinks else []
        super().__init__(*inputs, *filter(None, [selection]), tensors=self._sinks)
        self._scale, self.window = scale, min(window or _core.MAX_POSITIONS, _core.MAX_POSITIONS)
        self._selects, self._lender = bool(selection), lender
        self._natives: dict[int, _core.Step] = {}  # by their planes
        self._trial: Trial | None = None
        self._is_lent = False
        if lender:
            lender._is_lent = True

    def problem(self) -> str | None:
        queries, keys = self.inputs[0].heads, self.stored[0].heads
        if queries % keys:
            return f"num_attention_heads, {queries}, must be a multiple of num_key_value_heads, {keys}"
        return None

    def balance_neighbours(self, weights: Weights, uses: Mapping[Node, int]) -> None:
        if len(self.stored) < 2 or self._lender or self._is_lent:
            return
        values, output = self.stored[1], self.outputs[0]
        whole = values.whole if isinstance(values, Recut) else values
        maker, reader = whole.sources[0], output.projection
        is_read_once = uses[whole] == uses[values] == uses[output] == 1
        if (
            is_read_once
            and isinstance(maker, Projection)
            and isinstance(reader, Projection)
            and len(reader.matrices) == 1
        ):
            weights.balance_values(
                maker.matrices[maker.outputs.index(whole)], reader.matrices[0], values.heads
            )

    def load(self, weights: Weights, wires: Wires) -> Loaded:
        count, lender = len(self.inputs) - self._selects, self._lender
        sinks = weights.vector(self._sinks[0]) if self._sinks else np.empty(0, np.float32)
        selection = wires.inputs[-1].pieces[0] if self._selects else None
        rest = self.window, self._scale, wires.inputs[:count], wires.outputs[0], sinks, selection
        for planes in (1, 2):
            self._natives[planes] = _core.Attention(planes, *rest, lender and lender._natives[planes])
        if weights.options.activations != FAST or weights.are_made_up:
            return Loaded(self._natives[1 if weights.options.activations == FAST else 2])
        if lender and lender._trial:
            return Loaded(self._natives[2], fast=(self._natives[1], lender._trial))
        self._trial = Trial(self.inputs[:count], wires.inputs[:count], self.outputs[0].size, self._scale)
        return Loaded(self._natives[2], fast=(self._natives[1], self._trial))


def attend(q: Value, k: Value, v: Value, *, scale: float | None = None, **options: Any) -> Value:
    """`scale` multiplies the scores, and is one over the root of a head's size by default.

    The options are `window`, and `sinks`: a score for each head, which joins the softmax and has no value.
    """
    return Attention(q, k, v, scale=scale or q.size**-0.5, **options).new_output(q.heads, v.size)


def attend_like(q: Value, earlier: Value) -> Value:
    """Attends to the keys and values of the `attend` that gave `earlier`, with its scale and window."""
    (lender,) = earlier.sources
    assert isinstance(lender, Attention)
    step = Attention(q, scale=lender._scale, window=lender.window, lender=lender)
    return step.new_output(q.heads, earlier.size)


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


def read_windows(model: Model, window: Window, slides: _Slides = lambda _: True) -> list[Window]:
    """For each layer. `layer_types` says which ones have the window, or where that is not given, `slides`."""
    allowed = [FULL, SLIDING] if window else [FULL]
    defaults = [allowed[bool(window) and slides(layer)] for layer in range(model.layer_count)]
    kinds = model.settings.per_layer("layer_types", allowed, defaults)
    return [window if kind == SLIDING else None for kind in kinds]
