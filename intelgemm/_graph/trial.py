"""Chooses, for each layer of a fast decoder, whether its attention needs a second plane.

One plane gives a head's values equal steps, of about a hundredth of their size. A few large channels would
leave the others too few steps. So a *trial* runs the network twice with two planes while the decoder loads,
and looks at the queries, keys and values:

- On a few tokens, it finds the channels that are large for any text, as Qwen2's biases make them.
- On noise in place of the embedding, it finds those that are large only for some text. The noise is so loud
  that every layer reads little else, and a channel's size is then the length of its row of weights.
"""

from collections.abc import Sequence

import numpy as np

from intelgemm import _core
from intelgemm._graph.values import Value
from intelgemm._layers.dtypes import Array

TOKENS = 16
_LOUDNESS = 1 << 16
# With one plane, a score's error is about a hundredth of the size that it would have for unrelated heads.
_LARGE_SCORES, _SMALL_SCORES = 32, 1
_UNEVEN = 10  # a head's root mean square over its middle channel; SmolLM2 reaches 8
_HIDDEN = 6  # how much more a channel may stand out for noise than it did for the tokens


def noise(width: int) -> Array:
    """A row of random signs for each token. The raw bits are the same in every release of NumPy."""
    bits = np.random.PCG64(0).random_raw((TOKENS, width)) & np.uint64(1)
    return np.where(bits, _LOUDNESS, -_LOUDNESS).astype(np.float32)


def _channel_sizes(sample: Array) -> Array:
    """From [tokens, heads, size] to [heads, size]."""
    # The first token is unlike the others, and the median hides a few more that are.
    return np.asarray(np.median(np.abs(sample[1:]).astype(np.float64), axis=0) / 0.6745)


def _head_sizes(sample: Array) -> tuple[float, bool]:
    """The root mean square of the largest head, and whether some head is uneven."""
    channels = _channel_sizes(sample)
    heads = np.sqrt(np.mean(channels**2, axis=1))
    return float(heads.max()), bool((heads > _UNEVEN * np.median(channels, axis=1)).any())


def _prominence(sample: Array) -> Array:
    """Each channel's root mean square over that of its head's middle channel, and at least 1."""
    sizes = np.sqrt(np.mean(np.square(sample[1:], dtype=np.float64), axis=0))
    middle = np.median(sizes, axis=1, keepdims=True)
    return np.asarray(np.maximum(sizes / np.where(middle > 0, middle, np.inf), 1))


class Trial:
    """Of one attention. Its `samplers` run just before it. `size` is that of a head of its values."""

    def __init__(self, inputs: Sequence[Value], formulas: list[_core.Formula], size: int, scale: float):
        self._samples = [np.zeros((TOKENS, each.heads, each.size), np.float32) for each in inputs]
        self.samplers = list(map(_core.Sample, formulas, self._samples))
        self._value_size = size
        self._scale = scale
        self._of_tokens: list[Array] = []

    def keep_samples_of_tokens(self) -> None:
        """Between the run on tokens and that on noise."""
        self._of_tokens = [sample.copy() for sample in self._samples]

    def needs_two_planes(self) -> bool:
        if not all(np.isfinite(sample).all() for sample in (*self._of_tokens, *self._samples)):
            return True
        return self._is_uneven_for_tokens() or self._has_hidden_channels()

    def _key_parts(self) -> list[slice]:
        """In latent attention, the value and the rest of the key each have a scale of their own."""
        is_latent = len(self._samples) == 2
        return [slice(self._value_size), slice(self._value_size, None)] if is_latent else [slice(None)]

    def _is_uneven_for_tokens(self) -> bool:
        queries, keys, *values = self._of_tokens
        parts = self._key_parts()
        for part in parts:
            query, is_query_uneven = _head_sizes(queries[..., part])
            key, is_key_uneven = _head_sizes(keys[..., part])
            scores = self._scale * query * key * keys[..., part].shape[-1] ** 0.5
            if scores > (_SMALL_SCORES if is_query_uneven or is_key_uneven else _LARGE_SCORES):
                return True
        _, are_values_uneven = _head_sizes(values[0] if values else keys[..., parts[0]])
        return are_values_uneven

    def _has_hidden_channels(self) -> bool:
        return any(
            (_prominence(of_noise[..., part]) > _HIDDEN * _prominence(of_tokens[..., part])).any()
            for of_tokens, of_noise in zip(self._of_tokens, self._samples, strict=True)
            for part in self._key_parts()
        )
