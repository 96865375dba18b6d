"""Calls layers from Numba's compiled code, with no Python in between."""

from collections.abc import Callable
from typing import Any

import numpy as np

from intelgemm import _core
from intelgemm._base.checks import importing as _importing
from intelgemm._layers.dtypes import Array as _Array

with _importing("numba", "intelgemm.numba"):
    import llvmlite.binding
    import numba
    from numba import types
    from numba.core.errors import TypingError

__all__ = ["linear", "moe"]

# These are the functions of intelgemm.h. They are called by name, because code that holds an address
# cannot be cached. Caches on disk refer to the names, so a change of signature needs a new one.
for _name, _address in _core.C_SYMBOLS.items():
    llvmlite.binding.add_symbol(_name, _address)
_POINTER = types.voidptr
_call = types.ExternalFunction("intelgemm_call", types.int32(types.int64, _POINTER, _POINTER))
_ROUTED = types.int32(types.int64, _POINTER, _POINTER, _POINTER, types.int32, _POINTER)
_call_moe = types.ExternalFunction("intelgemm_call_moe", _ROUTED)
_error = types.ExternalFunction("intelgemm_error", types.CPointer(types.uint8)())

_OUT_OF_MEMORY = _core.C_OUT_OF_MEMORY
_FAILED = _core.C_FAILED
_DTYPE_CODES = {types.float32: _core.DTYPES.index("float32"), types.uint16: _core.DTYPES.index("bfloat16")}
_KINDS = "float32, or of uint16 holding bfloat16 bits"
# The fields of an ig_rows, by their place in it as words of 64 bits.
_DATA, _DTYPE, _ROWS, _COLUMNS, _STRIDE = range(5)
_ROWS_WORDS = 6


def _check(x: object, out: object) -> None:
    for name, array in (("x", x), ("out", out)):
        if not isinstance(array, np.ndarray) or array.dtype not in (np.float32, np.uint16):
            given = getattr(array, "dtype", type(array).__name__)
            raise TypeError(f"{name} must be an array of {_KINDS}, got {given}")


def linear(handle: int, x: _Array, out: _Array) -> None:
    """Writes layer(x) into `out`, where `handle` is that of a Linear, a GatedMLP or a MultiLinear.

    x is [..., ic] and out is [..., oc], with a MultiLinear's outputs side by side. Each is float32, or
    uint16 holding bfloat16 bits. It works inside `@njit` functions, and from Python.
    """
    _check(x, out)
    _compiled_linear(handle, x, out)


def moe(handle: int, x: _Array, ids: _Array, weights: _Array, out: _Array) -> None:
    """As `linear`, for an MoE. `ids` is int32 and `weights` is float32, and both are [..., top_k]."""
    _check(x, out)
    _compiled_moe(handle, x, ids, weights, out)


def _mistake(handle: types.Type, x: types.Array, out: types.Array) -> str | None:
    """Checks the arguments' Numba types.

    A wrong type raises at once. A wrong shape is returned as a message, for a ValueError when the code runs.
    """
    if not isinstance(handle, types.Integer):
        raise TypingError(f"handle must be a layer's .handle, got {handle}")
    if not all(isinstance(array, types.Array) and array.dtype in _DTYPE_CODES for array in (x, out)):
        raise TypingError(f"x and out must be arrays of {_KINDS}, got {x} and {out}")
    if x.ndim == 0 or x.ndim != out.ndim:
        return f"x and out must be [..., ic] and [..., oc], got {x.ndim} and {out.ndim} dimensions"
    return None if out.mutable else "out must be writeable, got a read-only array"


_compiled_inside: Callable[[Any], Any] = numba.extending.register_jitable


@_compiled_inside
def _fill_rows(words: _Array, array: _Array, dtype: int, rows: int) -> None:
    words[_DATA] = array.ctypes.data
    words[_DTYPE] = dtype
    words[_ROWS] = rows
    words[_COLUMNS] = array.shape[-1]
    words[_STRIDE] = array.shape[-1]


