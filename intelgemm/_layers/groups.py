"""Weights of a few bits, with a scale for each group of inputs. docs/numerics.md has their arithmetic."""

from dataclasses import dataclass, replace

import numpy as np

from intelgemm import _core
from intelgemm._layers.dtypes import Array
from intelgemm._planning.plan import Form
from intelgemm._planning.precision import form_of, integers_of

_LARGEST_MULTIPLIER = 32767
_FAR_APART = "a row's groups have scales too far below its largest to be held; pass bits=8"
# A few groups that are next to zero are dead weights. If more are, the row's result rests on them.
_MOST_COARSE_GROUPS, _MOST_LOST_GROUPS = 1 / 3, 1 / 16


@dataclass(frozen=True)
class Groups:
    """weight = scale * integer + offset, where a group has one scale and one offset.

    Where the format has a table, `integers` holds each weight's index in it, less 8.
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
        traits = _core.FORMATS[self.name]
        if not traits.table:
            return integers
        values: Array = (np.array(traits.table) - traits.centre).astype(np.int8)[integers + 8]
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
        start, stop, _ = part.indices(ic := self.integers.shape[1])
        if stop - start == ic:
            return self
        if self.order is not None or start % (self.group_size or 1):
            raise ValueError(f"groups of {self.group_size} can be cut only between groups that lie in order")
        own = slice(start // self.group_size, -(-stop // self.group_size)) if self.group_size else slice(None)
        offsets = None if self.offsets is None else self.offsets[:, own]
        return replace(self, integers=self.integers[:, part], scales=self.scales[:, own], offsets=offsets)

    def first_bad_row(self) -> int | None:
        """One with a scale or an offset that is not finite."""
        finite = np.isfinite(self.scales) & (self.offsets is None or np.isfinite(self.offsets))
        return None if finite.all() else int(np.argmin(finite.all(axis=1)))

    def _zero_groups(self) -> Array:
        """Writers give those a made-up scale, which could dwarf the real ones in its row."""
        ic = self.integers.shape[1]
        size = min(self.group_size or ic, ic)
        firsts = self.integers[:, ::size]
        zero: Array = self._values(firsts) * self.scales + (0 if self.offsets is None else self.offsets) == 0
        rows, groups = np.nonzero(zero)
        for index in range(1, size):  # few are left after the first turns
            values = self._values(self.integers[rows, np.minimum(groups * size + index, ic - 1)])
            differs = values != self._values(firsts[rows, groups])
            zero[rows[differs], groups[differs]] = False
            if not len(rows := rows[~differs]):
                break
            groups = groups[~differs]
        return zero

    def pack_into(self, matrix: _core.Matrix, first_row: int = 0, source: object = "the weights") -> None:
        """A row's scales and offsets become int16 multiples of one power of two. It raises if that shows."""
        ic, centre = matrix.ic, np.float32(matrix.format.traits.centre)
        with _core.DefaultFloatMode(), np.errstate(all="ignore"):
            tables = [self.scales] if self.offsets is None else [self.scales, self.offsets / centre]
            factors = np.where(self._zero_groups(), np.float32(0), np.stack(tables))
            largest = np.abs(factors).max(axis=(0, 2)).astype(np.float64)
            exponents = np.maximum(np.ceil(np.log2(largest / _LARGEST_MULTIPLIER)), -149).astype(np.int32)
            exact = np.ldexp(factors, -exponents[:, None])
            whole, scale = np.rint(exact), np.ldexp(np.float32(1), exponents)
            steps = 2**matrix.format.traits.bits  # in the range of a group's weights
            is_coarse = np.abs(whole - exact).max(axis=0) * steps > 2 * np.abs(exact).max(axis=0)
            is_lost = exact.any(axis=0) & ~whole.any(axis=0)
        if (
            is_coarse.mean(axis=1).max() >= _MOST_COARSE_GROUPS
            or is_lost.mean(axis=1).max() >= _MOST_LOST_GROUPS
        ):
            raise ValueError(f"{source}: {_FAR_APART}")
        stored = whole[..., np.arange(0, ic, matrix.format.group_size) // (self.group_size or ic)]
        rows = np.ascontiguousarray(self.integers)
        matrix.pack(rows, scale, *stored.astype(np.int16, "C"), first=first_row)

    @classmethod
    def unpacked(cls, matrix: _core.Matrix, group_size: int | None) -> "Groups":
        """Packing them again gives the same matrix."""
        (integers, multipliers, offsets), format, ic = matrix.unpack(), matrix.format, matrix.ic
        firsts, scale = np.arange(0, ic, group_size or ic) // format.group_size, matrix.scales()[:, None]
        with _core.DefaultFloatMode():
            scales = multipliers[:, firsts] * scale
            centre = np.float32(format.traits.centre)
            shifts = offsets[:, firsts] * centre * scale if format.has_offsets else None
        order = np.array(matrix.order(), np.int32)
        return cls(format.traits.name, group_size, integers, scales, shifts, order if len(order) else None)


def quantize_groups(weight: Array, bits: int, group_size: int) -> Groups:
    """Searches for each group's best scale. One that holds NaN or infinity gets a scale of NaN."""
    oc, ic = weight.shape
    integers, scales = np.empty((oc, ic), np.int8), np.empty((oc, -(-ic // group_size)), np.float32)
    step = max((1 << 20) // ic, 1)
    for start in range(0, oc, step):
        rows = slice(start, start + step)
        with _core.DefaultFloatMode(), np.errstate(over="ignore"):
            block = np.ascontiguousarray(weight[rows], np.float32)
        _core.quantize_groups(block, bits, group_size, integers[rows], scales[rows])
    return Groups(integers_of(bits).name, group_size, integers, scales)
