"""Floats to int8, a scale to each row."""

from collections.abc import Iterator
from math import prod

import numpy as np
from numpy.typing import DTypeLike, NDArray

from intelgemm import _core
from intelgemm._layers import arrays, dtypes
from intelgemm._machine.cpu import candidate_isas

Quantized = tuple[NDArray[np.int8], NDArray[np.float32]]

_BLOCK_VALUES = 1 << 20


def quantize_rows(x: dtypes.ArrayOrTensor) -> Quantized:
    """Quantizes x [..., ic] as a layer does. Returns int8 [..., ic] and the float32 scales [...].

    A row that holds NaN or infinity gets zeros and a scale of NaN.
    """
    tensors = arrays.torch_support(x)
    if tensors is not None:
        integers, scales = quantize_rows(tensors.to_numpy("x", x))
        return tensors.from_numpy(integers), tensors.from_numpy(scales)
    x = arrays.activations(x)
    integers = np.empty(x.shape, np.int8)
    scales = np.empty(x.shape[:-1], np.float32)
    rows = prod(x.shape[:-1])
    flat_integers = integers.reshape(rows, x.shape[-1])
    isa = candidate_isas()[0]
    _core.quantize_rows(isa, x, dtypes.DTYPE_CODES[x.dtype], False, flat_integers, scales.reshape(rows))
    return integers, scales


def row_blocks(weight: dtypes.Array, dtype: DTypeLike) -> Iterator[tuple[slice, dtypes.Array]]:
    """Gives a matrix's rows in contiguous blocks of `dtype`, so that all of it is never copied at once."""
    oc, ic = weight.shape
    step = max(_BLOCK_VALUES // ic, 1)
    for start in range(0, oc, step):
        rows = slice(start, start + step)
        with _core.DefaultFloatMode(), np.errstate(over="ignore"):
            block = np.ascontiguousarray(weight[rows], dtype)
        yield rows, block


def rotated(rows: dtypes.Array, back: bool = False) -> dtypes.Array:
    """A float32 copy of the rows, rotated as a decoder's are. `back` undoes that."""
    with _core.DefaultFloatMode(), np.errstate(over="ignore"):
        result = np.array(rows, np.float32, order="C")
    _core.rotate_rows(candidate_isas()[0], result, back)
    return result


def quantize_weight(weight: dtypes.Array, *, checked: bool = True, rotates: bool = False) -> Quantized:
    """Rounds a float matrix to int8 with a scale for each row, after rotating it if asked to.

    A row that is not finite raises ValueError. Unless `checked`, it only gets a scale of NaN.
    """
    dtype = weight.dtype if weight.dtype in dtypes.DTYPE_CODES else np.dtype(np.float32)
    integers = np.empty(weight.shape, np.int8)
    scales = np.empty(len(weight), np.float32)
    isa = candidate_isas()[0]
    for rows, block in row_blocks(weight, dtype):
        _core.quantize_rows(isa, block, dtypes.DTYPE_CODES[dtype], rotates, integers[rows], scales[rows])
    is_bad = np.isnan(scales)
    if checked and is_bad.any():
        raise ValueError(f"weight must be finite in float32, got NaN or infinity in row {np.argmax(is_bad)}")
    return integers, scales
