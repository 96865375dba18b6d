"""DeepSeek's sparse attention, in which an *indexer* selects the positions that each token sees."""

from collections.abc import Callable

from intelgemm import _core
from intelgemm._decoder.rotary import Turns
from intelgemm._decoder.settings import Settings
from intelgemm._decoder.steps import Folds, Loaded, Step, Wires, linear
from intelgemm._decoder.tensors import FAST, Module, Weights
from intelgemm._decoder.values import Value, layer_norm, rope


class _Indexer(Step):
    kind, folds = "indexer", Folds.ALL

    def load(self, weights: Weights, wires: Wires) -> Loaded:
        planes = 1 if weights.options.activations == FAST else 2
        return Loaded(_core.Indexer(planes, wires.inputs, wires.outputs[0]))


def read_indexer(
    settings: Settings, x: Value, module: Module, turns: Turns, neighbours: bool
) -> Callable[[Value], Value]:
    """The result takes this layer's compressed query. For later layers, it gives the same selection again."""
    heads = settings.size("index_n_heads", 64, high=_core.MAX_INDEX_HEADS)
    size = settings.size("index_head_dim", 128, low=turns.width, high=_core.MAX_HEAD_SIZE)
    count, selections = settings.size("index_topk", 2048), list[Value]()
    if settings.is_null("q_lora_rank"):
        raise settings.error("an indexer reads the compressed query, so q_lora_rank cannot be null")

    def select(short: Value) -> Value:
        if not selections:
            q = linear(short, module.wq_b, heads * size).in_heads(heads)
            k = layer_norm(linear(x, module.wk, size), module.k_norm, epsilon=1e-6)
            q, k = (rope(each, turns, neighbours=neighbours) for each in (q, k))
            # The scores' positive factors are left out, since they change no choice.
            selections.append(_Indexer(q, k, linear(x, module.weights_proj, heads)).new_output(1, count))
        return selections[0]

    return select
