"""Calls layers from Numba's compiled code, with no Python in between."""

from typing import Any

import numpy as np

from intelgemm import _core
from intelgemm._base.checks import extra as _extra

try:
    import llvmlite.binding
    import numba
    from numba import types
    from numba.core.errors import TypingError
except ImportError as error:
    raise ImportError(f"intelgemm.numba needs {_extra('numba')}: {error}") from error

__all__ = ["linear"]

# Called by name, because code that holds an address cannot be cached. Caches on disk refer to the
# name, so a change of signature needs a new one.
_SYMBOL = "intelgemm_call_by_handle_v1"
llvmlite.binding.add_symbol(_SYMBOL, _core.CALL_BY_HANDLE)
_call = types.ExternalFunction(
    _SYMBOL, types.int64(types.int64, types.voidptr, types.voidptr, types.int64, types.int64, types.voidptr)
)

_STALE_HANDLE, _WRONG_IC, _WRONG_OC, _OUT_OF_MEMORY = map(
    _core.STATUSES.index, ("stale_handle", "wrong_ic", "wrong_oc", "out_of_memory")
)
_DTYPE_CODES = {types.float32: _core.DTYPES.index("float32"), types.uint16: _core.DTYPES.index("bfloat16")}


def linear(handle: int, x: Any, out: Any) -> None:
    """Writes layer(x) into `out`, where `handle` is the `.handle` of a Linear or a GatedMLP.

    x is [..., ic] and out is [..., oc]: both float32, or both uint16 holding bfloat16 bits. It works
    inside `@njit` functions, and from Python.
    """
    for name, array in (("x", x), ("out", out)):
        if not isinstance(array, np.ndarray) or array.dtype not in (np.float32, np.uint16):
            given = getattr(array, "dtype", type(array).__name__)
            raise TypeError(
                f"{name} must be an array of float32, or of uint16 holding bfloat16 bits, got {given}"
            )
    _compiled(handle, x, out)


def _refuse(message: str) -> Any:
    def refuse(handle, x, out):  # type: ignore[no-untyped-def]
        raise ValueError(message)

    return refuse


# Numba compares the two signatures, annotations included.
def _implementation(handle, x, out):  # type: ignore[no-untyped-def]
    if not isinstance(handle, types.Integer):
        raise TypingError(f"handle must be a layer's .handle, got {handle}")
    if not all(isinstance(array, types.Array) and array.dtype in _DTYPE_CODES for array in (x, out)):
        raise TypingError(
            f"x and out must be arrays of float32, or of uint16 holding bfloat16 bits, got {x} and {out}"
        )
    if x.dtype != out.dtype:
        return _refuse(f"out must have x's dtype, {x.dtype}, got {out.dtype}")
    if x.ndim == 0 or x.ndim != out.ndim:
        return _refuse(f"x and out must be [..., ic] and [..., oc], got {x.ndim} and {out.ndim} dimensions")
    if not out.mutable:
        return _refuse("out must be writeable, got a read-only array")
    dtype = _DTYPE_CODES[x.dtype]

    def run(handle, x, out):  # type: ignore[no-untyped-def]
        rows = 1
        for axis in range(x.ndim - 1):
            rows *= x.shape[axis]
            if out.shape[axis] != x.shape[axis]:
                raise ValueError(
                    f"out must have x's size on axis {axis}, {x.shape[axis]}, got {out.shape[axis]}"
                )
        dense_x, dense_out = np.ascontiguousarray(x), np.ascontiguousarray(out)
        widths = np.empty(2, np.int64)
        widths[0], widths[1] = x.shape[-1], out.shape[-1]
        status = _call(handle, dense_x.ctypes, dense_out.ctypes, dtype, rows, widths.ctypes)
        if status == _STALE_HANDLE:
            raise ValueError("handle must be that of a layer which is still alive in this process")
        if status == _WRONG_IC:
            raise ValueError(f"x must have shape [..., {widths[0]}], got [..., {x.shape[-1]}]")
        if status == _WRONG_OC:
            raise ValueError(f"out must have shape [..., {widths[1]}], got [..., {out.shape[-1]}]")
        if status == _OUT_OF_MEMORY:
            raise MemoryError("no memory is left for the call's buffers")
        if status != 0:
            raise OSError("the team's threads could not be started")
        if dense_out.ctypes.data != out.ctypes.data:
            out[...] = dense_out

    return run


numba.extending.overload(linear)(_implementation)
_compiled = numba.njit(nogil=True)(lambda handle, x, out: linear(handle, x, out))
