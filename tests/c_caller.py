"""Builds adapters/callers/caller.c, and calls layers through it."""

import ctypes
import subprocess

import numpy as np
from helpers import TESTS

import intelgemm as ig

DTYPES = ["float32", "bfloat16", "float16", "int8"]


class Rows(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int),
        *((name, ctypes.c_int64) for name in ("rows", "columns", "stride")),
        ("scales", ctypes.c_void_p),
    )


def rows_of(array, scales=None, **changes):
    stride, scales = array.strides[0] // array.itemsize, None if scales is None else scales.ctypes.data
    rows = Rows(array.ctypes.data, DTYPES.index(array.dtype.name), *array.shape, stride, scales)
    for name, value in changes.items():
        setattr(rows, name, value)
    return rows


class Caller:
    def __init__(self, folder, include=None):
        self.path = str(folder / "caller.so")
        flags = ["-std=c11", "-O2", "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-shared", "-fPIC"]
        source = TESTS / "adapters/callers/caller.c"
        subprocess.run(
            ["cc", *flags, f"-I{include or ig.get_include()}", source, "-o", self.path], check=True
        )
        self._library = ctypes.CDLL(self.path)  # which lets go of the GIL
        self._library.why.restype = ctypes.c_char_p

    def start(self):
        assert ctypes.PyDLL(self.path).start() == 0
        return self

    def __call__(self, handle, x, out, ids=None, weights=None, times=1):
        """Returns the error's text, or None."""
        routing = [None, None, 0]
        if ids is not None:
            ids = ids.astype(np.int32)
            routing = [ctypes.c_void_p(ids.ctypes.data), ctypes.c_void_p(weights.ctypes.data), ids.shape[1]]
        status = self._library.repeat(
            times, ctypes.c_uint64(handle), ctypes.byref(x), *routing, ctypes.byref(out)
        )
        return self._library.why().decode() if status else None
