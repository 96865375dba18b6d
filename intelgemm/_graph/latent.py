"""DeepSeek's latent attention. A token caches one short vector, the latent, and one rotary key for all heads.

The checkpoint's `kv_b_proj` would expand the latent into each head's key and value. Here each head's query
goes through the transpose of its key matrix instead, attention runs on the latents, and the result goes
through the value matrix. Prompts do the same, so that the bits do not depend on how they are cut.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from intelgemm import _core
from intelgemm._graph.attention import Attention
from intelgemm._graph.rotary import Turns
from intelgemm._graph.settings import Settings
from intelgemm._graph.steps import Folds, Loaded, Step, Wires, linear
from intelgemm._graph.tensors import FAST, Matrix, Module, Weights
from intelgemm._graph.values import Value, join, layer_norm, rms_norm, rope
from intelgemm._layers.dtypes import Array
from intelgemm._layers.linear import empty_matrix
from intelgemm._layers.quantize import Quantized
from intelgemm._layers.team import planner_of, workers_of

_INNER_EPSILON = 1e-6  # transformers uses this for the two inner norms, whatever rms_norm_eps is
Select = Callable[[Value], Value]


class _Indexer(Step):
    """For sparse attention, it selects the positions that each token sees."""

    kind, folds = "indexer", Folds.ALL

    def load(self, weights: Weights, wires: Wires) -> Loaded:
        planes = 1 if weights.options.activations == FAST else 2
        return Loaded(_core.Indexer(planes, wires.inputs, wires.outputs[0]))


def read_indexer(settings: Settings, x: Value, module: Module, turns: Turns, neighbours: bool) -> Select:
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


@dataclass(frozen=True, kw_only=True)
class Latent:
    heads: int
    rank: int
    query_rank: int  # 0 if the queries are not compressed
    plain_size: int  # of a head's query or key: the values that RoPE does not turn, and those that it does
    rotary_size: int
    value_size: int
    bias: bool
    turns_neighbours: bool


def read_latent(settings: Settings) -> Latent:
    """The defaults are DeepSeek-V3's."""

    def head_size(name: str, default: int) -> int:
        return settings.size(name, default, high=_core.MAX_HEAD_SIZE)

    sizes = Latent(
        heads=settings.size("num_attention_heads"),
        rank=head_size("kv_lora_rank", 512),
        query_rank=0 if settings.is_null("q_lora_rank") else settings.size("q_lora_rank", 1536),
        plain_size=head_size("qk_nope_head_dim", 128),
        rotary_size=head_size("qk_rope_head_dim", 64),
        value_size=head_size("v_head_dim", 128),
        bias=settings.flag("attention_bias", False),
        turns_neighbours=settings.flag("rope_interleave", True),
    )
    known = {"num_key_value_heads": sizes.heads, "head_dim": sizes.rotary_size}
    for name, implied in (known | {"qk_head_dim": sizes.plain_size + sizes.rotary_size}).items():
        if (given := settings.size(name, implied)) != implied:
            raise settings.error(f"with latent attention, {name} must be {implied}, got {given}")
    return sizes


def _headwise(weights: Weights, wires: Wires, integers: Array, scales: Array, factors: Array) -> Loaded:
    """`integers` is [heads, oc, ic]. Each node holds whole heads."""
    team, activations = weights.options.team, weights.options.activations
    heads, oc, ic = integers.shape
    ends, matrices = workers_of(team).seating.node_ends, []
    for head in range(heads):
        node = int(np.searchsorted(ends, (head + 0.5) * ends[-1] / heads))
        matrices.append(empty_matrix(team, oc, ic, only_node=node))
        matrices[-1].pack(np.ascontiguousarray(integers[head]), scales[head])
    knobs = planner_of(team).table(ic, heads * (oc + -oc % _core.PANEL_WIDTH), activations).native
    places = wires.inputs[0].pieces[0], wires.outputs[0]
    return Loaded(_core.Headwise(_core.ROUNDINGS[activations], matrices, knobs, factors, *places), matrices)


class IntoLatents(Step):
    """It reads `kv_b_proj`, and leaves the half for values to the step that needs it."""

    kind = "kv_b"

    def __init__(self, q: Value, matrix: Matrix) -> None:
        super().__init__(q, tensors=[matrix])
        self.matrix, self.value_halves = matrix, list[Quantized]()

    def load(self, weights: Weights, wires: Wires) -> Loaded:
        heads, size = self.inputs[0].heads, self.inputs[0].size
        integers, scales = weights.weight(self.matrix).int8()
        integers, scales = integers.reshape(heads, -1, self.matrix.ic), scales.reshape(heads, -1)
        self.value_halves.append((integers[:, size:], scales[:, size:]))
        # Transposed, a channel's scale lies along the sum. It scales the query, so the integers stay.
        ones = np.ones((heads, self.matrix.ic), np.float32)
        return _headwise(weights, wires, integers[:, :size].swapaxes(1, 2), ones, scales[:, :size])


class _IntoValues(Step):
    kind = "kv_b"

    def __init__(self, attended: Value, reader: IntoLatents) -> None:
        super().__init__(attended)
        self._reader = reader

    def load(self, weights: Weights, wires: Wires) -> Loaded:
        return _headwise(weights, wires, *self._reader.value_halves.pop(), np.empty(0, np.float32))


def latent_attention(x: Value, module: Module, sizes: Latent, turns: Turns, select: Select | None) -> Value:
    """Up to `o_proj`. `select` takes the compressed query, and gives the positions that a token sees."""
    selection = None
    heads, rank, query_size = sizes.heads, sizes.rank, sizes.plain_size + sizes.rotary_size
    if sizes.query_rank:
        short = linear(x, module.q_a_proj, sizes.query_rank, sizes.bias)
        short = rms_norm(short, module.q_a_layernorm, epsilon=_INNER_EPSILON)
        q = linear(short, module.q_b_proj, heads * query_size)
        selection = select(short) if select else None
    else:
        q = linear(x, module.q_proj, heads * query_size)
    plain, rotary = q.in_heads(heads).split(sizes.plain_size)
    kv_b = Matrix(str(module.kv_b_proj), heads * (sizes.plain_size + sizes.value_size), rank, use="weight")
    into_latents = IntoLatents(plain, kv_b)
    q = join(into_latents.new_output(heads, rank), rotary)

    k = linear(x, module.kv_a_proj_with_mqa, rank + sizes.rotary_size, sizes.bias)
    k = rms_norm(k, module.kv_a_layernorm, epsilon=_INNER_EPSILON, size=rank)

    q, k = (rope(each, turns, first=rank, neighbours=sizes.turns_neighbours) for each in (q, k))
    scale = query_size**-0.5 * turns.latent_factor
    attended = Attention(q, k, scale=scale, selection=selection).new_output(heads, rank)
    return _IntoValues(attended, into_latents).new_output(heads, sizes.value_size)
