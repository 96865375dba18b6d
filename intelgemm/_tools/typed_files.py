"""Text files that people write, however an editor or a spreadsheet saved them."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from charset_normalizer import from_bytes

_Parsed = TypeVar("_Parsed")


def text_of(data: bytes, max_bytes: int) -> str:
    """Its lines end in a line feed alone."""
    if len(data) > max_bytes:
        raise ValueError(f"it is larger than {max_bytes >> 20} MB")
    # A table of numbers looks like no language, so nothing is refused for being too messy.
    text = from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1e9).best()
    if text is None or "\0" in str(text):
        raise ValueError("it is not text in UTF-8, UTF-16 or Windows-1252")
    return re.sub(r"\r\n?", "\n", str(text).rstrip("\x1a"))


def read(path: Path, max_bytes: int, parse: Callable[[bytes], _Parsed]) -> _Parsed:
    """`parse` gets one byte too many if the file is too large. Its errors get the file's name."""
    with path.open("rb") as file:
        try:
            return parse(file.read(max_bytes + 1))
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
