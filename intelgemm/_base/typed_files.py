"""Text files that people write, however an editor or a spreadsheet saved them."""

import codecs
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from bs4.dammit import UnicodeDammit

_Parsed = TypeVar("_Parsed")
_WITHOUT_A_MARK = ["utf-8", "windows-1252"]  # the first that fits, unless a byte order mark decides
_EMPTY = b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE


def text_of(data: bytes, max_bytes: int) -> str:
    """Its lines end in a line feed alone."""
    if len(data) > max_bytes:
        raise ValueError(f"it is larger than {max_bytes >> 20} MB")
    if data in _EMPTY:
        return ""
    decoded = UnicodeDammit(data, user_encodings=_WITHOUT_A_MARK)
    text = decoded.unicode_markup or ""
    marked = decoded.detector.sniffed_encoding
    is_known = (
        decoded.original_encoding in ([marked] if marked else _WITHOUT_A_MARK)
        and not decoded.contains_replacement_characters
    )
    if not is_known or "\0" in text:
        raise ValueError("it is not text in UTF-8, UTF-16 or Windows-1252")
    return re.sub(r"\r\n?", "\n", text.rstrip("\x1a"))


def read(path: Path, max_bytes: int, parse: Callable[[bytes], _Parsed]) -> _Parsed:
    """`parse` gets one byte too many if the file is too large. Its errors get the file's name."""
    with path.open("rb") as file:
        try:
            return parse(file.read(max_bytes + 1))
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None


def read_text(path: Path, max_bytes: int) -> str:
    return read(path, max_bytes, lambda data: text_of(data, max_bytes))
