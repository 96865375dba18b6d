"""A tensor in a file.

It is read and not mapped: a mapping would count as memory, and a file cut short would crash.
"""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from intelgemm import _core
from intelgemm._files.open_files import OpenFile, Stamp, open_file, stamp_of
from intelgemm._layers.dtypes import Array

# The plain types, under safetensors' names.
DTYPES: dict[str, np.dtype[Any]] = {
    "F64": np.dtype("<f8"),
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E8M0": np.dtype("u1"),
    "BOOL": np.dtype("?"),
    **{f"I{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"U{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
}
FLOATS = ("F64", "F32", "F16", "BF16")
MAX_DIMENSIONS = 8
ALL = slice(None)
_LARGEST_FOLIO = 2 << 20


def drop_from_page_cache(path: Path, start: int = 0, size: int = 0) -> None:
    """Advises Linux to forget a range of a file, or with a size of 0 all from `start` on. It cannot fail."""
    with suppress(OSError), path.open("rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), start, size, os.POSIX_FADV_DONTNEED)


@dataclass(frozen=True)
class Tensor:
    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int
    stamp: Stamp | None = None  # of the file when its header was read

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self.path}: {self.name} {problem}")

    def damage(self) -> ValueError:
        return self.error("is damaged: it does not match its checksum. Copy or prepare the model again")

    def require_readable(self) -> None:
        self._stored()

    def _stored(self) -> tuple[np.dtype[Any], tuple[int, ...]]:
        """The dtype and shape of its array in the file, where GGUF's blocks count as bytes."""
        if self.dtype in DTYPES:
            return DTYPES[self.dtype], self.shape
        kind = _core.BLOCK_TYPES.get(self.dtype)
        if kind is None:
            raise self.error(f"is of type {self.dtype}, which intelgemm does not read")
        return DTYPES["U8"], (*self.shape[:-1], self.shape[-1] // kind.weights * kind.bytes)

    @property
    def nbytes(self) -> int:
        dtype, shape = self._stored()
        return prod(shape) * dtype.itemsize

    def opened(self) -> OpenFile:
        """The file whose header was read. Call `require_unchanged` after reading it."""
        assert self.stamp
        file = open_file(self.path, self.stamp)
        self._require_stamp(file.stamp)
        return file

    def require_unchanged(self) -> None:
        self._require_stamp(stamp_of(self.path))

    def _require_stamp(self, stamp: Stamp) -> None:
        if stamp != self.stamp:
            is_cut = stamp.size < self.offset + self.nbytes
            cut = f", and is cut short at byte {stamp.size}" if is_cut else ""
            raise self.error(f"cannot be read: the file has changed since it was opened{cut}; load it again")

    def leave_page_cache(self) -> None:
        """Linux drops only whole folios, so this takes in the one that it shares with the tensor before."""
        start = max(self.offset - _LARGEST_FOLIO, 0)
        drop_from_page_cache(self.path, start, self.offset + self.nbytes - start)

    def read(self, rows: slice = ALL) -> Array:
        """Some of the first axis, as the file has it."""
        dtype, shape = self._stored()
        start, stop, _ = rows.indices(shape[0] if shape else 1)
        array = np.empty((max(stop - start, 0), *shape[1:]) if shape else (), dtype)
        file = self.opened()
        offset = self.offset + start * prod(shape[1:]) * dtype.itemsize
        unread = array.reshape(-1).view(np.uint8).data
        while len(unread):
            count = os.preadv(file.number, [unread], offset)
            if not count:
                break
            offset += count
            unread = unread[count:]
        self.require_unchanged()
        if len(unread):
            raise self.error(f"is cut short: the file ends at byte {offset}")
        return array

    def rows(self, start: int, stop: int) -> "Tensor":
        """A range of the first axis."""
        is_readable = self.dtype in DTYPES or self.dtype in _core.BLOCK_TYPES
        row_bytes = self.nbytes // self.shape[0] if is_readable else 0  # reading the part will refuse it
        return replace(self, shape=(stop - start, *self.shape[1:]), offset=self.offset + start * row_bytes)

    def part(self, index: int) -> "Tensor":
        """One index of the first axis."""
        return replace(self.rows(index, index + 1), name=f"{self.name}[{index}]", shape=self.shape[1:])
