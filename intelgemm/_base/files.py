"""Our own files: written so that a reader never sees half of one, and checked when they are read."""

import json
import os
import secrets
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from intelgemm._base import signals

_Schema = TypeVar("_Schema")


def sibling(path: Path) -> Path:
    """A hidden name beside `path`, from which a rename is atomic."""
    return path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.partial")


def require_writable(path: Path) -> None:
    """Raises OSError if `path` cannot be written, so that long work is not done in vain."""
    if path.is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a folder")
    try:
        trial = sibling(path.resolve())
        with signals.deferred():
            trial.touch()
            trial.unlink()
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from None


def write_atomically(path: Path, text: str) -> None:
    """Replaces a file's contents in one step. A symbolic link is followed, and stays."""
    path = path.resolve()
    partial = sibling(path)
    try:
        with partial.open("w", encoding="utf-8", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def json_object(data: bytes, what: str) -> dict[str, Any]:
    """Parses a JSON object. Raises ValueError with a sentence that starts with `what`."""
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{what} is not valid JSON: {error!s:.100}") from None
    if not isinstance(document, dict):
        raise ValueError(f"{what} must be a JSON object, got {type(document).__name__}")
    return document


def parse_stored(data: bytes, schema: type[_Schema], format: str, version: int, description: str) -> _Schema:
    """Parses JSON that names its own format and version. Raises ValueError with the cause."""
    document = json_object(data, "it is damaged: it")
    if document.get("format") != format:
        raise ValueError(f"it is not {description}")
    found = document.get("version")
    if found != version:
        raise ValueError(f"its version is {found!r:.40}, and this intelgemm reads {version}")
    try:
        return msgspec.convert(document, schema)
    except msgspec.ValidationError as error:
        raise ValueError(f"it is damaged: {error!s:.200}") from None
