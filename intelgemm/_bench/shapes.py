"""Shapes, as people spell them."""

import re
from typing import NamedTuple

from intelgemm import _core
from intelgemm._base import checks

MAX_MB = 1 << 20

_NAMED_SIZE = re.compile(r"(?:mb|ic|oc)[0-9]{1,12}_?")
_MATRIX = "([0-9]{1,12})x([0-9]{1,12})"
_MATRICES = re.compile(f"{_MATRIX}:{_MATRIX}(?::{_MATRIX})?")
_BENCHDNN_LABEL = re.compile(r'_?n"[^"]*"$')


class Shape(NamedTuple):
    mb: int
    ic: int
    oc: int

    @property
    def matrix(self) -> tuple[int, int]:
        """Shapes with the same matrix can share their weights."""
        return self.ic, self.oc

    def gops(self, us: float) -> float:
        """The rate of a call that takes this long. A multiplication and an addition are two operations."""
        return 2 * self.mb * self.ic * self.oc / us / 1e3

    def __str__(self) -> str:
        return f"mb{self.mb}ic{self.ic}oc{self.oc}"


HEADLINE = [Shape(1, 7168, 704), Shape(4, 7168, 704), Shape(1, 352, 7168), Shape(4, 352, 7168)]
SHORT = [Shape(1, 7168, 160), Shape(4, 7168, 160), Shape(1, 352, 1536), Shape(4, 352, 1536)]


def checked(mb: int, ic: int, oc: int) -> Shape:
    return Shape(
        mb=checks.integer("mb", mb, 1, MAX_MB),
        ic=checks.integer("ic", ic, 1, _core.MAX_IC),
        oc=checks.integer("oc", oc, 1, _core.MAX_OC),
    )


def _from_named_sizes(text: str) -> Shape | None:
    """Reads mb1ic7168oc704, in any order."""
    parts = _NAMED_SIZE.findall(text)
    sizes = {part[:2]: int(part[2:].rstrip("_")) for part in parts}
    if "".join(parts) == text and len(parts) == len(sizes) == 3:
        return checked(**sizes)
    return None


def _from_matrices(text: str) -> Shape | None:
    """Reads benchdnn's 1x7168:7168x704, which the result's 1x704 may follow."""
    found = _MATRICES.fullmatch(text)
    if not found:
        return None
    mb, ic, weight_rows, oc, *result = (int(size) for size in found.groups() if size)
    if weight_rows != ic or result not in ([], [mb, oc]):
        raise ValueError("the matrices' sizes do not fit each other")
    return checked(mb, ic, oc)


def looks_like_shape(text: str) -> bool:
    return bool(re.match(r"\s*((mb|ic|oc)[0-9]|[0-9]+[x\N{MULTIPLICATION SIGN}][0-9])", text.lower()))


def parse_shape(text: str) -> Shape:
    plain = text.strip().lower().replace("\N{MULTIPLICATION SIGN}", "x")
    plain = _BENCHDNN_LABEL.sub("", plain)
    try:
        shape = _from_named_sizes(plain) or _from_matrices(plain)
    except ValueError as error:
        raise ValueError(f"in shape {text[:80]!r}, {error}") from None
    if shape is None:
        raise ValueError(f"a shape must look like mb1ic7168oc704 or 1x7168:7168x704, got {text[:80]!r}")
    return shape
