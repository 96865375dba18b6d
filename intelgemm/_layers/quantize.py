"""Floats to int8, a scale to each row."""

from math import prod
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from intelgemm import _core
from intelgemm._layers import arrays, dtypes
from intelgemm._machine.cpu import candidate_isas

Quantized = tuple[NDArray[np.int8], NDArray[np.float32]]

_BLOCK_VALUES = 1 << 20  # a weight that needs converting is copied only this much at a time


def quantize_rows(x: Any) -> Quantized:
    """Quantizes x [..., ic] as a layer does. Returns int8 [..., ic] and the float32 scales [...].

    A row that holds NaN or infinity gets zeros and a scale of NaN.
    """
    if tensors := arrays.torch_support(x):
        return cast(Quantized, tuple(map(tensors.from_numpy, quantize_rows(tensors.to_numpy("x", x)))))
    x = arrays.activations(x)
    q, scale = np.empty(x.shape, np.int8), np.empty(x.shape[:-1], np.float32)
    rows = prod(x.shape[:-1])
    results = q.reshape(rows, x.shape[-1]), scale.reshape(rows)
    _core.quantize_rows(candidate_isas()[0], x, dtypes.DTYPE_CODES[x.dtype], False, *results)
    return q, scale


def quantize_weight(weight: dtypes.Array, *, checked: bool = True, rotates: bool = False) -> Quantized:
    """Unless `checked`, a row that is not finite only gets a scale of NaN."""
    oc, ic = weight.shape
    dtype = weight.dtype if weight.dtype in dtypes.DTYPE_CODES else np.dtype(np.float32)
    q, scale = np.empty((oc, ic), np.int8), np.empty(oc, np.float32)
    isa, step = candidate_isas()[0], max(_BLOCK_VALUES // ic, 1)
    for start in range(0, oc, step):
        rows = slice(start, start + step)
        with _core.DefaultFloatMode(), np.errstate(over="ignore"):
            block = np.ascontiguousarray(weight[rows], dtype)
        _core.quantize_rows(isa, block, dtypes.DTYPE_CODES[dtype], rotates, q[rows], scale[rows])
    if checked and (bad := np.isnan(scale)).any():
        raise ValueError(f"weight must be finite in float32, got NaN or infinity in row {np.argmax(bad)}")
    return q, scale
