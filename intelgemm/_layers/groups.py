"""Weights of a few bits, with a scale for each group of inputs. docs/numerics.md has their arithmetic."""

from dataclasses import dataclass, replace

import numpy as np

from intelgemm import _core
from intelgemm._layers.dtypes import Array
from intelgemm._layers.filling import integers_in
from intelgemm._layers.quantize import row_blocks
from intelgemm._machine.cpu import candidate_isas
from intelgemm._planning.plan import Form
from intelgemm._planning.precision import form_of, integers_of

_QUAD_INPUTS = 4
_UNIT_INPUTS = 32


class FarApartError(ValueError):
    """A format's multipliers cannot hold the scales of some row."""

    def __str__(self) -> str:
        return f"{self.args[0]}: a row's groups have scales too far below its largest to be held; pass bits=8"


@dataclass(frozen=True)
class Groups:
    """A matrix in which weight = scale * integer + offset, with one scale and offset for each group.

    Where the format has a table, `integers` holds each weight's index in it, less half its length. The
    formats without groups, int8 and levels, have one group in each row.
    """

    name: str  # of the format, as "4-bit"
    group_size: int | None  # None for whole rows
    integers: Array  # int8 [oc, ic]
    scales: Array  # float32 [oc, groups]
    offsets: Array | None = None
    order: Array | None = None  # if set, column i here is the matrix's column order[i]

    @property
    def form(self) -> Form:
        return form_of(self.name, self.group_size, self.offsets is not None)

    def _values(self, integers: Array) -> Array:
        """What these integers stand for, before their scale and offset."""
        traits = _core.FORMATS[self.name]
        if not traits.table:
            return integers
        values: Array = (np.array(traits.table) - traits.centre).astype(np.int8)[
            integers + len(traits.table) // 2
        ]
        if traits.is_chained:  # see cpp/formats/levels.h
            follows = np.arange(integers.shape[1]) % _UNIT_INPUTS >= _QUAD_INPUTS
            is_mirrored = follows & (np.roll(integers, _QUAD_INPUTS, axis=1) % 2 == 1)
            values = np.where(is_mirrored, -2 - values, values)
        return values

    def to_float(self) -> Array:
        ic = self.integers.shape[1]

        def spread(table: Array) -> Array:
            return np.repeat(table, min(self.group_size or ic, ic), axis=1)[:, :ic]

        with _core.DefaultFloatMode(), np.errstate(all="ignore"):
            values: Array = self._values(self.integers) * spread(self.scales)
            if self.offsets is not None:
                values += spread(self.offsets)
        return values if self.order is None else values[:, np.argsort(self.order)]

    def columns(self, part: slice) -> "Groups":
        """The matrix of only these columns. Raises ValueError if they start inside a group."""
        ic = self.integers.shape[1]
        start, stop, _ = part.indices(ic)
        if stop - start == ic:
            return self
        if self.order is not None or start % (self.group_size or 1):
            raise ValueError(f"groups of {self.group_size} can be cut only between groups that lie in order")
        kept = slice(None)
        if self.group_size:
            kept = slice(start // self.group_size, -(-stop // self.group_size))
        offsets = None if self.offsets is None else self.offsets[:, kept]
        return replace(self, integers=self.integers[:, part], scales=self.scales[:, kept], offsets=offsets)

    def first_bad_row(self) -> int | None:
        """The first row with a scale or an offset that is not finite."""
        finite = np.isfinite(self.scales)
        if self.offsets is not None:
            finite = finite & np.isfinite(self.offsets)
        return None if finite.all() else int(np.argmin(finite.all(axis=1)))

    def pack_into(self, matrix: _core.Matrix) -> None:
        """A row's scales and offsets become int16 multiples of one power of two.

        It raises FarApartError if that rounding would show in the results.
        """
        stored = integers_in(self.name, self.integers, self.scales, self.group_size, self.offsets)
        filling = _core.Filling(matrix, stored, keeps_integers=True)
        filling.fill_here(candidate_isas()[0], 0, matrix.oc)
        error, bad_row, is_far_apart = filling.outcome()
        if error or bad_row >= 0:
            raise ValueError(f"the weights must be {self.name} integers, with finite scales")
        if is_far_apart:
            raise FarApartError("the weights")

    @classmethod
    def unpacked(cls, matrix: _core.Matrix, group_size: int | None) -> "Groups":
        """Reads a matrix's weights back. Packing them again gives the same matrix."""
        integers, scale_multipliers, offset_multipliers = matrix.unpack()
        format = matrix.format
        if not format.group_size:
            return cls(format.traits.name, None, integers, matrix.scales()[:, None])
        kept = np.arange(0, matrix.ic, group_size or matrix.ic) // format.group_size  # the others are repeats
        row_scales = matrix.scales()[:, None]
        offsets = None
        with _core.DefaultFloatMode():
            scales = scale_multipliers[:, kept] * row_scales
            if format.has_offsets:
                offsets = offset_multipliers[:, kept] * np.float32(format.traits.centre) * row_scales
        order = np.array(matrix.order(), np.int32)
        return cls(format.traits.name, group_size, integers, scales, offsets, order if len(order) else None)


def quantize_groups(weight: Array, bits: int, group_size: int) -> Groups:
    """Rounds a float matrix with the best scale for each group. One that is not finite gets NaN."""
    oc, ic = weight.shape
    integers = np.empty((oc, ic), np.int8)
    scales = np.empty((oc, -(-ic // group_size)), np.float32)
    for rows, block in row_blocks(weight, np.float32):
        _core.quantize_groups(block, bits, group_size, integers[rows], scales[rows])
    return Groups(integers_of(bits).name, group_size, integers, scales)
