"""Qwen's gated delta rule, which remembers a matrix for each head in place of keys and values.

cpp/decoder/delta_rule.h has its arithmetic.
"""

from dataclasses import dataclass

import numpy as np

from intelgemm import _core
from intelgemm._graph.settings import Settings
from intelgemm._graph.steps import Loaded, Step, Wires, linear
from intelgemm._graph.tensors import Module, Vector, Weights
from intelgemm._graph.values import Value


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
    settings.choice("hidden_act", ["silu", "swish"], "silu")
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


class DeltaRule(Step):
    kind = "delta rule"

    def __init__(self, inputs: list[Value], module: Module, sizes: Delta) -> None:
        channels = sum(each.width for each in inputs[:3])
        self.sizes, self._has_factors = sizes, "decay_factors" in module  # GGUF stores -exp(A_log)
        self._vectors = [
            Vector(str(module.conv1d.weight), channels, (1, sizes.taps)),
            Vector(str(module.decay_factors if self._has_factors else module.A_log), sizes.heads),
            Vector(str(module.dt_bias), sizes.heads),
            Vector(str(module.norm.weight), sizes.size),
        ]
        super().__init__(*inputs, tensors=self._vectors)

    def load(self, weights: Weights, wires: Wires) -> Loaded:
        convolution, factors, biases, norm = map(weights.vector, self._vectors)
        with _core.DefaultFloatMode():
            if not self._has_factors:
                factors = -np.exp(np.clip(factors, -40, 40, dtype=np.float64)).astype(np.float32)
        places = [each.pieces[0] for each in wires.inputs], wires.outputs[0]
        taps = np.ascontiguousarray(convolution[:, 0].T)
        return Loaded(_core.DeltaRule(*places, self.sizes, taps, factors, biases, norm))


def delta_rule(x: Value, module: Module, sizes: Delta) -> Value:
    """Up to `out_proj`. Qwen3-Next joins its matrices, with their rows in the order of the key heads."""
    keys, values = sizes.key_heads * sizes.key_size, sizes.heads * sizes.size
    if "in_proj_qkvz.weight" in module:
        joined = linear(x, module.in_proj_qkvz, 2 * (keys + values)).in_heads(sizes.key_heads)
        inputs = joined.split(sizes.key_size, sizes.key_size, values // sizes.key_heads)
    else:
        inputs = linear(x, module.in_proj_qkv, 2 * keys + values).split(keys, keys)
        inputs.append(linear(x, module.in_proj_z, values))
    if "in_proj_ba.weight" in module:
        joined = linear(x, module.in_proj_ba, 2 * sizes.heads).in_heads(sizes.key_heads)
        inputs += joined.split(sizes.heads // sizes.key_heads)
    else:
        inputs += [linear(x, module.in_proj_b, sizes.heads), linear(x, module.in_proj_a, sizes.heads)]
    return DeltaRule(inputs, module, sizes).new_output(sizes.heads, sizes.size)