@_compiled_inside
def _describe(x: _Array, x_dtype: int, out: _Array, out_dtype: int) -> _Array:
    """Fills an ig_rows for x and one for out, which must both be contiguous."""
    rows = 1
    for axis in range(x.ndim - 1):
        rows *= x.shape[axis]
        if out.shape[axis] != x.shape[axis]:
            raise ValueError(f"out must have x's size on axis {axis}, {x.shape[axis]}, got {out.shape[axis]}")
    both = np.zeros((2, _ROWS_WORDS), np.int64)
    _fill_rows(both[0], x, x_dtype, rows)
    _fill_rows(both[1], out, out_dtype, rows)
    return both


@_compiled_inside
def _conclude(status: int, dense_x: _Array, dense_out: _Array, out: _Array) -> None:
    """Raises the call's error, or copies its result into `out` if it went elsewhere.

    It takes `dense_x` so that Numba keeps that alive during the call.
    """
    if status != 0:
        text = _error()
        message = ""
        while text[len(message)] != 0:
            message += chr(text[len(message)])
        if status == _OUT_OF_MEMORY:
            raise MemoryError(message)
        if status == _FAILED:
            raise OSError(message)
        raise ValueError(message)
    if dense_out.ctypes.data != out.ctypes.data:
        out[...] = dense_out


# These take the arguments' types, and return the function to compile for them. They have no annotations,
# since Numba compares their signatures with those of what they return.
def _linear(handle, x, out):  # type: ignore[no-untyped-def]
    mistake = _mistake(handle, x, out)
    x_dtype = _DTYPE_CODES[x.dtype]
    out_dtype = _DTYPE_CODES[out.dtype]

    def refuse(handle, x, out):  # type: ignore[no-untyped-def]
        raise ValueError(mistake)

    def run(handle, x, out):  # type: ignore[no-untyped-def]
        dense_x = np.ascontiguousarray(x)
        dense_out = np.ascontiguousarray(out)
        both = _describe(dense_x, x_dtype, dense_out, out_dtype)
        status = _call(handle, both[0].ctypes, both[1].ctypes)
        _conclude(status, dense_x, dense_out, out)

    return refuse if mistake else run


def _moe(handle, x, ids, weights, out):  # type: ignore[no-untyped-def]
    mistake = _mistake(handle, x, out)
    x_dtype = _DTYPE_CODES[x.dtype]
    out_dtype = _DTYPE_CODES[out.dtype]
    kinds = [(getattr(each, "dtype", 0), getattr(each, "ndim", 0)) for each in (ids, weights)]
    if kinds != [(types.int32, x.ndim), (types.float32, x.ndim)]:
        wanted = "int32 and float32 with x's dimensions"
        raise TypingError(f"ids and weights must be {wanted}, got {ids} and {weights}")

    def refuse(handle, x, ids, weights, out):  # type: ignore[no-untyped-def]
        raise ValueError(mistake)

    def run(handle, x, ids, weights, out):  # type: ignore[no-untyped-def]
        if ids.shape != weights.shape or ids.shape[:-1] != x.shape[:-1]:
            raise ValueError("ids and weights must both have shape [..., top_k], with x's leading sizes")
        dense_x = np.ascontiguousarray(x)
        dense_out = np.ascontiguousarray(out)
        both = _describe(dense_x, x_dtype, dense_out, out_dtype)
        dense_ids = np.ascontiguousarray(ids)
        dense_weights = np.ascontiguousarray(weights)
        status = _call_moe(
            handle, both[0].ctypes, dense_ids.ctypes, dense_weights.ctypes, ids.shape[-1], both[1].ctypes
        )
        _conclude(status, dense_x, dense_out, out)

    return refuse if mistake else run


numba.extending.overload(linear)(_linear)
numba.extending.overload(moe)(_moe)
_compiled_linear = numba.njit(nogil=True)(lambda handle, x, out: linear(handle, x, out))
_compiled_moe = numba.njit(nogil=True)(lambda handle, x, ids, weights, out: moe(handle, x, ids, weights, out))
