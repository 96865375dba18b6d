"""DeepSeek's latent attention. A token caches one short vector, the latent, and one rotary key for all heads.

The checkpoint's `kv_b_proj` would expand the latent into each head's key and value. Here each head's query
goes through the transpose of its key matrix instead, attention runs on the latents, and the result goes
through the value matrix. Prompts do the same, so that the bits do not depend on how they are cut.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from intelgemm import _core
from intelgemm._graph.attention import Attention
from intelgemm._graph.indexer import Indexer
from intelgemm._graph.modules import Module
from intelgemm._graph.rotary import RopeTable
from intelgemm._graph.settings import Settings
from intelgemm._graph.step import Bound, Step, Wires
from intelgemm._graph.steps import linear
from intelgemm._graph.values import NO_FLOATS, Value, join, rms_norm, rope
from intelgemm._layers.dtypes import Array
from intelgemm._layers.linear import empty_matrix
from intelgemm._layers.team import planner_of, workers_of
from intelgemm._weights.parameters import Matrix, Parameter, Role
from intelgemm._weights.prepared import Int8Rows
from intelgemm._weights.stores import PackedWeights

_INNER_EPSILON = 1e-6  # transformers uses this for the two inner norms, whatever rms_norm_eps is


@dataclass(frozen=True, kw_only=True)
class Latent:
    heads: int
    rank: int  # the latent's size
    query_rank: int  # 0 if the queries are not compressed
    plain_size: int  # of a head's query or key: the floats that RoPE leaves alone
    rotary_size: int  # and those that it rotates
    value_size: int
    bias: bool
    is_rope_interleaved: bool


def read_latent(settings: Settings) -> Latent:
    """The sizes of latent attention. The defaults are DeepSeek-V3's."""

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
        is_rope_interleaved=settings.flag("rope_interleave", True),
    )
    implied = {
        "num_key_value_heads": sizes.heads,
        "head_dim": sizes.rotary_size,
        "qk_head_dim": sizes.plain_size + sizes.rotary_size,
    }
    for name, size in implied.items():
        given = settings.size(name, size)
        if given != size:
            raise settings.error(f"with latent attention, {name} must be {size}, got {given}")
    return sizes


def _by_head(weights: PackedWeights, matrix: Matrix, heads: int) -> tuple[Array, Array]:
    """The integers [heads, rows, rank] and the scales [heads, rows]. A head's rows for keys come first."""
    rows = weights.unpacked(matrix, Int8Rows)
    return rows.integers.reshape(heads, -1, matrix.ic), rows.scales.reshape(heads, -1)


def _headwise(
    weights: PackedWeights, wires: Wires, integers: Array, scales: Array, input_factors: Array
) -> Bound:
    """A step that multiplies each head by a matrix of its own. `integers` is [heads, oc, ic]."""
    team = weights.team
    heads, oc, ic = integers.shape
    node_ends = workers_of(team).seating.node_ends
    matrices = []
    for head in range(heads):
        middle_seat = (head + 0.5) * node_ends[-1] / heads  # each node holds whole heads
        matrix = empty_matrix(team, oc, ic, only_node=int(np.searchsorted(node_ends, middle_seat)))
        matrix.pack(np.ascontiguousarray(integers[head]), scales[head])
        matrices.append(matrix)
    padded_oc = oc + -oc % _core.PANEL_WIDTH
    knobs = planner_of(team).table(ic, heads * padded_oc, weights.activations).native
    rounding = _core.ROUNDINGS[weights.activations]
    native = _core.Headwise(
        rounding, matrices, knobs, input_factors, wires.inputs[0].pieces[0], wires.outputs[0]
    )
    return Bound(native, matrices)


class _QueriesIntoLatents(Step):
    kind = "kv_b"

    def __init__(self, queries: Value, matrix: Matrix) -> None:
        super().__init__(queries)
        self._matrix = matrix

    def parameters(self) -> Iterable[Parameter]:
        return [self._matrix]

    def bind(self, weights: PackedWeights, wires: Wires) -> Bound:
        queries = self.inputs[0]
        integers, scales = _by_head(weights, self._matrix, queries.heads)
        for_keys = slice(queries.size)
        # Transposed, a channel's scale lies along the sum. It scales the query, so the integers stay.
        ones = np.ones((queries.heads, self._matrix.ic), np.float32)
        transposed = integers[:, for_keys].swapaxes(1, 2)
        return _headwise(weights, wires, transposed, ones, input_factors=scales[:, for_keys])


class _LatentsIntoValues(Step):
    """It takes the other rows of the matrix that `_QueriesIntoLatents` has asked for."""

    kind = "kv_b"

    def __init__(self, attended: Value, matrix: Matrix) -> None:
        super().__init__(attended)
        self._matrix = matrix

    def bind(self, weights: PackedWeights, wires: Wires) -> Bound:
        values = self.outputs[0]
        integers, scales = _by_head(weights, self._matrix, values.heads)
        weights.release(self._matrix)
        for_values = slice(-values.size, None)
        return _headwise(weights, wires, integers[:, for_values], scales[:, for_values], NO_FLOATS)


def latent_attention(
    x: Value, module: Module, sizes: Latent, table: RopeTable, indexer: Indexer | None = None
) -> Value:
    """The attention block up to `o_proj`. With an indexer, a token sees only the selected positions."""
    heads, rank = sizes.heads, sizes.rank
    query_size = sizes.plain_size + sizes.rotary_size
    selection = None
    if sizes.query_rank:
        compressed = linear(x, module.q_a_proj, sizes.query_rank, sizes.bias)
        compressed = rms_norm(compressed, module.q_a_layernorm, epsilon=_INNER_EPSILON)
        q = linear(compressed, module.q_b_proj, heads * query_size)
        selection = indexer.selection(compressed) if indexer else None
    else:
        q = linear(x, module.q_proj, heads * query_size)
    plain, rotary = q.in_heads(heads).split(sizes.plain_size)
    kv_b = Matrix(
        str(module.kv_b_proj), heads * (sizes.plain_size + sizes.value_size), rank, role=Role.LATENT
    )
    q = join(_QueriesIntoLatents(plain, kv_b).new_output(heads, rank), rotary)

    k = linear(x, module.kv_a_proj_with_mqa, rank + sizes.rotary_size, sizes.bias)
    k = rms_norm(k, module.kv_a_layernorm, epsilon=_INNER_EPSILON, size=rank)

    q = rope(q, table, first=rank, interleaved=sizes.is_rope_interleaved)
    k = rope(k, table, first=rank, interleaved=sizes.is_rope_interleaved)
    scale = query_size**-0.5 * table.latent_score_factor
    attended = Attention(q, k, scale=scale, selection=selection).new_output(heads, rank)
    return _LatentsIntoValues(attended, kv_b).new_output(heads, sizes.value_size)
