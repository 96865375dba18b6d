"""The indexer of DeepSeek's sparse attention, which selects the positions that each token sees."""

from intelgemm import _core
from intelgemm._graph.modules import Module
from intelgemm._graph.rotary import RopeTable
from intelgemm._graph.settings import Settings
from intelgemm._graph.step import Bound, Folds, Step, Wires
from intelgemm._graph.steps import linear
from intelgemm._graph.values import Value, layer_norm, rope
from intelgemm._weights.recipe import FAST
from intelgemm._weights.stores import PackedWeights


class _Selection(Step):
    """Its inputs are the indexer's queries, its one key, and a weight for each head's score."""

    kind = "indexer"
    folds = Folds.ALL

    def bind(self, weights: PackedWeights, wires: Wires) -> Bound:
        planes = 1 if weights.activations == FAST else 2
        return Bound(_core.Indexer(planes, wires.inputs, wires.outputs[0]))


class Indexer:
    """The indexer of the layer whose normed input is `x`. Later layers may use its selection too."""

    def __init__(
        self, settings: Settings, x: Value, module: Module, table: RopeTable, interleaved: bool
    ) -> None:
        self._heads = settings.size("index_n_heads", 64, high=_core.MAX_INDEX_HEADS)
        self._size = settings.size("index_head_dim", 128, low=table.width, high=_core.MAX_HEAD_SIZE)
        self._count = settings.size("index_topk", 2048)
        if settings.is_null("q_lora_rank"):
            raise settings.error("an indexer reads the compressed query, so q_lora_rank cannot be null")
        self._x = x
        self._module = module
        self._table = table
        self._interleaved = interleaved
        self._selection: Value | None = None

    def selection(self, compressed_query: Value) -> Value:
        """The positions for each token. The first call decides them, and later ones get the same."""
        if self._selection is None:
            self._selection = self._select(compressed_query)
        return self._selection

    def _select(self, compressed_query: Value) -> Value:
        module = self._module
        q = linear(compressed_query, module.wq_b, self._heads * self._size).in_heads(self._heads)
        k = layer_norm(linear(self._x, module.wk, self._size), module.k_norm, epsilon=1e-6)
        q = rope(q, self._table, interleaved=self._interleaved)
        k = rope(k, self._table, interleaved=self._interleaved)
        # The scores' positive factors are left out, since they change no choice.
        head_weights = linear(self._x, module.weights_proj, self._heads)
        return _Selection(q, k, head_weights).new_output(1, self._count)
