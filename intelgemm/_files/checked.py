"""Tensors with checksums. Each has a companion, which holds a CRC-32 for every 16 rows of it."""

import zlib
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from intelgemm import _core
from intelgemm._files.tensors import ALL, DTYPES, Tensor
from intelgemm._layers.dtypes import Array

SUFFIX = ".crc32"  # of the companion's name
_ROWS = _core.CHECKED_ROWS


@lru_cache
def _seed(dtype: np.dtype[Any], shape: tuple[int, ...]) -> int:
    """Every checksum starts from this one, so that a damaged header shows too."""
    return zlib.crc32(f"{dtype.name} {list(shape)}".encode())


def checksums(rows: Array, shape: tuple[int, ...]) -> Array:
    """For some rows of a tensor of this shape, from a multiple of 16 on. A vector counts as one row."""
    data = np.ascontiguousarray(np.atleast_2d(rows)).view(np.uint8)
    return _core.checksums(data.reshape(len(data), prod(data.shape[1:])), _seed(rows.dtype, shape))


@dataclass(frozen=True)
class CheckedTensor:
    tensor: Tensor
    companion: Tensor

    def __post_init__(self) -> None:
        rows = self.tensor.shape[0] if len(self.tensor.shape) > 1 else 1
        if self.tensor.dtype not in DTYPES or (self.companion.dtype, self.companion.shape) != (
            "U32",
            (-(-rows // _ROWS),),
        ):
            raise self.tensor.damage()

    @property
    def seed(self) -> int:
        return _seed(DTYPES[self.tensor.dtype], self.tensor.shape)

    def read(self, rows: slice = ALL) -> Array:
        """Some rows, or all of a vector. It raises ValueError if they are damaged."""
        shape = self.tensor.shape
        if len(shape) < 2:
            return self._checked(ALL, ALL)
        start, stop, _ = rows.indices(shape[0])
        first = start // _ROWS
        end = -(-stop // _ROWS)
        values = self._checked(slice(first * _ROWS, end * _ROWS), slice(first, end))
        return values[start - first * _ROWS : stop - first * _ROWS]

    def _checked(self, rows: slice, sums: slice) -> Array:
        values = self.tensor.read(rows)
        if not np.array_equal(checksums(values, self.tensor.shape), self.companion.read(sums)):
            raise self.tensor.damage()
        return values
