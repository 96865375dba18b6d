"""A tensor in a file.

It is read and not mapped: a mapping would count as memory, and a file cut short would crash.
"""

import os
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from intelgemm._layers.dtypes import Array

DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(kind)
    for name, kind in {
        "F64": "<f8",
        "F32": "<f4",
        "F16": "<f2",
        "BF16": ml_dtypes.bfloat16,
        "F8_E4M3": ml_dtypes.float8_e4m3fn,
        "F8_E5M2": ml_dtypes.float8_e5m2,
        "F8_E8M0": "u1",
        "BOOL": "?",
        **{f"{sign.upper()}{8 * size}": f"<{sign}{size}" for sign in "iu" for size in (1, 2, 4, 8)},
    }.items()
}
FLOATS = ("F64", "F32", "F16", "BF16")
Q8_0_BLOCK = np.dtype([("scale", "<f2"), ("values", "i1", 32)])
MAX_DIMENSIONS = 8
ALL = slice(None)


@dataclass(frozen=True)
class Tensor:
    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self.path}: {self.name} {problem}")

    def _stored(self) -> tuple[np.dtype[Any], tuple[int, ...]]:
        if self.dtype == "Q8_0":
            return Q8_0_BLOCK, (*self.shape[:-1], self.shape[-1] // 32)
        if self.dtype not in DTYPES:
            raise self.error(f"is of type {self.dtype}, which intelgemm does not read")
        return DTYPES[self.dtype], self.shape

    @property
    def nbytes(self) -> int:
        dtype, shape = self._stored()
        return prod(shape) * dtype.itemsize

    def read(self, rows: slice = ALL) -> Array:
        """Some of the first axis. Q8_0 comes as float32."""
        dtype, shape = self._stored()
        start, stop, _ = rows.indices(shape[0] if shape else 1)
        array = np.empty((max(stop - start, 0), *shape[1:]) if shape else (), dtype)
        with self.path.open("rb", buffering=0) as file:
            file.seek(self.offset + start * prod(shape[1:]) * dtype.itemsize)
            unread = array.reshape(-1).view(np.uint8).data
            while len(unread):
                if not (count := file.readinto(unread)):
                    raise self.error(f"is cut short: the file ends at byte {os.fstat(file.fileno()).st_size}")
                unread = unread[count:]
        if self.dtype == "Q8_0":
            with np.errstate(invalid="ignore"):  # a scale that is not finite is refused with its row
                values: Array = array["values"] * array["scale"].astype(np.float32)[..., None]
            return values.reshape(*array.shape[:-1], self.shape[-1])
        return array

    def part(self, index: int) -> "Tensor":
        """One index of the first axis."""
        is_known = self.dtype in (*DTYPES, "Q8_0")
        offset = self.offset + (index * (self.nbytes // self.shape[0]) if is_known else 0)
        return Tensor(self.path, f"{self.name}[{index}]", self.dtype, self.shape[1:], offset)
