"""Shapes, as people spell them."""

import re
from typing import NamedTuple

from intelgemm import _checks, _core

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
    return Shape(*(_checks.integer(name, value, 1, high) for name, (value, high) in limits.items()))


def parse_shape(text: str) -> Shape:
    found = re.fullmatch(r"mb([0-9]{1,12})ic([0-9]{1,12})oc([0-9]{1,12})", text.strip().lower())
    if not found:
        raise ValueError(f"a shape must look like mb1ic7168oc704, got {text[:80]!r}")
    try:
        return checked(*map(int, found.groups()))
    except ValueError as error:
        raise ValueError(f"in shape {text!r}, {error}") from None
