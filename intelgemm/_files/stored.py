"""How a file holds a matrix. The extension decodes it, in cpp/loading/stored_matrix.h."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, NoReturn

import numpy as np

from intelgemm import _core
from intelgemm._base.objects import once
from intelgemm._files.checked import CheckedTensor
from intelgemm._files.open_files import OpenFile
from intelgemm._files.tensors import Tensor
from intelgemm._layers.dtypes import Array
from intelgemm._layers.filling import tensor_in
from intelgemm._layers.groups import Groups
from intelgemm._layers.quantize import Quantized
from intelgemm._machine.cpu import candidate_isas

_LAYOUTS = {name: code for code, name in enumerate(_core.LAYOUTS)}
_TYPES = {name: code for code, name in enumerate(_core.STORED_TYPES)}
_EXPONENTS = _TYPES["F8_E8M0"]  # scales of U8 are those too; for packed values the type means nothing


class Extras(NamedTuple):
    """What takes reading a tensor to know."""

    zero_points: Tensor | Array | None = None  # packed, or laid out as the scales are; None if all are zero
    column_groups: Array | None = None  # int32; None if each group's columns are stored together
    order: Array | None = None  # int32, as `Groups` has it


def scattered(column_groups: Array, size: int) -> Extras:
    """For columns that each name their group. There is no order unless the groups have `size` columns."""
    in_order = np.arange(len(column_groups)) // size
    if np.array_equal(column_groups, in_order):
        return Extras()
    order = np.argsort(column_groups.astype(np.min_scalar_type(in_order[-1])), kind="stable")
    is_even = np.array_equal(column_groups[order], in_order)
    return Extras(
        column_groups=column_groups.astype(np.int32), order=order.astype(np.int32) if is_even else None
    )


def holds_only(words: Tensor, bits: int, value: int) -> bool:
    """Whether every field of so many bits has this value. If not, the first row mostly shows that."""
    word = value * (0xFFFFFFFF // ((1 << bits) - 1))
    return all((words.read(rows).view(np.uint32) == word).all() for rows in (slice(1), slice(1, None)))


@cache
def _grid_of(block_type: str) -> Array:
    """The points of an IQ type are the gguf package's."""
    if not _core.BLOCK_TYPES[block_type].grid_size:
        return np.empty(0, np.float32)
    import gguf

    kind = getattr(gguf.quants, block_type)
    kind.init_grid()
    return np.ascontiguousarray(kind.grid, np.float32).reshape(-1)


