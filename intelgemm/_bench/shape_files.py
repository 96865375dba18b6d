"""Files of shapes: a list of names, or a table with a header, however an editor or a spreadsheet saved it."""

import csv
import re
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from intelgemm._base import typed_files
from intelgemm._bench.shapes import Shape, checked, looks_like_shape, parse_shape

MAX_BYTES = 1 << 20
_SIZES = {"mb", "ic", "oc"}
# The headings of each column, in lower case and with only their letters and digits.
_HEADINGS = {
    "mb": ("mb", "m", "batch", "batchsize", "rows"),
    "ic": ("ic", "k", "infeatures"),
    "oc": ("oc", "n", "outfeatures"),
    "shape": ("shape", "shapes"),
}
_COLUMN_OF_HEADING = {heading: column for column, headings in _HEADINGS.items() for heading in headings}

_COMMENT = re.compile(r'(^\s*"?|\s)#.*')
_COMMENT_IN_A_TABLE = re.compile(r'^\s*"?#.*|\s#[^,;\t|]*$')  # a cell that others follow may hold a #
_SEPARATOR_HINT_OR_RULE = re.compile(r'"?sep=."?|[-|:+ ]+')  # Excel's, and Markdown's
_TOTAL = re.compile(r"(grand |sub)?total:?|sum:?")
_LABEL = re.compile(r'(?<=[0-9_])n"[^"]*"')  # benchdnn's

_DECIMAL_OR_THOUSANDS = re.compile(r"[0-9]{1,3}[.,]000")
_IN_THOUSANDS = re.compile(r"[0-9]{1,3}([,.'\s][0-9]{3}){1,3}")
_WITH_EXPONENT = re.compile(r"[0-9]([.,][0-9]{1,15})?[eE]\+?0?[0-9]")
_WHOLE = re.compile(r"\+?([0-9]{1,12})([.,]0*)?")


class _Header(NamedTuple):
    separator: str
    columns: list[str | None]  # None for one that we have no use for


class _Line(NamedTuple):
    number: int
    text: str


def _cells(line: str, separator: str) -> list[str]:
    line = line.strip() if separator == " " else line
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=separator != "\t"))
    except csv.Error as error:
        raise ValueError(f"it is not CSV: {error}") from None
    return [cell.strip() for cell in cells]


def _column(heading: str) -> str | None:
    without_remark = re.sub(r"\(.*\)", "", heading.lower())
    return _COLUMN_OF_HEADING.get(re.sub(r"[\W_]", "", without_remark))


def _header(line: str) -> _Header | None:
    for separator in ",;\t| ":
        columns = [_column(heading) for heading in _cells(line, separator)]
        # Among other words with spaces between, "shapes" is part of a title.
        has_shapes = "shape" in columns and (separator != " " or len(columns) == 1)
        if has_shapes or _SIZES.issubset(columns):
            for name in _HEADINGS:
                if columns.count(name) > 1:
                    raise ValueError(f"more than one column could be {name}")
            return _Header(separator, columns)
    return None


def _number(name: str, cell: str) -> int:
    """A whole number, as a spreadsheet in any language may write it."""
    if _DECIMAL_OR_THOUSANDS.fullmatch(cell):
        raise ValueError(f"{name} is {cell!r}, which may be a decimal or thousands; write plain digits")
    if _IN_THOUSANDS.fullmatch(cell):
        return int(re.sub(r"\D", "", cell))
    if _WITH_EXPONENT.fullmatch(cell):
        exact = Decimal(cell.replace(",", "."))
        if exact % 1 == 0:
            return int(exact)
    whole = _WHOLE.fullmatch(cell)
    if not whole:
        raise ValueError(f"{name} must be a whole number, got {cell[:40]!r}")
    return int(whole[1])


def _row(line: str, header: _Header) -> Shape:
    cells = _cells(line, header.separator)
    if any(cells[len(header.columns) :]):
        raise ValueError(f"it has {len(cells)} cells, and the header has {len(header.columns)}")
    if _TOTAL.fullmatch(cells[0].lower()):
        raise ValueError("it is a row of totals, not a shape; remove it")
    row = dict(zip(header.columns, cells, strict=False))
    if not _SIZES.issubset(header.columns):
        return parse_shape(row.get("shape", ""))
    shape = checked(*(_number(name, row.get(name, "")) for name in Shape._fields))
    if looks_like_shape(row.get("shape", "")) and parse_shape(row["shape"]) != shape:
        raise ValueError(f"its shape is {row['shape']}, and its sizes say {shape}")
    return shape


def _names(line: str) -> list[Shape]:
    if re.fullmatch(r"[\d\s,;|x]+", line):
        raise ValueError(f"{line.strip()[:40]!r} does not say which size is which; add a header: mb,ic,oc")
    words = re.split(r"[\s,;|]+", _LABEL.sub('n""', line))  # a label may hold commas
    return [parse_shape(word.strip('"') if word.startswith('"') else word) for word in words if word]


def _is_blank(line: str) -> bool:
    return not line.strip(',;| \t"\xa0') or bool(_SEPARATOR_HINT_OR_RULE.fullmatch(line.strip()))


class _Reader:
    """Takes a file's lines in order. Other text is a title, which is fine above a header and nowhere else."""

    def __init__(self) -> None:
        self.shapes: list[Shape] = []
        self.title: _Line | None = None  # the first one that no header has followed
        self._header: _Header | None = None

    def take(self, number: int, line: str) -> None:
        comment = _COMMENT_IN_A_TABLE if self._header else _COMMENT
        line = comment.sub("", line.replace("\ufeff", ""))
        if _is_blank(line):
            return
        header = _header(line)
        if header:
            self._header = header
            self.title = None
        elif self._header and (self._header.separator in line.strip() or not looks_like_shape(line)):
            self.shapes.append(_row(line, self._header))
        elif self.shapes or looks_like_shape(line.lstrip('"')) or line.strip()[:1].isdigit():
            self.shapes += _names(line)
        elif self.title is None:
            self.title = _Line(number, line)


def parse_shapes(data: bytes) -> list[Shape]:
    reader = _Reader()
    for number, line in enumerate(typed_files.text_of(data, MAX_BYTES).split("\n"), 1):
        try:
            reader.take(number, line)
        except ValueError as error:
            if reader.title is None:
                raise ValueError(f"line {number}: {error}") from None
            problem = f"{reader.title.text[:40]!r} is no header with mb, ic and oc"  # the likelier mistake
            raise ValueError(f"line {reader.title.number}: {problem}") from None
    if reader.title:
        problem = f"{reader.title.text[:40]!r} is neither a shape nor a header with mb, ic and oc"
        raise ValueError(f"line {reader.title.number}: {problem}")
    if not reader.shapes:
        raise ValueError("it holds no shape")
    return reader.shapes


def read_shapes(path: Path) -> list[Shape]:
    return typed_files.read(path, MAX_BYTES, parse_shapes)
