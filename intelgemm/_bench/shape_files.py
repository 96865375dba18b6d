"""Files of shapes: a list of names, or a table with a header, however an editor or a spreadsheet saved it."""

import csv
import re
from decimal import Decimal
from pathlib import Path

from intelgemm._base import typed_files
from intelgemm._bench.shapes import Shape, checked, looks_like_shape, parse_shape

MAX_BYTES = 1 << 20
_NAMES = {"mb": "m batch batchsize rows", "ic": "k infeatures", "oc": "n outfeatures", "shape": "shapes"}
_COLUMNS = {name: column for column, others in _NAMES.items() for name in (column, *others.split())}


def _cells(line: str, separator: str) -> list[str]:
    line = line.strip() if separator == " " else line
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=separator != "\t"))
    except csv.Error as error:
        raise ValueError(f"it is not CSV: {error}") from None
    return [cell.strip() for cell in cells]


def _header(line: str) -> tuple[str, list[str | None]] | None:
    """The separator, and what each column holds."""
    for separator in ",;\t| ":
        columns = [_COLUMNS.get(re.sub(r"\(.*\)|[\W_]", "", one.lower())) for one in _cells(line, separator)]
        has_shapes = "shape" in columns and (separator != " " or len(columns) == 1)
        if has_shapes or {"mb", "ic", "oc"} <= set(columns):
            if twice := {name for name in columns if name and columns.count(name) > 1}:
                raise ValueError(f"more than one column could be {twice.pop()}")
            return separator, columns
    return None


def _number(name: str, cell: str) -> int:
    if re.fullmatch(r"[0-9]{1,3}[.,]000", cell):
        raise ValueError(f"{name} is {cell!r}, which may be a decimal or thousands; write plain digits")
    if re.fullmatch(r"[0-9]{1,3}([,.'\s][0-9]{3}){1,3}", cell):
        return int(re.sub(r"\D", "", cell))
    has_exponent = re.fullmatch(r"[0-9]([.,][0-9]{1,15})?[eE]\+?0?[0-9]", cell)
    if has_exponent and (exact := Decimal(cell.replace(",", "."))) % 1 == 0:
        return int(exact)
    if not (whole := re.fullmatch(r"\+?([0-9]{1,12})([.,]0*)?", cell)):
        raise ValueError(f"{name} must be a whole number, got {cell[:40]!r}")
    return int(whole[1])


def _row(line: str, separator: str, columns: list[str | None]) -> Shape:
    cells = _cells(line, separator)
    if any(cells[len(columns) :]):
        raise ValueError(f"it has {len(cells)} cells, and the header has {len(columns)}")
    if re.fullmatch(r"(grand |sub)?total:?|sum:?", cells[0].lower()):
        raise ValueError("it is a row of totals, not a shape; remove it")
    row = dict(zip(columns, cells, strict=False))
    if not {"mb", "ic", "oc"} <= set(columns):
        return parse_shape(row.get("shape", ""))
    shape = checked(*(_number(name, row.get(name, "")) for name in Shape._fields))
    if looks_like_shape(row.get("shape", "")) and parse_shape(row["shape"]) != shape:
        raise ValueError(f"its shape is {row['shape']}, and its sizes say {shape}")
    return shape


def _names(line: str) -> list[Shape]:
    if re.fullmatch(r"[\d\s,;|x]+", line):
        raise ValueError(f"{line.strip()[:40]!r} does not say which size is which; add a header: mb,ic,oc")
    words = re.split(r"[\s,;|]+", re.sub(r'(?<=[0-9_])n"[^"]*"', 'n""', line))  # a label may hold commas
    return [parse_shape(word.strip('"') if word.startswith('"') else word) for word in words if word]


def parse_shapes(data: bytes) -> list[Shape]:
    shapes: list[Shape] = []
    titles: list[tuple[int, str]] = []
    header = None
    for number, line in enumerate(typed_files.text_of(data, MAX_BYTES).split("\n"), 1):
        comment = r'^\s*"?#.*|\s#[^,;\t|]*$' if header else r'(^\s*"?|\s)#.*'
        line = re.sub(comment, "", line.replace("\ufeff", ""))
        if not line.strip(',;| \t"\xa0') or re.fullmatch(r'"?sep=."?|[-|:+ ]+', line.strip()):
            continue
        try:
            if found := _header(line):
                header, titles = found, []
            elif header and not (looks_like_shape(line) and header[0] not in line.strip()):
                shapes.append(_row(line, *header))
            elif shapes or looks_like_shape(line.lstrip('"')) or line.strip()[:1].isdigit():
                shapes += _names(line)
            else:
                titles.append((number, line))  # fine above a header, and nowhere else
        except ValueError as error:
            if titles:
                number, line = titles[0]
            problem = f"{line[:40]!r} is no header with mb, ic and oc" if titles else error
            raise ValueError(f"line {number}: {problem}") from None
    if titles:
        number, line = titles[0]
        raise ValueError(f"line {number}: {line[:40]!r} is neither a shape nor a header with mb, ic and oc")
    if not shapes:
        raise ValueError("it holds no shape")
    return shapes


def read_shapes(path: Path) -> list[Shape]:
    return typed_files.read(path, MAX_BYTES, parse_shapes)
