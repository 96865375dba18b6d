"""Where a checkpoint's files are: in a folder, or on the Hub, from which each is fetched when needed."""

import json
import os
import re
from http import HTTPStatus
from pathlib import Path
from typing import Any

from intelgemm._base.checks import extra
from intelgemm._base.once import once

_MAX_JSON_BYTES = 100 << 20
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_HUB_GGUF = re.compile(r"((\w[\w.-]*)/\w[\w.-]*)/(.+\.gguf)")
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

    def names(self, folder: str = "") -> list[str]:
        """The files that lie directly in it, or in one of its folders."""
        return sorted(
            str(path.relative_to(self.path)) for path in (self.path / folder).glob("*") if path.is_file()
        )

    @once
    def config(self) -> dict[str, Any]:
        """config.json, or nothing."""
        return read_json(path) if (path := self.fetch("config.json")) else {}


class Hub(Folder):
    """All its files come from one commit: the one that the revision names when the first is fetched."""

    def __init__(self, repository: str, revision: str | None, **options: Any) -> None:
        try:
            import huggingface_hub.constants
            import huggingface_hub.errors
        except ImportError:
            message = f"{repository} is no file or folder, and the Hub needs {extra('hub')}"
            raise FileNotFoundError(message) from None
        self._repository, self._revision = repository, revision
        self._options, self._hub = options, huggingface_hub
        self._fetched: dict[str, Path | None] = {}

    def __str__(self) -> str:
        return self._repository

    def _missing(self, error: Exception) -> OSError:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        return FileNotFoundError(
            f"{self._repository} is no file or folder, and the Hub did not give it: {reason}"
        )

    def _cached(self, name: str) -> Any:
        return self._hub.try_to_load_from_cache(
            self._repository, name, self._options.get("cache_dir"), self._revision
        )

    def at_hand(self, name: str) -> Path | None:
        return Path(cached) if isinstance(cached := self._cached(name), str) else None

    def fetch(self, name: str) -> Path | None:
        if name not in self._fetched:
            self._fetched[name] = self._download(name)
        return self._fetched[name]

    def _download(self, name: str) -> Path | None:
        errors = self._hub.errors
        try:
            path = Path(
                self._hub.hf_hub_download(self._repository, name, revision=self._revision, **self._options)
            )
        except errors.LocalEntryNotFoundError as error:
            # The file is absent only if a mirror says 404 without the Hub's error code, if the Hub said so
            # before, or if we are not to ask.
            response = getattr(error.__cause__, "response", None)
            if (
                getattr(response, "status_code", None) == HTTPStatus.NOT_FOUND
                or self._cached(name) is not None
                or self._hub.constants.HF_HUB_OFFLINE
                or self._options.get("local_files_only")
            ):
                return None
            raise self._missing(error) from None
        except errors.EntryNotFoundError:
            return None
        except Exception as error:  # the HTTP client's own errors differ between versions
            raise self._missing(error) from None
        self._revision = path.parents[name.count("/")].name  # the cache's folder is named after the commit
        return path

    def names(self, folder: str = "") -> list[str]:
        try:
            listed = self._hub.list_repo_files(
                self._repository, revision=self._revision, token=self._options.get("token")
            )
        except Exception as error:
            raise self._missing(error) from None
        return sorted(name for name in listed if name.rpartition("/")[0] == folder)


def locate(source: Any, revision: str | None = None, **hub_options: Any) -> tuple[Folder, str | None]:
    """The place, and the one file in it that was named, if one was."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source must be a file, a folder or a Hub id, got {type(source).__name__}")
    if revision is not None and not isinstance(revision, str):
        raise TypeError(f"revision must be a branch, a tag or a commit, got {type(revision).__name__}")
    path = Path(source).expanduser().absolute()
    if path.exists():
        if revision not in (None, "main"):
            raise ValueError(f"revision is for a Hub id, and {source} is on this machine")
        return (Folder(path), None) if path.is_dir() else (Folder(path.parent), path.name)
    if isinstance(source, str) and _HUB_ID.fullmatch(source) and not source.endswith(_FILE_SUFFIXES):
        return Hub(source, revision, **hub_options), None
    if isinstance(source, str) and (found := _HUB_GGUF.fullmatch(source)) and not Path(found[2]).exists():
        return Hub(found[1], revision, **hub_options), found[3]
    raise FileNotFoundError(f"{source} does not exist")
