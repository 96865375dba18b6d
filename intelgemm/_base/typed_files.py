"""Text files that people write, however an editor or a spreadsheet saved them."""

import codecs
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from bs4.dammit import UnicodeDammit

_Parsed = TypeVar("_Parsed")
_WITHOUT_A_MARK = ["utf-8", "windows-1252"]  # the first that fits, unless a byte order mark decides
# The library sees no mark in under four bytes, and would take an empty UTF-16 file for two letters.
_EMPTY = b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE
_DOS_END_OF_FILE = "\x1a"


def text_of(data: bytes, max_bytes: int) -> str:
    """Decodes a text file, and makes its lines end in a line feed alone. Raises ValueError with the cause."""
    if len(data) > max_bytes:
        raise ValueError(f"it is larger than {max_bytes >> 20} MB")
    if data in _EMPTY:
        return ""
    decoded = UnicodeDammit(data, user_encodings=_WITHOUT_A_MARK)
    text = decoded.unicode_markup or ""
    if _is_a_guess(decoded) or "\0" in text:
        raise ValueError("it is not text in UTF-8, UTF-16 or Windows-1252")
    return re.sub(r"\r\n?", "\n", text.rstrip(_DOS_END_OF_FILE))


def _is_a_guess(decoded: UnicodeDammit) -> bool:
    """Whether the library went beyond the mark or the encodings that we gave it. It never fails by itself."""
    marked = decoded.detector.sniffed_encoding
    expected = [marked] if marked else _WITHOUT_A_MARK
    return decoded.original_encoding not in expected or decoded.contains_replacement_characters


def read(path: Path, max_bytes: int, parse: Callable[[bytes], _Parsed]) -> _Parsed:
    """Parses a file, and adds its name to any ValueError. `parse` sees at most one byte too many."""
    with path.open("rb") as file:
        try:
            return parse(file.read(max_bytes + 1))
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None


def read_text(path: Path, max_bytes: int) -> str:
    return read(path, max_bytes, lambda data: text_of(data, max_bytes))
