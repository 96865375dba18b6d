"""Qwen's gated delta rule, which remembers a matrix for each head in place of keys and values.

cpp/decoder/delta_rule.h has its arithmetic.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from intelgemm import _core
from intelgemm._graph.modules import Module
from intelgemm._graph.settings import Settings
from intelgemm._graph.step import Bound, Step, Wires
from intelgemm._graph.steps import linear
from intelgemm._graph.values import Value
from intelgemm._layers.dtypes import Array
from intelgemm._weights.parameters import Parameter, Vector
from intelgemm._weights.stores import PackedWeights


@dataclass(frozen=True, kw_only=True)
class Delta:
    key_heads: int
    key_size: int
    heads: int
    size: int
    taps: int  # of the convolution
    epsilon: float
    heads_alternate: bool  # as in GGUF files of Qwen3.5


def read_delta(settings: Settings) -> Delta:
    for activation in ("hidden_act", "output_gate_type"):
        settings.choice(activation, ["silu", "swish"], "silu")
    sizes = Delta(
        key_heads=settings.size("linear_num_key_heads", 16),
        key_size=settings.size("linear_key_head_dim", 128, high=512),
        heads=settings.size("linear_num_value_heads", 32, high=1024),
        size=settings.size("linear_value_head_dim", 128, high=512),
        taps=settings.size("linear_conv_kernel_dim", 4, high=16),
        epsilon=settings.number("rms_norm_eps", 1e-6, low=0),
        heads_alternate=settings.flag("gguf.heads_alternate", False),
    )
    if sizes.heads % sizes.key_heads:
        keys = f"linear_num_key_heads, {sizes.key_heads}"
        raise settings.error(f"linear_num_value_heads, {sizes.heads}, must be a multiple of {keys}")
    return sizes


class _Inputs(NamedTuple):
    queries: Value
    keys: Value
    values: Value
    gates: Value  # of the result
    strengths: Value  # before their sigmoid: how far each head corrects its matrix
    rates: Value  # before their softplus: how fast each head's matrix decays


class DeltaRule(Step):
    kind = "delta rule"

    def __init__(self, inputs: _Inputs, module: Module, sizes: Delta) -> None:
        super().__init__(*inputs)
        self.sizes = sizes
        channels = inputs.queries.width + inputs.keys.width + inputs.values.width
        self._convolution = Vector(str(module.conv1d.weight), channels, (1, sizes.taps))
        self._stores_factors = "decay_factors" in module  # GGUF stores -exp(A_log)
        self._decay = Vector(str(module.decay_factors if self._stores_factors else module.A_log), sizes.heads)
        self._rate_bias = Vector(str(module.dt_bias), sizes.heads)
        self._norm = Vector(str(module.norm.weight), sizes.size)

    def parameters(self) -> Iterable[Parameter]:
        return [self._convolution, self._decay, self._rate_bias, self._norm]

    def _decay_factors(self, stored: Array) -> Array:
        if self._stores_factors:
            return stored
        with _core.DefaultFloatMode():
            return np.asarray(-np.exp(np.clip(stored, -40, 40, dtype=np.float64)), np.float32)

    def bind(self, weights: PackedWeights, wires: Wires) -> Bound:
        vectors = weights.vectors
        native = _core.DeltaRule(
            [formula.pieces[0] for formula in wires.inputs],
            wires.outputs[0],
            self.sizes,
            np.ascontiguousarray(vectors[self._convolution][:, 0].T),  # a row for each tap
            self._decay_factors(vectors[self._decay]),
            vectors[self._rate_bias],
            vectors[self._norm],
        )
        return Bound(native)


def delta_rule(x: Value, module: Module, sizes: Delta) -> Value:
    """The recurrent block up to `out_proj`.

    Qwen3-Next joins the matrices before it into two, whose rows are in the order of the key heads.
    """
    key_width = sizes.key_heads * sizes.key_size
    value_width = sizes.heads * sizes.size
    if "in_proj_qkvz.weight" in module:
        joined = linear(x, module.in_proj_qkvz, 2 * (key_width + value_width)).in_heads(sizes.key_heads)
        q, k, v, gates = joined.split(sizes.key_size, sizes.key_size, value_width // sizes.key_heads)
    else:
        q, k, v = linear(x, module.in_proj_qkv, 2 * key_width + value_width).split(key_width, key_width)
        gates = linear(x, module.in_proj_z, value_width)
    if "in_proj_ba.weight" in module:
        joined = linear(x, module.in_proj_ba, 2 * sizes.heads).in_heads(sizes.key_heads)
        strengths, rates = joined.split(sizes.heads // sizes.key_heads)
    else:
        strengths = linear(x, module.in_proj_b, sizes.heads)
        rates = linear(x, module.in_proj_a, sizes.heads)
    inputs = _Inputs(queries=q, keys=k, values=v, gates=gates, strengths=strengths, rates=rates)
    return DeltaRule(inputs, module, sizes).new_output(sizes.heads, sizes.size)
