"""A matrix in a checkpoint, whatever its encoding, and the ways from it to a layer."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from intelgemm import _core
from intelgemm._base.checks import starting_threads
from intelgemm._files.tensors import ALL, Tensor
from intelgemm._layers.dtypes import Array
from intelgemm._layers.groups import Groups, quantize_groups
from intelgemm._layers.linear import Linear, empty_matrix, linear_of, linear_on
from intelgemm._layers.quantize import Quantized, quantize_weight
from intelgemm._layers.team import Team, workers_of
from intelgemm._machine.cpu import candidate_isas
from intelgemm._planning.plan import Form
from intelgemm._planning.precision import Precision, form_of

_Result = TypeVar("_Result")
_BLOCK_VALUES, _PANEL = 1 << 20, _core.PANEL_WIDTH


@dataclass(frozen=True)
class Grouped:
    """Integers with a scale for each group, which a layer can take as they are."""

    traits: _core.Traits
    group_size: int | None
    read: Callable[[slice], Groups]

    @property
    def form(self) -> Form:
        """The largest that it may need."""
        return form_of(self.traits.name, self.traits.smallest_group, not self.traits.table)


@dataclass(frozen=True)
class Direct:
    """Rows that the extension reads by itself. Types of one byte have a scale for each block."""

    tensor: Tensor
    scales: Array | None = None
    height: int = 1
    width: int = 1
    factors: Array | None = None  # one for each input

    def rows(self, start: int, stop: int) -> "Direct":
        scales = None if self.scales is None else self.scales[np.arange(start, stop) // self.height]
        return replace(self, tensor=self.tensor.rows(start, stop), scales=scales, height=1)


@dataclass(frozen=True)
class Weight:
    """A matrix [oc, ic] on disk. Nothing is read until some of its rows are asked for."""

    tensor: Tensor
    oc: int
    ic: int
    format: str
    floats: Callable[[slice], Array]
    # Set where the file has int8 with a scale for each row, which is then taken as it is.
    exact: Callable[[slice], Quantized] | None = None
    grouped: Grouped | None = None
    direct: Direct | None = None

    def __post_init__(self) -> None:
        if not (1 <= self.ic <= _core.MAX_IC and 1 <= self.oc <= _core.MAX_OC):
            limits = f"ic must be from 1 to {_core.MAX_IC}, and oc at least 1"
            raise self.tensor.error(f"is {self.oc} x {self.ic}; {limits}")

    def require_shape(self, oc: int, ic: int) -> None:
        if (self.oc, self.ic) != (oc, ic):
            raise self.tensor.error(f"is {self.oc} x {self.ic}, and the settings call for {oc} x {ic}")

    def _blocks(self, rows: slice) -> Iterable[tuple[slice, slice]]:
        """A few panels at a time: where they are in the file, and in the result."""
        (start, stop, _), step = rows.indices(self.oc), max(_BLOCK_VALUES // self.ic // _PANEL, 1) * _PANEL
        for at in range(start, stop, step):
            end = min(at + step, stop)
            yield slice(at, end), slice(at - start, end - start)

    def int8(self, rows: slice = ALL, columns: slice = ALL, *, rotates: bool = False) -> Quantized:
        q = np.empty((len(range(self.oc)[rows]), len(range(self.ic)[columns])), np.int8)
        scale = np.empty(len(q), np.float32)
        quantize = partial(quantize_weight, checked=False, rotates=rotates)
        for there, here in self._blocks(rows):
            with _core.DefaultFloatMode(), np.errstate(all="ignore"):
                block, scale[here] = self.exact(there) if self.exact else quantize(self.floats(there))
            q[here] = block[:, columns]
        self._require_finite(scale, rows)
        return q, scale

    def _require_finite(self, scale: Array, rows: slice = ALL) -> None:
        if not (finite := np.isfinite(scale)).all():
            raise self._not_finite(range(self.oc)[rows][np.argmin(finite)])

    def _not_finite(self, row: int) -> ValueError:
        return self.tensor.error(f"has NaN or infinity in row {row} or its scale")

    def groups(self, precision: Precision | None, rows: slice = ALL) -> Groups:
        """Its own, or else quantized to `precision`, which must have groups."""
        bits, size = (precision or Precision()).for_floats
        with _core.DefaultFloatMode(), np.errstate(all="ignore"):
            own = self.grouped if precision is None else None
            groups = own.read(rows) if own else quantize_groups(self.floats(rows), bits, size or self.ic)
        if (row := groups.first_bad_row()) is not None:
            raise self._not_finite(range(self.oc)[rows][row])
        return groups

    def in_blocks(self, work: Callable[[slice], _Result], threads: int) -> list[_Result]:
        """Calls `work` for a few panels at a time, so that the whole matrix is never held unpacked."""
        first, *rest = (rows for rows, _ in self._blocks(ALL))
        with starting_threads(), ThreadPoolExecutor(threads) as pool:
            return [work(first), *pool.map(work, rest)]  # some encodings read it all for the first

    def dense(self, dtype: Any = np.float32) -> Array:
        values = np.empty((self.oc, self.ic), dtype)
        for rows, _ in self._blocks(ALL):
            with _core.DefaultFloatMode():
                values[rows] = self.floats(rows)
        return values

    def rows(self, start: int, stop: int) -> "Weight":
        """A range of its output channels."""

        def within(read: Any) -> Any:
            def some(rows: slice) -> Any:
                first, end, _ = rows.indices(stop - start)
                return read(slice(start + first, start + end))

            return read and some

        grouped = self.grouped and replace(self.grouped, read=within(self.grouped.read))
        direct = self.direct and self.direct.rows(start, stop)
        floats, exact = within(self.floats), within(self.exact)
        return replace(self, oc=stop - start, floats=floats, exact=exact, grouped=grouped, direct=direct)

    def times(self, factors: Array) -> "Weight":
        """Floats, with a factor for each input."""
        direct = self.direct and replace(self.direct, factors=factors)
        return replace(self, floats=lambda rows: self.floats(rows).astype("f4") * factors, direct=direct)

    def over(self, divisors: Array) -> "Weight":
        """Floats, with a divisor for each output."""
        return replace(self, floats=lambda at: self.floats(at).astype("f4") / divisors[at, None], direct=None)

    def grouped_linear(self, precision: Precision | None, bias: Any, team: Team, activations: str) -> Linear:
        """With no precision, it keeps its own groups."""
        own = self.grouped if precision is None else None
        if own and (size := own.group_size) and size % (step := own.traits.smallest_group):
            raise self.tensor.error(f"has groups of {size}, and we run multiples of {step}; pass bits=8")
        sample, path = self.groups(precision, slice(1)), self.tensor.path
        matrix = empty_matrix(team, self.oc, self.ic, bias, sample.form, order=sample.order)
        threads = len(team.cpus)
        self.in_blocks(lambda at: self.groups(precision, at).pack_into(matrix, at.start, path), threads)
        return linear_on(matrix, team, activations, sample.group_size)

    def int8_linear(self, rotates: bool, bias: Any, team: Team, activations: str) -> Linear:
        """Only floats are rotated."""
        rotates = rotates and not self.exact
        if not (direct := self.direct):
            return linear_of(self.int8(rotates=rotates), bias, team, activations, rotates)
        matrix, tensor = empty_matrix(team, self.oc, self.ic, bias, is_rotated=rotates), direct.tensor
        with tensor.opened() as file:
            os.posix_fadvise(file.fileno(), tensor.offset, tensor.nbytes, os.POSIX_FADV_WILLNEED)
            source = file.fileno(), tensor.offset, _core.STORED_TYPES.index(tensor.dtype)
            scaling = direct.scales, direct.height, direct.width, direct.factors
            error = matrix.read(workers_of(team).executor, candidate_isas()[0], *source, *scaling)
        if error < 0:
            raise tensor.error("is cut short")
        if error:
            raise OSError(error, os.strerror(error), str(tensor.path))
        self._require_finite(matrix.scales())
        return linear_on(matrix, team, activations)
