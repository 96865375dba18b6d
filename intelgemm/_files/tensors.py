"""A tensor in a file.

It is read and not mapped: a mapping would count as memory, and a file cut short would crash.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from io import FileIO
from math import prod
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import ml_dtypes
import numpy as np

from intelgemm._files.gguf_blocks import QUANTIZED_TYPES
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


class Stamp(NamedTuple):
    """What changes when a file does."""

    inode: int
    size: int
    modified_ns: int


def stamp_of(file: BinaryIO) -> Stamp:
    status = os.fstat(file.fileno())
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns)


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

    def require_readable(self) -> None:
        self._stored()

    def _stored(self) -> tuple[np.dtype[Any], tuple[int, ...]]:
        """The dtype and shape of its array in the file, where an item may be a block of weights."""
        kind = QUANTIZED_TYPES.get(self.dtype)
        if kind:
            return kind.dtype, (*self.shape[:-1], self.shape[-1] // kind.weights)
        if self.dtype not in DTYPES:
            raise self.error(f"is of type {self.dtype}, which intelgemm does not read")
        return DTYPES[self.dtype], self.shape

    @property
    def nbytes(self) -> int:
        dtype, shape = self._stored()
        return prod(shape) * dtype.itemsize

    @contextmanager
    def opened(self) -> Iterator[FileIO]:
        """Checks, before and after it is read, that this is still the file whose header was read."""
        with self.path.open("rb", buffering=0) as file:
            self._require_unchanged(file)
            yield file
            self._require_unchanged(file)

    def leave_page_cache(self) -> None:
        """Linux drops only whole folios, so this takes in the one that it shares with the tensor before."""
        start = max(self.offset - _LARGEST_FOLIO, 0)
        drop_from_page_cache(self.path, start, self.offset + self.nbytes - start)

    def _require_unchanged(self, file: BinaryIO) -> None:
        stamp = stamp_of(file)
        if stamp != self.stamp:
            is_cut = stamp.size < self.offset + self.nbytes
            cut = f", and is cut short at byte {stamp.size}" if is_cut else ""
            raise self.error(f"cannot be read: the file has changed since it was opened{cut}; load it again")

    def stored(self, rows: slice = ALL) -> Array:
        """Some of the first axis, as the file has it."""
        dtype, shape = self._stored()
        start, stop, _ = rows.indices(shape[0] if shape else 1)
        array = np.empty((max(stop - start, 0), *shape[1:]) if shape else (), dtype)
        with self.opened() as file:
            file.seek(self.offset + start * prod(shape[1:]) * dtype.itemsize)
            unread = array.reshape(-1).view(np.uint8).data
            while len(unread):
                count = file.readinto(unread)
                if not count:
                    raise self.error(f"is cut short: the file ends at byte {os.fstat(file.fileno()).st_size}")
                unread = unread[count:]
        return array

    def decoded(self, stored: Array) -> Array:
        """Turns GGUF's blocks into float32, and leaves plain types as they are."""
        kind = QUANTIZED_TYPES.get(self.dtype)
        if kind is None:
            return stored
        if not stored.size:
            return np.empty((*stored.shape[:-1], self.shape[-1]), np.float32)
        return kind.floats(stored.reshape(-1, stored.shape[-1])).reshape(*stored.shape[:-1], -1)

    def read(self, rows: slice = ALL) -> Array:
        return self.decoded(self.stored(rows))

    def rows(self, start: int, stop: int) -> "Tensor":
        """A range of the first axis."""
        is_readable = self.dtype in DTYPES or self.dtype in QUANTIZED_TYPES
        row_bytes = self.nbytes // self.shape[0] if is_readable else 0  # reading the part will refuse it
        return replace(self, shape=(stop - start, *self.shape[1:]), offset=self.offset + start * row_bytes)

    def part(self, index: int) -> "Tensor":
        """One index of the first axis."""
        return replace(self.rows(index, index + 1), name=f"{self.name}[{index}]", shape=self.shape[1:])
