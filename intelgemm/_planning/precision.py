"""The options `bits` and `group_size`, which say how finely weights are kept."""

from typing import NamedTuple

from intelgemm import _core
from intelgemm._base import checks
from intelgemm._planning.plan import INT8, Form

BITS = (4, 5, 6, 8)
_USUAL_GROUP = 32


def integers_of(bits: int) -> _core.Traits:
    """The format whose weights are plain integers of so many bits."""
    return _core.FORMATS[f"{bits}-bit"]


def levels_of(bits: int) -> Form:
    """The format in which so many bits stand for a byte."""
    return Form(f"{bits}-bit levels")


def form_of(name: str, group_size: int | None, has_offsets: bool, is_exact: bool = False) -> Form:
    """The format that holds such groups. For larger ones than it has, or whole rows, it repeats a scale."""
    return Form.of(_core.FORMATS[name].format(group_size or _core.MAX_IC, has_offsets, is_exact))


class Precision(NamedTuple):
    """The two options as the user gave them, so either may be None."""

    bits: int | None = None
    group_size: int | None = None

    @classmethod
    def of(cls, bits: int | None, group_size: int | None) -> "Precision":
        """Checks the options."""
        if bits is not None:
            bits = checks.integer("bits", bits, -(1 << 60), 1 << 60)
            if bits not in BITS:
                raise ValueError(f"bits must be 4, 5, 6 or 8, got {bits}")
        if group_size is not None:
            step = integers_of(bits or 8).smallest_group
            group_size = checks.integer("group_size", group_size, step, _core.MAX_IC)
            if group_size % step:
                raise ValueError(f"group_size must be a multiple of {step}, got {group_size}")
        return cls(bits, group_size)

    @property
    def for_floats(self) -> tuple[int, int | None]:
        """The bits and the group size that floats are quantized to."""
        bits = self.bits or 8
        return bits, self.group_size or (None if bits == 8 else _USUAL_GROUP)

    @property
    def form(self) -> Form:
        """The format that floats are quantized to."""
        bits, group_size = self.for_floats
        return form_of(integers_of(bits).name, group_size, False) if group_size else INT8


AS_STORED = Precision()