@dataclass(kw_only=True)
class Stored:
    """The fields are those of StoredMatrix in C++. Whoever makes one has checked the tensors' shapes."""

    layout: str
    values: Tensor | CheckedTensor
    oc: int
    ic: int
    traits: _core.Traits | None = None
    first_row: int = 0
    row_step: int = 1
    head_size: int = 0
    scales: Tensor | CheckedTensor | None = None
    offsets: Tensor | CheckedTensor | None = None
    zero_point_form: str = "plain"
    height: int = 1
    group_size: int | None = None  # the width of a block, or None for whole rows
    scale_factor: float = 1
    scale_divisor: float = 1
    read_extras: Callable[[], Extras] = Extras

    @property
    def main(self) -> Tensor:
        return self.values.tensor if isinstance(self.values, CheckedTensor) else self.values

    @once
    def reader(self) -> "Reader":
        """It holds the files open, and what it has read of transposed tensors."""
        return Reader(self)

    def _range(self, rows: slice) -> tuple[int, int]:
        start, stop, _ = rows.indices(self.oc)
        return start, max(stop - start, 0)

    def floats(self, rows: slice) -> Array:
        first, count = self._range(rows)
        floats = np.empty((count, self.ic), np.float32)
        self.reader.check(self.reader.native.read_floats(candidate_isas()[0], first, floats))
        return floats

    def groups(self, rows: slice) -> Groups:
        assert self.traits
        reader = self.reader
        order = reader.order()
        first, count = self._range(rows)
        integers = np.empty((count, self.ic), np.int8)
        scales = np.empty((count, -(-self.ic // (self.group_size or self.ic))), np.float32)
        offsets = np.empty_like(scales)
        reader.check(reader.native.read_groups(candidate_isas()[0], first, integers, scales, offsets))
        return Groups(
            self.traits.name,
            self.group_size,
            integers,
            scales,
            offsets if reader.has_offsets else None,
            order,
        )

    def int8(self, rows: slice) -> Quantized:
        groups = self.groups(rows)
        return groups.integers, groups.scales[:, 0]


class Reader:
    """A stored matrix whose files are open."""

    def __init__(self, stored: Stored) -> None:
        self._main = stored.main
        self._group_size = stored.group_size
        self._tensors: dict[_core.StoredTensor, Tensor] = {}
        self._files: dict[OpenFile, Tensor] = {}
        self._extras = stored.read_extras()
        zero_points, column_groups, order = self._extras
        self.has_offsets = zero_points is not None or stored.offsets is not None

        native = _core.StoredMatrix(_LAYOUTS[stored.layout], self._opened(stored.values), stored.ic)
        self.native = native
        if stored.traits:
            native.set_integers(stored.traits)
        if stored.layout == "blocks":
            block_type = _core.BLOCK_TYPES[self._main.dtype]
            native.set_blocks(block_type, _grid_of(self._main.dtype))
            self.has_offsets = block_type.has_minimums
        if stored.first_row or stored.row_step > 1 or stored.head_size:
            native.set_rows(stored.first_row, stored.row_step, stored.head_size)
        if stored.scales:
            width = stored.group_size or stored.ic
            scales = self._opened(stored.scales)
            native.set_scales(scales, stored.height, width, stored.scale_factor, stored.scale_divisor)
        if zero_points is not None:
            zeros = self._opened(zero_points) if isinstance(zero_points, Tensor) else tensor_in(zero_points)
            native.set_zero_points(zeros, _core.ZERO_POINT_FORMS.index(stored.zero_point_form))
        if stored.offsets:
            native.set_offsets(self._opened(stored.offsets))
        if column_groups is not None or order is not None:
            native.set_columns(order, column_groups)

    def _opened(self, given: Tensor | CheckedTensor) -> _core.StoredTensor:
        checksums = None
        seed = 0
        if isinstance(given, CheckedTensor):
            checksums = self._opened(given.companion)
            seed = given.seed
        tensor = given.tensor if isinstance(given, CheckedTensor) else given
        file = tensor.opened()
        rows = tensor.shape[0] if tensor.shape else 1
        kind = _TYPES.get(tensor.dtype, _EXPONENTS)
        native = _core.StoredTensor(
            file.number, tensor.offset, kind, rows, tensor.nbytes // rows, checksums, seed
        )
        self._files[file] = tensor
        self._tensors[native] = tensor
        return native

    def order(self) -> Array | None:
        """That of the columns, for a layer that keeps the groups."""
        if self._extras.order is None and self._extras.column_groups is not None:
            raise self._main.error(f"has a g_idx that does not put {self._group_size} columns in each group")
        return self._extras.order

    def check(self, error: tuple[int, _core.StoredTensor] | None) -> None:
        """Raises for what the extension has met, or if a file has changed meanwhile."""
        require_unchanged([self])
        if error:
            self.raise_error(error)

    def raise_error(self, error: tuple[int, _core.StoredTensor]) -> NoReturn:
        cause, native = error
        tensor = self._tensors[native]
        if cause == _core.CUT_SHORT:
            raise tensor.error("is cut short")
        if cause == _core.DAMAGED:
            raise tensor.damage()
        if cause == _core.TOO_MANY_BITS:
            raise tensor.error("holds values that do not fit the 4 bits which config.json gives")
        if cause == _core.AMBIGUOUS_ZERO:
            raise tensor.error("has a zero point that GPTQ version 1 leaves ambiguous; save it as gptq_v2")
        raise OSError(cause, os.strerror(cause), str(tensor.path))


def require_unchanged(readers: Iterable[Reader]) -> None:
    """Looks once at each of their files."""
    by_file = {file: tensor for reader in readers for file, tensor in reader._files.items()}
    for tensor in by_file.values():
        tensor.require_unchanged()
