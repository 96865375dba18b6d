"""Shapes, as people spell them."""

import re
from typing import NamedTuple

from intelgemm import _core
from intelgemm._base import checks

MAX_MB = 1 << 20


class Shape(NamedTuple):
    mb: int
    ic: int
    oc: int

    def __str__(self) -> str:
        return f"mb{self.mb}ic{self.ic}oc{self.oc}"


HEADLINE = [Shape(mb, ic, oc) for ic, oc in ((7168, 704), (352, 7168)) for mb in (1, 4)]
SHORT = [Shape(mb, ic, oc) for ic, oc in ((7168, 160), (352, 1536)) for mb in (1, 4)]


def checked(mb: int, ic: int, oc: int) -> Shape:
    limits = {"mb": (mb, MAX_MB), "ic": (ic, _core.MAX_IC), "oc": (oc, _core.MAX_OC)}
    return Shape(*(checks.integer(name, value, 1, high) for name, (value, high) in limits.items()))


_ONEDNN = re.compile(r"(?:mb|ic|oc)[0-9]{1,12}_?")
_BENCHDNN = re.compile("{0}:{0}(?::{0})?".format("([0-9]{1,12})x([0-9]{1,12})"))


def _sizes(text: str) -> tuple[int, int, int] | None:
    text = text.strip().lower().replace("\N{MULTIPLICATION SIGN}", "x")
    text = re.sub(r'_?n"[^"]*"$', "", text)  # benchdnn's label
    parts = _ONEDNN.findall(text)
    sizes = {part[:2]: int(part[2:].rstrip("_")) for part in parts}
    if "".join(parts) == text and len(parts) == len(sizes) == 3:
        return sizes["mb"], sizes["ic"], sizes["oc"]
    if not (found := _BENCHDNN.fullmatch(text)):
        return None
    mb, ic, rows, oc, *result = (int(size) for size in found.groups() if size)
    if rows != ic or result not in ([], [mb, oc]):
        raise ValueError("the matrices' sizes do not fit each other")
    return mb, ic, oc


def looks_like_shape(text: str) -> bool:
    return bool(re.match(r"\s*((mb|ic|oc)[0-9]|[0-9]+[x\N{MULTIPLICATION SIGN}][0-9])", text.lower()))


def parse_shape(text: str) -> Shape:
    try:
        if sizes := _sizes(text):
            return checked(*sizes)
    except ValueError as error:
        raise ValueError(f"in shape {text[:80]!r}, {error}") from None
    raise ValueError(f"a shape must look like mb1ic7168oc704 or 1x7168:7168x704, got {text[:80]!r}")
