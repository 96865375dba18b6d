"""Chooses, for each layer of a fast decoder, whether its attention needs a second plane.

One plane gives a head's values equal steps, of about a hundredth of their size. A few large channels would
leave the others too few steps. So a *trial* runs the network twice with two planes while the decoder loads,
and looks at the queries, keys and values:

- On a few tokens, it finds the channels that are large for any text, as Qwen2's biases make them.
- On noise in place of the embedding, it finds those that are large only for some text. The noise is so loud
  that every layer reads little else, and a channel's size is then the length of its row of weights.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from intelgemm._graph.attention import Attention
from intelgemm._graph.network import Network
from intelgemm._layers.dtypes import Array

_TOKENS = 16
_LOUDNESS = 1 << 16
# With one plane, a score's error is about a hundredth of the size that it would have for unrelated heads.
_LARGE_SCORES = 32
_SMALL_SCORES = 1  # the limit where a head is uneven
_UNEVEN = 10  # a head's root mean square over its middle channel; SmolLM2 reaches 8
_HIDDEN = 6  # how much more a channel may stand out for noise than it did for the tokens
_MEDIAN_OF_A_NORMAL = 0.6745  # of its magnitude, in standard deviations

# A sample is an array [tokens, heads, size]. An attention has one for each of its operands.
_Samples = Sequence[Array]


def _noise(width: int) -> Array:
    """A row of random signs for each token. The raw bits are the same in every release of NumPy."""
    bits = np.random.PCG64(0).random_raw((_TOKENS, width)) & np.uint64(1)
    return np.where(bits, _LOUDNESS, -_LOUDNESS).astype(np.float32)


class _HeadSizes(NamedTuple):
    largest: float  # root mean square
    is_uneven: bool  # in some head, a few channels are far larger than the others


def _head_sizes(sample: Array) -> _HeadSizes:
    # The first token is unlike the others, and the median hides a few more that are.
    channels = np.median(np.abs(sample[1:]).astype(np.float64), axis=0) / _MEDIAN_OF_A_NORMAL
    heads = np.sqrt(np.mean(channels**2, axis=1))
    return _HeadSizes(float(heads.max()), bool((heads > _UNEVEN * np.median(channels, axis=1)).any()))


def _prominence(sample: Array) -> Array:
    """Each channel's root mean square over that of its head's middle channel, and at least 1."""
    sizes = np.sqrt(np.mean(np.square(sample[1:], dtype=np.float64), axis=0))
    middle = np.median(sizes, axis=1, keepdims=True)
    return np.asarray(np.maximum(sizes / np.where(middle > 0, middle, np.inf), 1))


def _parts_with_a_scale(step: Attention) -> list[slice]:
    """In latent attention, the value and the rest of the key each have a scale of their own."""
    value_size = step.outputs[0].size
    is_latent = len(step.operands) == 2
    return [slice(value_size), slice(value_size, None)] if is_latent else [slice(None)]


def _is_uneven(step: Attention, samples: _Samples) -> bool:
    queries, keys = samples[:2]
    parts = _parts_with_a_scale(step)
    for part in parts:
        query = _head_sizes(queries[..., part])
        key = _head_sizes(keys[..., part])
        scores = step.scale * query.largest * key.largest * keys[..., part].shape[-1] ** 0.5
        if scores > (_SMALL_SCORES if query.is_uneven or key.is_uneven else _LARGE_SCORES):
            return True
    values = samples[2] if len(samples) == 3 else keys[..., parts[0]]
    return _head_sizes(values).is_uneven


def _has_hidden_channels(step: Attention, of_tokens: _Samples, of_noise: _Samples) -> bool:
    return any(
        (_prominence(noisy[..., part]) > _HIDDEN * _prominence(usual[..., part])).any()
        for usual, noisy in zip(of_tokens, of_noise, strict=True)
        for part in _parts_with_a_scale(step)
    )


def _needs_two_planes(step: Attention, of_tokens: _Samples, of_noise: _Samples) -> bool:
    if not all(np.isfinite(sample).all() for sample in (*of_tokens, *of_noise)):
        return True
    return _is_uneven(step, of_tokens) or _has_hidden_channels(step, of_tokens, of_noise)


def steps_that_need_two_planes(network: Network, operands: Mapping[Attention, list[str]]) -> set[Attention]:
    """`network` has two planes everywhere. `operands` names the outputs that show each step's operands."""
    shown = [name for names in operands.values() for name in names]
    noise = {name: _noise(width) for name, width in network.input_widths.items()}
    spread_tokens = [network.vocab_size * index // (_TOKENS + 1) for index in range(1, _TOKENS + 1)]
    on_tokens = network.sample(spread_tokens, {name: noise[name] for name in network.required_inputs}, shown)
    on_noise = network.sample(list(range(_TOKENS)), noise, shown)
    return {
        step
        for step, names in operands.items()
        if _needs_two_planes(step, [on_tokens[name] for name in names], [on_noise[name] for name in names])
    }
