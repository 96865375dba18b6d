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
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np

from intelgemm._files.gguf_blocks import QUANTIZED_TYPES
from intelgemm._layers.dtypes import Array

_KINDS: dict[str, Any] = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": ml_dtypes.bfloat16, "BOOL": "?"}
_KINDS |= {"F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E5M2": ml_dtypes.float8_e5m2, "F8_E8M0": "u1"}
_KINDS |= {f"{sign.upper()}{8 * size}": f"<{sign}{size}" for sign in "iu" for size in (1, 2, 4, 8)}
DTYPES: dict[str, np.dtype[Any]] = {name: np.dtype(kind) for name, kind in _KINDS.items()}
FLOATS = ("F64", "F32", "F16", "BF16")
MAX_DIMENSIONS = 8
ALL = slice(None)
_LARGEST_FOLIO = 2 << 20


def stamp_of(file: BinaryIO) -> tuple[int, ...]:
    """It changes when the file does."""
    status = os.fstat(file.fileno())
    return status.st_ino, status.st_size, status.st_mtime_ns


def drop_from_page_cache(path: Path, start: int = 0, size: int = 0) -> None:
    """A size of 0 reaches to the end. It is only advice, so it cannot fail."""
    with suppress(OSError), path.open("rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), start, size, os.POSIX_FADV_DONTNEED)


@dataclass(frozen=True)
class Tensor:
    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int
    stamp: tuple[int, ...] = ()  # of the file when its header was read

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self.path}: {self.name} {problem}")

    def _stored(self) -> tuple[np.dtype[Any], tuple[int, ...]]:
        if kind := QUANTIZED_TYPES.get(self.dtype):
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
        if (stamp := stamp_of(file)) != self.stamp:
            cut = f", and is cut short at byte {stamp[1]}" if stamp[1] < self.offset + self.nbytes else ""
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
                if not (count := file.readinto(unread)):
                    raise self.error(f"is cut short: the file ends at byte {os.fstat(file.fileno()).st_size}")
                unread = unread[count:]
        return array

    def decoded(self, stored: Array) -> Array:
        """GGUF's blocks become float32."""
        if not (kind := QUANTIZED_TYPES.get(self.dtype)):
            return stored
        if not stored.size:
            return np.empty((*stored.shape[:-1], self.shape[-1]), np.float32)
        return kind.floats(stored.reshape(-1, stored.shape[-1])).reshape(*stored.shape[:-1], -1)

    def read(self, rows: slice = ALL) -> Array:
        return self.decoded(self.stored(rows))

    def rows(self, start: int, stop: int) -> "Tensor":
        """A range of the first axis."""
        step = self.nbytes // self.shape[0] if self.dtype in (*DTYPES, *QUANTIZED_TYPES) else 0
        return replace(self, shape=(stop - start, *self.shape[1:]), offset=self.offset + start * step)

    def part(self, index: int) -> "Tensor":
        """One index of the first axis."""
        return replace(self.rows(index, index + 1), name=f"{self.name}[{index}]", shape=self.shape[1:])
