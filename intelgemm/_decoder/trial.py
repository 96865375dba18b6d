"""Chooses, for each layer of a fast decoder, whether its attention needs a second plane.

One plane gives a head's values equal steps, of about a hundredth of their size. A few large channels, such as
Qwen2's biases make, would leave the others too few steps. Those channels are much the same for any text. So a
*trial* runs a few tokens with two planes while the decoder loads, and looks at the queries, keys and values.
"""

from collections.abc import Sequence

import numpy as np

from intelgemm import _core
from intelgemm._decoder.values import Value
from intelgemm._layers.dtypes import Array

TOKENS = 16
# With one plane, a score's error is about a hundredth of the size that it would have for unrelated heads.
_LARGE_SCORES, _SMALL_SCORES = 32, 1
_UNEVEN = 10  # a head's root mean square over its middle channel; SmolLM2 reaches 8


def _sizes(sample: Array) -> tuple[float, bool]:
    """Of [tokens, heads, size]: the root mean square of the largest head, and whether some head is uneven."""
    # The first token is unlike the others, and the median hides a few more that are.
    channels = np.median(np.abs(sample[1:]).astype(np.float64), axis=0) / 0.6745
    heads = np.sqrt(np.mean(channels**2, axis=1))
    return float(heads.max()), bool((heads > _UNEVEN * np.median(channels, axis=1)).any())


class Trial:
    """Of one attention. Its `samplers` run just before it. `size` is that of a head of its values."""

    def __init__(self, inputs: Sequence[Value], formulas: list[_core.Formula], size: int, scale: float):
        self._samples = [np.zeros((TOKENS, each.heads, each.size), np.float32) for each in inputs]
        self.samplers = list(map(_core.Sample, formulas, self._samples))
        self._value_size, self._scale = size, scale

    def needs_two_planes(self) -> bool:
        if not all(np.isfinite(sample).all() for sample in self._samples):
            return True
        queries, keys, *values = self._samples
        # In latent attention, the value and the rest of the key each have a scale of their own.
        parts = [slice(None)] if values else [slice(self._value_size), slice(self._value_size, None)]
        for part in parts:
            query, is_query_uneven = _sizes(queries[..., part])
            key, is_key_uneven = _sizes(keys[..., part])
            scores = self._scale * query * key * keys[..., part].shape[-1] ** 0.5
            if scores > (_SMALL_SCORES if is_query_uneven or is_key_uneven else _LARGE_SCORES):
                return True
        return _sizes(values[0] if values else keys[..., parts[0]])[1]
