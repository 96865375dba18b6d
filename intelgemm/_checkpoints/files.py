"""Where a checkpoint's files are: in a folder, or on the Hub, from which each is fetched when needed."""

import json
import os
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from intelgemm._base.checks import extra

_MAX_JSON_BYTES = 100 << 20
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_FILE_SUFFIXES = (".safetensors", ".gguf", ".json", ".bin", ".pt", ".pth")


class MissingPartError(FileNotFoundError, ValueError):
    """A file that the checkpoint names is not there, which makes it both missing and bad."""


def refuse_placeholder(path: Path, head: bytes) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer, not the data: run `git lfs pull`")
    if head.startswith((b"PK\x03\x04", b"\x80\x02\x8a\x0a")):
        raise ValueError(f"{path} is a pickle or a zip archive, which is never loaded: use safetensors")


def parse_json(path: Path, data: bytes, what: str = "it") -> dict[str, Any]:
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: {what} is not valid JSON: {error!s:.100}") from None
    if not isinstance(document, dict):
        raise ValueError(f"{path}: {what} must be a JSON object, got {type(document).__name__}")
    return document


def read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MAX_JSON_BYTES:
        raise ValueError(f"{path} is larger than {_MAX_JSON_BYTES >> 20} MB")
    refuse_placeholder(path, data := path.read_bytes())
    return parse_json(path, data)


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def __str__(self) -> str:
        return str(self.path)

    def at_hand(self, name: str) -> Path | None:
        """The file, if having it takes no download."""
        return path if (path := self.path / name).is_file() else None

    def fetch(self, name: str) -> Path | None:
        return self.at_hand(name)

    def names(self) -> list[str]:
        return sorted(path.name for path in self.path.iterdir() if path.is_file())

    @cached_property
    def config(self) -> dict[str, Any]:
        """config.json, or nothing."""
        return read_json(path) if (path := self.fetch("config.json")) else {}


class Hub(Folder):
    def __init__(self, repository: str) -> None:
        try:
            import huggingface_hub
        except ImportError:
            message = f"{repository} is no file or folder, and the Hub needs {extra('hub')}"
            raise FileNotFoundError(message) from None
        self._repository, self._hub = repository, huggingface_hub

    def __str__(self) -> str:
        return self._repository

    def _missing(self, error: Exception) -> OSError:
        reason = str(error).strip().partition("\n")[0]
        return FileNotFoundError(
            f"{self._repository} is no file or folder, and the Hub did not give it: {reason}"
        )

    def at_hand(self, name: str) -> Path | None:
        cached = self._hub.try_to_load_from_cache(self._repository, name)
        return Path(cached) if isinstance(cached, str) else None

    def fetch(self, name: str) -> Path | None:
        try:
            return Path(self._hub.hf_hub_download(self._repository, name))
        except self._hub.errors.EntryNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise self._missing(error) from None

    def names(self) -> list[str]:
        try:
            return sorted(name for name in self._hub.list_repo_files(self._repository) if "/" not in name)
        except Exception as error:  # the HTTP client's own errors differ between versions
            raise self._missing(error) from None


def locate(source: Any) -> tuple[Folder, str | None]:
    """The place, and the one file in it that was named, if one was."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source must be a file, a folder or a Hub id, got {type(source).__name__}")
    path = Path(source).expanduser().absolute()
    if path.is_dir():
        return Folder(path), None
    if path.exists():
        return Folder(path.parent), path.name
    if isinstance(source, str) and _HUB_ID.fullmatch(source) and not source.endswith(_FILE_SUFFIXES):
        return Hub(source), None
    raise FileNotFoundError(f"{source} does not exist")
