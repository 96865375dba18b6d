"""DeepSeek's latent attention. A token caches one short vector, the latent, and one rotary key for all heads.

The checkpoint's `kv_b_proj` would expand the latent into each head's key and value. Here each head's query
goes through the transpose of its key matrix instead, attention runs on the latents, and the result goes
through the value matrix. Prompts do the same, so that the bits do not depend on how they are cut.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from intelgemm import _core
from intelgemm._base import checks
from intelgemm._core import Place
from intelgemm._decoder.blueprint import NO_WINDOW, Blueprint, Made
from intelgemm._layers.dtypes import Array
from intelgemm._layers.linear import empty_matrix
from intelgemm._layers.quantize import Quantized
from intelgemm._layers.team import planner_of, workers_of

_INNER_EPSILON = 1e-6  # transformers uses this for the two inner norms, whatever rms_norm_eps is


@dataclass(frozen=True)
class Latent:
    heads: int
    rank: int
    query_rank: int  # 0 if the queries are not compressed
    plain_size: int  # of a head's query or key: the values that RoPE does not turn, and those that it does
    rotary_size: int
    value_size: int
    bias: bool
    is_interleaved: bool


def _headwise(model: Blueprint, weights: Array, scales: Array, factors: Array, x: Place, out: Place) -> Made:
    """`weights` is [heads, oc, ic]. Each node holds whole heads."""
    team, activations, (heads, oc, ic) = model.tensors.team, model.tensors.options.activations, weights.shape
    ends, matrices = workers_of(team).seating.node_ends, []
    for head in range(heads):
        node = int(np.searchsorted(ends, (head + 0.5) * ends[-1] / heads))
        matrices.append(empty_matrix(team, oc, ic, only_node=node))
        matrices[-1].pack(np.ascontiguousarray(weights[head]), scales[head], None, None)
    knobs = planner_of(team).table(ic, heads * (oc + -oc % _core.PANEL_WIDTH), activations).native
    return _core.Headwise(checks.PLANES[activations], matrices, knobs, factors, x, out), model.hold(matrices)


def add_latent_attention(model: Blueprint, layer: int, sizes: Latent) -> None:
    tensors, module, heads, rank = model.tensors, f"model.layers.{layer}.self_attn", sizes.heads, sizes.rank
    q = model.buffer("q", heads * (sizes.plain_size + sizes.rotary_size))
    key = model.buffer("k", rank + sizes.rotary_size)
    norm = model.norm(f"model.layers.{layer}.input_layernorm")
    kv_a = tensors.want_linear(f"{module}.kv_a_proj_with_mqa", key.columns, model.hidden, sizes.bias)
    if sizes.query_rank:
        short = model.buffer("short q", sizes.query_rank)
        q_a = tensors.want_linear(f"{module}.q_a_proj", short.columns, model.hidden, sizes.bias)
        model.project("q_a, kv_a", model.residual, norm, [q_a, kv_a], [short, key])
        q_norm = tensors.want_norm(f"{module}.q_a_layernorm", short.columns, _INNER_EPSILON)
        model.project(
            "q_b", short, q_norm, [tensors.want_linear(f"{module}.q_b_proj", q.columns, short.columns)], [q]
        )
    else:
        q_proj = tensors.want_linear(f"{module}.q_proj", q.columns, model.hidden)
        model.project("q, kv_a", model.residual, norm, [q_proj, kv_a], [q, key])

    kv_b = tensors.want_weight(f"{module}.kv_b_proj", heads * (sizes.plain_size + sizes.value_size), rank)
    latent_q, attended = (model.buffer(name, heads * rank) for name in ("latent q", "attended"))
    values = model.buffer("v", heads * sizes.value_size)

    @cache
    def by_head() -> Quantized:
        weights, scales = kv_b().int8()
        return weights.reshape(heads, -1, rank), scales.reshape(heads, -1)

    def into_latents() -> Made:
        """Transposed, a channel's scale lies along the sum. It scales the query, so the integers stay."""
        weights, scales = (part[:, : sizes.plain_size] for part in by_head())
        return _headwise(
            model, weights.swapaxes(1, 2), np.ones((heads, rank), np.float32), scales, q, latent_q
        )

    def into_values() -> Made:
        weights, scales = (part[:, sizes.plain_size :] for part in by_head())
        by_head.cache_clear()
        return _headwise(model, weights, scales, np.empty(0, np.float32), attended, values)

    key_norm = tensors.want_norm(f"{module}.kv_a_layernorm", rank, _INNER_EPSILON)
    scale = (sizes.plain_size + sizes.rotary_size) ** -0.5 * model.rotary.latent_factor
    places = q, key, latent_q, attended
    model.cache_shape = _core.CacheShape(model.layers, 1, key.columns, rank, True)
    model.add("kv_b", into_latents)
    model.add(
        "attention",
        lambda: (
            _core.Attention(
                layer, heads, NO_WINDOW, scale, *places, _core.Norm(), key_norm(), sizes.is_interleaved
            ),
            0,
        ),
    )
    model.add("kv_b", into_values)
    o_proj = tensors.want_linear(f"{module}.o_proj", model.hidden, values.columns, sizes.bias)
    model.project("o", values, _core.Norm, [o_proj], [model.residual])
