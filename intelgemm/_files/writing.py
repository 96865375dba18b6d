"""Writes a model's folder, a few tensors at a time. The folder gets its name only when it is whole."""

import errno
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from intelgemm._base import files, signals
from intelgemm._base.checks import Json
from intelgemm._base.progress import Progress
from intelgemm._files import manifest, safetensors
from intelgemm._files.safetensors import Entry
from intelgemm._files.tensors import DTYPES
from intelgemm._layers.dtypes import Array

SHARD_BYTES = 4 << 30


@dataclass(frozen=True)
class Item:
    """Tensors that are computed together, when their turn comes."""

    label: str  # for the progress bar
    entries: Sequence[Entry]
    compute: Callable[[], Sequence[Array]]

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.entries)


def _into_shards(items: Sequence[Item]) -> dict[str, list[Item]]:
    """The items by the name of their file."""
    shards: list[list[Item]] = []
    filled = 0
    for item in items:
        if not shards or filled + item.nbytes > SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1].append(item)
        filled += item.nbytes
    count = len(shards)
    if count == 1:
        return {"model.safetensors": shards[0]}
    return {f"model-{index + 1:05}-of-{count:05}.safetensors": shards[index] for index in range(count)}


def _index_of(shards: Mapping[str, list[Item]]) -> Json:
    entries = [(entry, file) for file, items in shards.items() for item in items for entry in item.entries]
    return {
        "metadata": {"total_size": sum(entry.nbytes for entry, _ in entries)},
        "weight_map": {entry.name: file for entry, file in entries},
    }


def _write_shard(path: Path, items: list[Item], progress: Progress) -> None:
    unfinished = path.with_suffix(".partial")  # since even the hidden folder outlives a kill
    with unfinished.open("wb") as file:
        offsets = safetensors.write_header(file, (entry for item in items for entry in item.entries))
        for item in items:
            progress(item.label)
            for entry, array in zip(item.entries, item.compute(), strict=True):
                file.seek(offsets[entry.name])
                file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        file.flush()
        os.fsync(file.fileno())
    unfinished.replace(path)


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Writes one safetensors file."""
    names = {
        dtype: name for name, dtype in DTYPES.items()
    }  # of two names for a type, the later is the plain one
    entries = [Entry(name, names[array.dtype], array.shape) for name, array in arrays.items()]
    _write_shard(path, [Item("", entries, lambda: list(arrays.values()))], lambda name: None)


def write_side_files(folder: Path, side_files: Mapping[str, Path | bytes], config: Json) -> None:
    for name, content in side_files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.read_bytes() if isinstance(content, Path) else content)
    files.write_atomically(folder / "config.json", json.dumps(config, indent=2))


class NewFolder:
    """Checks at once that the folder can be made, so that the long work does not fail at its end."""

    def __init__(self, path: Path) -> None:
        self._given_path = path
        self._path = path.resolve()
        if self._path.exists() and (not self._path.is_dir() or any(self._path.iterdir())):
            raise FileExistsError(f"{path} is there already; name a new or empty folder")
        self._path.parent.mkdir(parents=True, exist_ok=True)
        # A folder that is there may be a mount point, which cannot be replaced, so it is filled from inside.
        self._fills_from_inside = self._path.exists()
        self._hidden = files.sibling(self._path / "model" if self._fills_from_inside else self._path)
        files.require_writable(self._hidden)

    def require_space(self, size: int) -> None:
        free = shutil.disk_usage(self._hidden.parent).free
        if size > free:
            sizes = f"needs {size / 1e6:.0f} MB, and its disk has {free / 1e6:.0f} MB free"
            raise OSError(f"{self._given_path} {sizes}")

    @contextmanager
    def filling(self) -> Iterator[Path]:
        """Gives a hidden folder, which becomes this one unless there is an error."""
        try:
            self._hidden.mkdir()
            yield self._hidden
            with signals.deferred():  # it may move the files one by one
                self._publish_or_keep()
        finally:
            with signals.deferred():  # a second Ctrl-C would leave gigabytes hidden
                shutil.rmtree(self._hidden, ignore_errors=True)

    def write(
        self, items: Sequence[Item], side_files: Mapping[str, Path | bytes], config: Json, progress: Progress
    ) -> None:
        shards = _into_shards(items)
        with self.filling() as folder:
            if len(shards) > 1:  # first, or the shards that a kill leaves would pass for a whole model
                index = json.dumps(_index_of(shards), indent=2)
                files.write_atomically(folder / "model.safetensors.index.json", index)
            for name, shard in shards.items():
                _write_shard(folder / name, shard, progress)
            write_side_files(folder, side_files, config)

    def _publish_or_keep(self) -> None:
        try:
            self._publish()
        except OSError as error:
            visible_name = self._hidden.name.strip(".").removesuffix(".partial")
            kept = self._hidden.replace(self._hidden.with_name(visible_name))
            raise OSError(f"cannot finish {self._path}: {error.strerror}. The result is in {kept}") from None

    def _publish(self) -> None:
        if not self._fills_from_inside:
            self._hidden.replace(self._path)
            return
        if list(self._path.iterdir()) != [self._hidden]:
            raise FileExistsError(errno.EEXIST, "something else has been put there")
        # The weights come last, so that a part never loads as the whole.
        for path in sorted(
            self._hidden.iterdir(),
            key=lambda path: (path.name == manifest.NAME, path.suffix == ".safetensors"),
        ):
            path.replace(self._path / path.name)
        self._hidden.rmdir()
