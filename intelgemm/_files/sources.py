"""From what a user names as a model to the place and the files that hold it."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from intelgemm._base import checks
from intelgemm._files import choosing, gguf_header, lora, manifest
from intelgemm._files.hub import Hub, HubOptions
from intelgemm._files.places import Folder, MissingPartError, Place

Source = str | os.PathLike[str]

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_HUB_GGUF = re.compile(r"(?P<repository>(?P<owner>\w[\w.-]*)/\w[\w.-]*)/(?P<file>.+\.gguf)")
_WITH_GGUF_TYPE = re.compile(r"(?P<source>.+):(?P<type>[\w.-]+)")  # as in owner/name:Q4_K_M
_FILE_SUFFIXES = (".safetensors", ".gguf", ".json", ".bin", ".pt", ".pth")


@dataclass(frozen=True)
class ModelFiles:
    place: Place
    names: list[str]  # one GGUF file, one manifest, one index of safetensors shards, or the shards themselves
    is_gguf: bool

    @property
    def is_prepared(self) -> bool:
        return self.names == [manifest.NAME]


# It may refuse files that are about to be downloaded: a GGUF file, or with no names safetensors files.
Preview = Callable[[ModelFiles], None]


def _locate(source: Source, revision: str | None, options: HubOptions) -> tuple[Place, str | None]:
    """The place, and the one file in it that was named, if one was."""
    checks.of_type("source", source, str | os.PathLike, "a file, a folder or a Hub id")
    checks.of_type("revision", revision, str | None, "a branch, a tag or a commit")
    path = Path(source).expanduser().absolute()
    if path.exists():
        if revision not in (None, "main"):
            raise ValueError(f"revision is for a Hub id, and {source} is on this machine")
        return (Folder(path), None) if path.is_dir() else (Folder(path.parent), path.name)
    if isinstance(source, str):
        if _HUB_ID.fullmatch(source) and not source.endswith(_FILE_SUFFIXES):
            return Hub(source, revision, options), None
        found = _HUB_GGUF.fullmatch(source)
        if found and not Path(found["owner"]).exists():
            return Hub(found["repository"], revision, options), found["file"]
    raise FileNotFoundError(f"{source} does not exist")


def _prepared_in(place: Place) -> ModelFiles:
    if place.fetch(manifest.NAME) is None:
        raise MissingPartError(f"{place} has parts of a prepared model, and lacks {manifest.NAME}")
    return ModelFiles(place, [manifest.NAME], is_gguf=False)


def _preview_gguf(place: Place, name: str, preview: Preview) -> None:
    if not all(map(place.at_hand, gguf_header.split_files(name))):
        preview(ModelFiles(place, [name], is_gguf=True))


def _preview_safetensors(place: Place, preview: Preview) -> None:
    if isinstance(place, Folder) or place.at_hand("model.safetensors") or not place.json("config.json"):
        return
    try:
        preview(ModelFiles(place, [], is_gguf=False))
    except ValueError:
        # The config that a repository has beside GGUF files is not theirs.
        if any(name.endswith(".safetensors") for name in place.names()):
            raise


def _named_file(place: Place, name: str, preview: Preview) -> ModelFiles:
    if name.endswith(".gguf"):
        _preview_gguf(place, name, preview)
    path = place.fetch(name)
    if path is None:
        raise FileNotFoundError(f"{place} has no file {name}")
    if manifest.is_part(name):
        return _prepared_in(place)
    with path.open("rb") as file:
        is_gguf = file.read(len(gguf_header.MAGIC)) == gguf_header.MAGIC
    return ModelFiles(place, [name], is_gguf)


def _model_in(place: Place, preview: Preview) -> ModelFiles:
    _preview_safetensors(place, preview)
    shards = choosing.safetensors_files(place)
    if any(map(manifest.is_part, shards)) or (not shards and manifest.NAME in place.names()):
        return _prepared_in(place)
    if shards:
        return ModelFiles(place, shards, is_gguf=False)
    name = choosing.only_gguf(place)
    if name is None:
        raise choosing.why_no_model(place)
    if lora.SETTINGS_FILE in place.names():
        problem = f"has an adapter, which cannot be merged into {name}; name that file to run it as it is"
        raise ValueError(f"{place} {problem}")
    _preview_gguf(place, name, preview)
    return ModelFiles(place, [name], is_gguf=True)


def find_model(
    source: Source, revision: str | None, gguf_file: str | None, options: HubOptions, preview: Preview
) -> ModelFiles:
    typed = _WITH_GGUF_TYPE.fullmatch(source) if isinstance(source, str) else None
    if typed and not os.path.exists(source):
        place, _ = _locate(typed["source"], revision, options)
        name: str | None = choosing.gguf_of_type(place, typed["type"])
    else:
        place, name = _locate(source, revision, options)
    if gguf_file is not None and (name or not isinstance(gguf_file, str)):
        raise ValueError(f"gguf_file must name a file in the source, a folder or Hub id; got {gguf_file!r}")
    name = name or gguf_file
    return _named_file(place, name, preview) if name else _model_in(place, preview)
