"""Writing files so that a reader never sees half of one."""

import os
import secrets
from pathlib import Path


def sibling(path: Path) -> Path:
    """A hidden name beside `path`, from which a rename is atomic."""
    return path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.partial")


def require_writable(path: Path) -> None:
    """Fails now, rather than after the long work."""
    if path.is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a folder")
    try:
        (trial := sibling(path.resolve())).touch()
        trial.unlink()
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from None


def write_atomically(path: Path, text: str) -> None:
    partial = sibling(path := path.resolve())
    try:
        with partial.open("w", encoding="utf-8", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
