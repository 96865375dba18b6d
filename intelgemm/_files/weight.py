"""A matrix in a checkpoint, whatever its encoding."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from intelgemm import _core
from intelgemm._base.threads import map_on_threads
from intelgemm._files.stored import Stored
from intelgemm._files.tensors import Tensor
from intelgemm._layers.dtypes import Array
from intelgemm._layers.groups import Groups
from intelgemm._layers.quantize import Quantized
from intelgemm._planning.plan import Form
from intelgemm._planning.precision import form_of

_Result = TypeVar("_Result")
_BLOCK_VALUES = 1 << 20  # a matrix is decoded this much at a time


@dataclass(frozen=True)
class StoredGroups:
    """A file's integers with a scale for each group, which a layer can take as they are."""

    traits: _core.Traits
    group_size: int | None  # None for whole rows
    read: Callable[[slice], Groups]

    @property
    def form(self) -> Form:
        """The largest packed form that they may need."""
        return form_of(self.traits.name, self.traits.smallest_group, not self.traits.table)


class Source(NamedTuple):
    """A weight as the extension can compute it by itself, on all of a team's threads."""

    stored: Stored
    first_channel: int = 0
    column_factors: Array | None = None
    row_divisors: Array | None = None


@dataclass(frozen=True)
class Balance:
    """How a matrix that is held differs from the model's own. Each part may be missing."""

    column_factors: Array | None = None
    row_divisors: Array | None = None
    # What its inputs are multiplied by as they come. Whatever made them has done the rest of the dividing.
    input_factors: Array | None = None


def require_supported_size(tensor: Tensor, oc: int, ic: int) -> None:
    if not (1 <= ic <= _core.MAX_IC and 1 <= oc <= _core.MAX_OC):
        raise tensor.error(f"is {oc} x {ic}; ic must be from 1 to {_core.MAX_IC}, and oc at least 1")


def _within(read: Callable[[slice], _Result], start: int, stop: int) -> Callable[[slice], _Result]:
    """A reader of rows whose row 0 is the row `start` of `read`."""

    def read_within(rows: slice) -> _Result:
        first, end, _ = rows.indices(stop - start)
        return read(slice(start + first, start + end))

    return read_within


@dataclass(frozen=True)
class Weight:
    """A matrix [oc, ic] on disk. Nothing is read until some of its rows are asked for.

    Every weight can be read as floats. The last three fields are other ways to read it, if its encoding
    allows them.
    """

    tensor: Tensor  # the main one, which errors name
    oc: int
    ic: int
    format: str  # in words, for users
    floats: Callable[[slice], Array]
    int8: Callable[[slice], Quantized] | None = None  # the file's own integers, with a scale for each row
    groups: StoredGroups | None = None
    source: Source | None = None

    def __post_init__(self) -> None:
        require_supported_size(self.tensor, self.oc, self.ic)

    @classmethod
    def of(cls, stored: Stored, format: str, is_int8: bool = False) -> "Weight":
        """`is_int8` says that it has int8 with a scale for each row."""
        groups = StoredGroups(stored.traits, stored.group_size, stored.groups) if stored.traits else None
        int8 = stored.int8 if is_int8 else None
        return cls(stored.main, stored.oc, stored.ic, format, stored.floats, int8, groups, Source(stored))

    def require_shape(self, oc: int, ic: int) -> None:
        if (self.oc, self.ic) != (oc, ic):
            raise self.tensor.error(f"is {self.oc} x {self.ic}, and the settings call for {oc} x {ic}")

    def blocks(self) -> Iterator[slice]:
        """Its rows, a few whole panels at a time."""
        panels = max(_BLOCK_VALUES // self.ic // _core.PANEL_WIDTH, 1)
        step = panels * _core.PANEL_WIDTH
        for start in range(0, self.oc, step):
            yield slice(start, min(start + step, self.oc))

    def map_blocks(self, work: Callable[[slice], _Result], threads: int) -> list[_Result]:
        """Calls `work` for each of its blocks, on several threads."""
        blocks = list(self.blocks())
        # Those that Python computes may do work for the whole matrix at the first block.
        first = [] if self.source else [work(blocks.pop(0))]
        return first + map_on_threads(work, blocks, threads)

    def dense(self, dtype: DTypeLike = np.float32, threads: int = 1) -> Array:
        """All of it, as floats."""
        values = np.empty((self.oc, self.ic), dtype)

        def copy(rows: slice) -> None:
            with _core.DefaultFloatMode():
                values[rows] = self.floats(rows)

        self.map_blocks(copy, threads)
        return values

    def rows(self, start: int, stop: int) -> "Weight":
        """A range of its output channels. It must not be balanced yet."""
        source = self.source
        return replace(
            self,
            oc=stop - start,
            floats=_within(self.floats, start, stop),
            int8=_within(self.int8, start, stop) if self.int8 else None,
            groups=replace(self.groups, read=_within(self.groups.read, start, stop)) if self.groups else None,
            source=Source(source.stored, source.first_channel + start) if source else None,
        )

    def with_floats(self, floats: Callable[[slice], Array]) -> "Weight":
        """The same matrix with other values, for which the file's own integers no longer stand."""
        return replace(self, floats=floats, int8=None, groups=None, source=None)

    def with_column_factors(self, factors: Array) -> "Weight":
        scaled = self.with_floats(lambda rows: self.floats(rows).astype(np.float32) * factors)
        return replace(scaled, source=self.source._replace(column_factors=factors)) if self.source else scaled

    def with_row_divisors(self, divisors: Array) -> "Weight":
        """They apply after the columns' factors."""
        scaled = self.with_floats(lambda rows: self.floats(rows).astype(np.float32) / divisors[rows, None])
        return replace(scaled, source=self.source._replace(row_divisors=divisors)) if self.source else scaled
