"""Causal attention, with its heads and its windows."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from intelgemm import _core
from intelgemm._files.names import FULL, SLIDING
from intelgemm._graph.model import Model
from intelgemm._graph.modules import Module
from intelgemm._graph.settings import Settings
from intelgemm._graph.step import Bound, Folds, Step, Wires
from intelgemm._graph.steps import Projection, linear
from intelgemm._graph.values import NO_FLOATS, Node, Reshaped, Value
from intelgemm._weights.parameters import Parameter, ValuesAndOutput, Vector
from intelgemm._weights.stores import PackedWeights

Window = int | None  # the positions that a query sees, its own included; None for all


class Attention(Step):
    """Attention of queries to the keys and values in a cache. It is bound with two planes, for precision.

    Args:
        operands: the queries, keys and values. In latent attention a value is the start of its key, so
            there are only two. With a `kv_source` there are only the queries.
        scale: of the scores.
        sinks: a tensor with a score for each head, which joins the softmax and has no value.
        selection: the positions that each token sees, from an indexer.
        kv_source: the earlier step whose cached keys and values it reads.
        foreign_index: if that step is the target's, its index there.
    """

    kind = "attention"
    folds = Folds.ALL

    def __init__(
        self,
        *operands: Value,
        scale: float,
        window: Window = None,
        sinks: Module | None = None,
        selection: Value | None = None,
        kv_source: "Attention | None" = None,
        foreign_index: int | None = None,
    ) -> None:
        inputs = operands if selection is None else (*operands, selection)
        super().__init__(*inputs)
        self.operands = operands
        self.scale = scale
        self.window = min(window or _core.MAX_POSITIONS, _core.MAX_POSITIONS)
        self.kv_source = kv_source
        self.foreign_index = foreign_index
        self.planes = 2  # of its cache, if it has one
        self.cached: tuple[Value, ...] = kv_source.cached if kv_source else operands[1:]
        self.shares_its_cache = False
        if kv_source and foreign_index is None:
            kv_source.shares_its_cache = True
        self._has_selection = selection is not None
        self._sinks = None if sinks is None else Vector(str(sinks), operands[0].heads)
        self._natives: dict[int, _core.Attention] = {}  # by their number of planes

        keys, values = self.cached[0], self.cached[-1]
        if operands[0].size != keys.size or keys.heads != values.heads:
            raise ValueError("keys must have the size of the queries, and as many heads as the values")

    def parameters(self) -> Iterable[Parameter]:
        return [self._sinks] if self._sinks else []

    def problem(self) -> str | None:
        queries = self.operands[0].heads
        keys = self.cached[0].heads
        if queries % keys:
            return f"num_attention_heads, {queries}, must be a multiple of num_key_value_heads, {keys}"
        return None

    def matrices_around(self, uses: Mapping[Node, int]) -> ValuesAndOutput | None:
        """The matrix that makes its values and the one that reads its result, if nothing else sees either.

        Only then can factors move from the one to the other. `uses` counts the nodes that read each.
        """
        if len(self.operands) < 3 or self.shares_its_cache:
            return None
        values = self.operands[2]
        row = values.whole if isinstance(values, Reshaped) else values
        result = self.outputs[0]
        before = row.sources[0]
        after = result.projection
        if not (isinstance(before, Projection) and isinstance(after, Projection)):
            return None
        if any(uses[value] != 1 for value in (row, values, result)) or len(after.matrices) != 1:
            return None
        return ValuesAndOutput(before.matrices[before.outputs.index(row)], after.matrices[0], values.heads)

    def bind(self, weights: PackedWeights, wires: Wires) -> Bound:
        operands = wires.inputs[: len(self.operands)]
        selection = wires.inputs[-1].pieces[0] if self._has_selection else None
        sinks = weights.vectors[self._sinks] if self._sinks else NO_FLOATS
        self.planes = 2
        for planes in (1, 2):
            self._natives[planes] = _core.Attention(
                planes=planes,
                window=self.window,
                scale=self.scale,
                inputs=operands,
                out=wires.outputs[0],
                sinks=sinks,
                selection=selection,
                kv_source=self.kv_source.with_planes(planes) if self.kv_source else None,
                foreign_kv_step=self.foreign_index,
            )
        return Bound(self.native)

    @property
    def native(self) -> _core.Attention:
        """With as many planes as the cache that it reads has."""
        return self.with_planes((self.kv_source or self).planes)

    def with_planes(self, planes: int) -> _core.Attention:
        """Its native step, once it is bound. Steps that share a cache must have the same number."""
        return self._natives[planes]


def attend(
    q: Value,
    k: Value,
    v: Value,
    *,
    scale: float | None = None,
    window: Window = None,
    sinks: Module | None = None,
) -> Value:
    """Causal attention. `scale` multiplies the scores, and by default is 1 / sqrt(a head's size)."""
    step = Attention(q, k, v, scale=scale or q.size**-0.5, window=window, sinks=sinks)
    return step.new_output(q.heads, v.size)


def attend_like(q: Value, earlier: Value) -> Value:
    """Attends to the keys and values of the `attend` that gave `earlier`, with its scale and window."""
    (source,) = earlier.sources
    assert isinstance(source, Attention)
    step = Attention(q, scale=source.scale, window=source.window, kv_source=source)
    return step.new_output(q.heads, earlier.size)


def attend_in_target(model: Model, q: Value, has_window: bool) -> Value:
    """Attends to the keys and values of the target's last layer of that kind that has any."""
    assert model.target
    sources = [
        (index, step)
        for index, step in enumerate(model.target.steps)
        if isinstance(step, Attention)
        and not step.kv_source
        and (step.window < _core.MAX_POSITIONS) == has_window
    ]
    if not sources or sources[-1][1].cached[0].size != q.size:
        raise model.settings.error(f"it reads keys of size {q.size}, which the model has not in such a layer")
    index, source = sources[-1]
    step = Attention(q, scale=source.scale, window=source.window, kv_source=source, foreign_index=index)
    return step.new_output(q.heads, source.cached[-1].size)


@dataclass(frozen=True)
class Heads:
    """The numbers of query heads and of key heads, and the size of each."""

    queries: int
    keys: int
    size: int

    def project(self, x: Value, module: Module, bias: bool = False) -> tuple[Value, Value, Value]:
        """The queries, keys and values, from the module's q_proj, k_proj and v_proj."""
        q = linear(x, module.q_proj, self.queries * self.size, bias)
        k = linear(x, module.k_proj, self.keys * self.size, bias)
        v = linear(x, module.v_proj, self.keys * self.size, bias)
        return q.in_heads(self.queries), k.in_heads(self.keys), v.in_heads(self.keys)


def read_heads(model: Model, keys: int | None = None, size: int | None = None) -> Heads:
    """The model's heads. `keys` and `size` are defaults.

    Without them, each query head has a key head of its own, and the heads add up to the hidden size.
    """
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
    model: Model, window: Window, slides: Callable[[int], bool] = lambda _: True
) -> list[Window]:
    """Each layer's window. `layer_types` says which have it, or else `slides`, from a layer's index."""
    allowed = [FULL, SLIDING] if window else [FULL]
    defaults = [SLIDING if window and slides(index) else FULL for index in range(model.layer_count)]
    kinds = model.settings.per_layer("layer_types", allowed, defaults)
    return [window if kind == SLIDING else None for kind in kinds]
