"""Files that their readers share, so that loading 90,000 tensors does not open a file for each."""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary, finalize

_KEPT_FILES = 8


class Stamp(NamedTuple):
    """What changes when a file does."""

    inode: int
    size: int
    modified_ns: int


def stamp_of(file: Path | int) -> Stamp:
    status = os.stat(file)
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns)


class OpenFile:
    """It is closed once nothing refers to it. Readers give their offsets, and never seek."""

    def __init__(self, path: Path) -> None:
        self.number = os.open(path, os.O_RDONLY)
        # At exit a daemon thread may still read it.
        finalize(self, os.close, self.number).atexit = False
        self.stamp = stamp_of(self.number)


_open: WeakValueDictionary[tuple[Path, Stamp], OpenFile] = WeakValueDictionary()
_keepers: dict[object, deque[OpenFile]] = {}


def open_file(path: Path, stamp: Stamp) -> OpenFile:
    """The file that has this stamp, if that is open. Otherwise the one that is there now."""
    file = _open.get((path, stamp))
    if file is None:
        file = OpenFile(path)
        _open[path, file.stamp] = file
        for kept in list(_keepers.values()):
            kept.append(file)
    return file


@contextmanager
def keeping_files_open() -> Iterator[None]:
    """Within it, the latest few files stay open between their readers."""
    key = object()
    _keepers[key] = deque(maxlen=_KEPT_FILES)
    try:
        yield
    finally:
        del _keepers[key]
