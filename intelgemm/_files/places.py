"""Where a checkpoint's files are: in a folder, or on the Hub, from which each is fetched when needed."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from intelgemm._base import checks
from intelgemm._base.files import json_object
from intelgemm._base.objects import once
from intelgemm._files import audit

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


def read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MAX_JSON_BYTES:
        raise ValueError(f"{path} is larger than {_MAX_JSON_BYTES >> 20} MB")
    refuse_placeholder(path, data := path.read_bytes())
    return json_object(data, f"{path}: it")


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

    def names(self, depth: int = 1) -> list[str]:
        """Its files, down to so many levels of folders."""
        paths = (path for level in range(depth) for path in self.path.glob("*/" * level + "*"))
        return sorted(str(path.relative_to(self.path)) for path in paths if path.is_file())

    @once
    def config(self) -> dict[str, Any]:
        """config.json, or nothing."""
        return read_json(path) if (path := self.fetch("config.json")) else {}


class Hub(Folder):
    """All its files come from one commit: the one that the revision names when the first is fetched.

    `path` is that commit's folder in the cache. While the Hub is away, it stands for the repository.
    """

    def __init__(self, repository: str, revision: str | None, **options: Any) -> None:
        try:
            import huggingface_hub.constants
            import huggingface_hub.errors
        except ImportError:
            message = f"{repository} is no file or folder, and the Hub needs {checks.extra('hub')}"
            raise FileNotFoundError(message) from None
        self._repository, self._revision = repository, revision or "main"
        self._options, self._hub, self._fetched = options, huggingface_hub, dict[str, Path | None]()
        self._is_offline = huggingface_hub.constants.HF_HUB_OFFLINE or options.get("local_files_only")
        cache = Path(options.get("cache_dir") or huggingface_hub.constants.HF_HUB_CACHE)
        self._cache = cache / "--".join(["models", *repository.split("/")])

    @property
    def path(self) -> Path:  # type: ignore[override]
        reference = self._cache / "refs" / self._revision
        return self._cache / "snapshots" / (reference.read_text() if reference.is_file() else self._revision)

    def __str__(self) -> str:
        return self._repository

    def _refusal(self, error: Exception) -> OSError:
        if isinstance(error, self._hub.errors.GatedRepoError):
            return PermissionError(f"{self} is gated: accept its licence on the Hub, and run `hf auth login`")
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        if isinstance(error, self._hub.errors.RepositoryNotFoundError):
            reason = "it does not exist there, or it is private and needs `hf auth login`"
        return FileNotFoundError(f"{self} is no file or folder, and the Hub did not give it: {reason}")

    def fetch(self, name: str) -> Path | None:
        if name not in self._fetched:
            self._fetched[name] = self.at_hand(name) if self._is_offline else self._download(name)
        return self._fetched[name]

    def _download(self, name: str) -> Path | None:
        errors = self._hub.errors
        try:
            path = self._hub.hf_hub_download(self._repository, name, revision=self._revision, **self._options)
        except Exception as error:  # the HTTP client's own errors differ between versions
            is_absent = isinstance(error, errors.EntryNotFoundError)
            if isinstance(error, errors.LocalEntryNotFoundError):  # a mirror's 404 lacks the Hub's error code
                is_absent = _status(error.__cause__) == 404
            if is_absent or (self._cache / ".no_exist" / self.path.name / name).exists():
                return None
            with suppress(OSError):  # the listing also finds out whether all of the Hub is away
                if name not in self.names(name.count("/") + 1) or self._is_offline:
                    return self.at_hand(name)
            raise self._refusal(error) from None
        self._revision = Path(path).parents[name.count("/")].name
        return Path(path)

    def names(self, depth: int = 1) -> list[str]:
        if self._is_offline and not self.path.is_dir():
            raise FileNotFoundError(f"{self} is no file or folder, and in offline mode it is not downloaded")
        if self._is_offline:
            return super().names(depth)
        try:
            asked = {"revision": self._revision, "token": self._options.get("token")}
            listed = self._hub.list_repo_files(self._repository, **asked)
        except Exception as error:
            if _status(error) in (400, 404) or not self.path.is_dir():
                raise self._refusal(error) from None
            audit.warn(self, "the Hub is away or refuses, so only files that were downloaded before are used")
            self._is_offline = True
            return super().names(depth)
        return sorted(name for name in listed if name.count("/") < depth)


def _status(error: object) -> int:
    """Of an HTTP error. No answer at all counts as that of a server which is down."""
    return int(getattr(getattr(error, "response", None), "status_code", 503))


def locate(source: Any, revision: str | None = None, **hub_options: Any) -> tuple[Folder, str | None]:
    """The place, and the one file in it that was named, if one was."""
    checks.of_type("source", source, str | os.PathLike, "a file, a folder or a Hub id")
    checks.of_type("revision", revision, str | None, "a branch, a tag or a commit")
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
