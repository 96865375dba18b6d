"""Weights of a few bits, with a scale for each group of inputs. docs/numerics.md has their arithmetic."""

from dataclasses import dataclass, replace

import numpy as np

from intelgemm import _core
from intelgemm._layers.dtypes import Array
from intelgemm._layers.quantize import row_blocks
from intelgemm._planning.plan import Form
from intelgemm._planning.precision import form_of, integers_of

_QUAD_INPUTS = 4
_UNIT_INPUTS = 32
_LARGEST_MULTIPLIER = 32767
_SMALLEST_EXPONENT = -149  # of a float32
_FAR_APART = "a row's groups have scales too far below its largest to be held; pass bits=8"
# A few groups that are next to zero are dead weights. If more are, the row's result rests on them.
_MOST_COARSE_GROUPS = 1 / 3
_MOST_LOST_GROUPS = 1 / 16


class FarApartError(ValueError):
    """A format's multipliers cannot hold the scales of some row."""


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

    def _zero_groups(self) -> Array:
        """Marks the groups that are all zero. Their scale is made up, and could dwarf the real ones."""
        ic = self.integers.shape[1]
        size = min(self.group_size or ic, ic)
        firsts = self.integers[:, ::size]
        zero: Array = self._values(firsts) * self.scales + (0 if self.offsets is None else self.offsets) == 0
        rows, groups = np.nonzero(zero)
        for index in range(1, size):  # few are left after the first turns
            values = self._values(self.integers[rows, np.minimum(groups * size + index, ic - 1)])
            differs = values != self._values(firsts[rows, groups])
            zero[rows[differs], groups[differs]] = False
            rows = rows[~differs]
            groups = groups[~differs]
            if not len(rows):
                break
        return zero

    def _factors(self) -> Array:
        """The scales, and the offsets in units of the codes' centre, as [table, row, group]."""
        tables = [self.scales]
        if self.offsets is not None:
            tables.append(self.offsets / np.float32(_core.FORMATS[self.name].centre))
        return np.where(self._zero_groups(), np.float32(0), np.stack(tables))

    def pack_into(self, matrix: _core.Matrix, first_row: int = 0, source: object = "the weights") -> None:
        """Writes these rows into a matrix.

        A row's scales and offsets become int16 multiples of one power of two. It raises FarApartError, naming
        `source`, if that rounding would show in the results.
        """
        if not matrix.format.group_size:
            matrix.pack(np.ascontiguousarray(self.integers), self.scales[:, 0].copy(), first=first_row)
            return
        traits = matrix.format.traits
        with _core.DefaultFloatMode(), np.errstate(all="ignore"):
            factors = self._factors()
            exponents = _row_exponents(_sizes(factors, matrix.format))
            row_scales = np.ldexp(np.float32(1), exponents)
            exact = np.ldexp(factors, -exponents[:, None])
            rounded = np.rint(exact)
            loses_too_much = _loses_too_much(exact, rounded, traits.bits)
        if loses_too_much:
            raise FarApartError(f"{source}: {_FAR_APART}")
        # The matrix may have smaller groups than these, and then repeats their multipliers.
        first_inputs = np.arange(0, matrix.ic, matrix.format.group_size)
        multipliers = rounded[..., first_inputs // (self.group_size or matrix.ic)].astype(np.int16, "C")
        offsets = None if self.offsets is None else multipliers[1]
        matrix.pack(np.ascontiguousarray(self.integers), row_scales, multipliers[0], offsets, first=first_row)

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


def _sizes(factors: Array, format: _core.Format) -> Array:
    """For each row and group, what must fit int16: its larger factor, or with exact sums a whole weight."""
    if not format.is_exact:
        return np.asarray(np.abs(factors).max(axis=0))
    room = _core.LARGEST_EXACT_WEIGHT // format.traits.centre - 1  # rounding the two may add 1
    return np.asarray(np.abs(factors).sum(axis=0, dtype=np.float64) * (_LARGEST_MULTIPLIER / room))


def _row_exponents(sizes: Array) -> Array:
    """The least that let each row's sizes fit int16."""
    largest = sizes.max(axis=1).astype(np.float64)
    exponents = np.ceil(np.log2(largest / _LARGEST_MULTIPLIER))
    return np.asarray(np.maximum(exponents, _SMALLEST_EXPONENT), np.int32)


def _loses_too_much(exact: Array, rounded: Array, bits: int) -> bool:
    """Whether rounding the multipliers [table, row, group] spoils too many of any row's groups."""
    steps = 2**bits  # in the range of a group's weights
    is_coarse = np.abs(rounded - exact).max(axis=0) * steps > 2 * np.abs(exact).max(axis=0)
    is_lost = exact.any(axis=0) & ~rounded.any(axis=0)
    coarse_part = is_coarse.mean(axis=1).max()
    lost_part = is_lost.mean(axis=1).max()
    return bool(coarse_part >= _MOST_COARSE_GROUPS or lost_part >= _MOST_LOST_GROUPS)


def quantize_groups(weight: Array, bits: int, group_size: int) -> Groups:
    """Rounds a float matrix with the best scale for each group. One that is not finite gets NaN."""
    oc, ic = weight.shape
    integers = np.empty((oc, ic), np.int8)
    scales = np.empty((oc, -(-ic // group_size)), np.float32)
    for rows, block in row_blocks(weight, np.float32):
        _core.quantize_groups(block, bits, group_size, integers[rows], scales[rows])
    return Groups(integers_of(bits).name, group_size, integers, scales)
