"""Tensors with checksums. Each has a companion, which holds a CRC-32 for every 16 rows of it."""

import zlib
from dataclasses import dataclass

import numpy as np

from intelgemm._files.tensors import ALL, Tensor
from intelgemm._layers.dtypes import Array

SUFFIX = ".crc32"  # of the companion's name
_ROWS = 16


def checksums(rows: Array, shape: tuple[int, ...]) -> Array:
    """For some rows of a tensor of this shape, from a multiple of 16 on. A vector counts as one row."""
    start = zlib.crc32(f"{rows.dtype.name} {list(shape)}".encode())  # so that a damaged header shows too
    data = np.ascontiguousarray(np.atleast_2d(rows)).view(np.uint8)
    return np.array(
        [zlib.crc32(data[first : first + _ROWS].data, start) for first in range(0, len(data), _ROWS)],
        np.uint32,
    )


@dataclass(frozen=True)
class CheckedTensor:
    tensor: Tensor
    companion: Tensor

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
        values = self.tensor.stored(rows)
        if not np.array_equal(checksums(values, self.tensor.shape), self.companion.stored(sums)):
            raise self.tensor.error(
                "is damaged: it does not match its checksum. Copy or prepare the model again"
            )
        return values
