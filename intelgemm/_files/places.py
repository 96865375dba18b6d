"""Where a checkpoint's files are. hub.py has the one place that is not a folder."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from intelgemm._base.checks import Json
from intelgemm._base.files import json_object

_MAX_JSON_BYTES = 100 << 20


class MissingPartError(FileNotFoundError, ValueError):
    """A file that the checkpoint names is not there, which makes it both missing and bad."""


def refuse_placeholder(path: Path, head: bytes) -> None:
    """Raises if a file's first bytes show that it is not what its name says."""
    if head.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer, not the data: run `git lfs pull`")
    if head.startswith((b"PK\x03\x04", b"\x80\x02\x8a\x0a")):
        raise ValueError(f"{path} is a pickle or a zip archive, which is never loaded: use safetensors")


def read_json(path: Path) -> Json:
    if path.stat().st_size > _MAX_JSON_BYTES:
        raise ValueError(f"{path} is larger than {_MAX_JSON_BYTES >> 20} MB")
    data = path.read_bytes()
    refuse_placeholder(path, data)
    return json_object(data, f"{path}: it")


class Place(ABC):
    """Files by their relative names."""

    def __init__(self) -> None:
        self._json_files: dict[str, Json] = {}

    @property
    def is_listed_in_part(self) -> bool:
        """Whether it may have files that `names` does not know."""
        return False

    @abstractmethod
    def at_hand(self, name: str) -> Path | None:
        """The file, if having it takes no download."""

    @abstractmethod
    def fetch(self, name: str) -> Path | None:
        """The file, or None if there is none of that name."""

    @abstractmethod
    def names(self, depth: int = 1) -> list[str]:
        """Its files, down to so many levels of folders."""

    @contextmanager
    def streaming(self, name: str) -> Iterator[tuple[BinaryIO, int]]:
        """A file from its start, and its size. What is not read is not downloaded."""
        path = self.at_hand(name)
        if path is None:
            raise FileNotFoundError(f"{self} has no file {name}")
        with path.open("rb") as file:
            yield file, path.stat().st_size

    def json(self, name: str) -> Json:
        """A small JSON file's object, or an empty one if there is no such file. Callers share the result."""
        if name not in self._json_files:
            path = self.fetch(name)
            self._json_files[name] = read_json(path) if path else {}
        return self._json_files[name]


class Folder(Place):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path

    def __str__(self) -> str:
        return str(self.path)

    def at_hand(self, name: str) -> Path | None:
        path = self.path / name
        return path if path.is_file() else None

    def fetch(self, name: str) -> Path | None:
        return self.at_hand(name)

    def names(self, depth: int = 1) -> list[str]:
        paths = (path for level in range(depth) for path in self.path.glob("*/" * level + "*"))
        return sorted(str(path.relative_to(self.path)) for path in paths if path.is_file())
