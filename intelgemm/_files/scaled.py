"""Weights that are integers or FP8 codes, with a grid of scales: one for each tensor, row, group or block."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from intelgemm._files import fp4
from intelgemm._files.gptq import groups_of, unsigned_fields
from intelgemm._files.tensors import FLOATS, Tensor
from intelgemm._files.weight import RawRows, StoredGroups, Weight, require_supported_size
from intelgemm._layers.dtypes import Array
from intelgemm._layers.groups import Groups
from intelgemm._layers.quantize import Quantized
from intelgemm._planning.precision import integers_of

_Sides = Callable[[str], Tensor | None]


@dataclass(frozen=True)
class Codes:
    """A matrix before its scales are applied."""

    tensor: Tensor
    ic: int
    bits: int
    read: Callable[[slice], Array]

    @property
    def oc(self) -> int:
        return self.tensor.shape[0]

    @property
    def is_fp8(self) -> bool:
        return self.tensor.dtype.startswith("F8")

    @property
    def is_packed(self) -> bool:
        return self.tensor.dtype == "I32"


def _signed_fields(words: Array, bits: int) -> Array:
    """compressed-tensors packs each value with half its range added."""
    return (unsigned_fields(words, bits) - np.uint8(1 << bits - 1)).view(np.int8)


def packed_codes(main: Tensor, shape: Tensor | None, stated_bits: object) -> Codes:
    """Integers that compressed-tensors has packed into int32."""
    if shape is None or shape.shape != (2,) or not shape.dtype.startswith("I"):
        raise main.error("lacks a weight_shape of two integers")
    oc, ic = map(int, shape.read())
    for bits in (8, 4):
        words = -(-ic * bits // 32)
        if stated_bits in (None, bits) and main.dtype == "I32" and main.shape == (oc, words):
            break
    else:
        stated = f"{stated_bits}-bit, and " if stated_bits else ""
        packing = f"it packs {oc} x {ic} weights into {main.dtype} of shape {list(main.shape)}"
        raise main.error(f"is {stated}not 8-bit or 4-bit: {packing}")
    return Codes(main, ic, bits, lambda rows: _signed_fields(main.read(rows), bits)[:, :ic])


def _is_bitsandbytes(scale: Tensor) -> bool:
    return scale.name.endswith(".SCB")


def _scale_grid(scale: Tensor, oc: int) -> Array:
    """The scales as two-dimensional float32, with a row for each row or block of rows."""
    if len(scale.shape) > 2 or 0 in scale.shape:
        raise scale.error(f"cannot have shape {list(scale.shape)}")
    if scale.dtype not in (*FLOATS, "U8", "F8_E8M0"):
        raise scale.error(f"must be floats, got {scale.dtype}")
    values = fp4.as_scales(scale.dtype, scale.read())
    if values.ndim < 2 and values.size not in (1, oc):
        raise scale.error(f"must have 1 or {oc} values, got {values.size}")
    with np.errstate(all="ignore"):
        grid = values.astype(np.float32).reshape(len(values) if values.ndim else 1, -1)
        return grid / np.float32(127) if _is_bitsandbytes(scale) else grid  # it stores each row's largest


def _block_size(scale: Tensor, grid: Array, codes: Codes, allowed: Sequence[object]) -> tuple[int, int]:
    """The rows and columns that share a scale. Edge blocks would make the ratio of the shapes wrong."""
    oc, ic = codes.oc, codes.ic
    if grid.shape in ((1, 1), (oc, 1)):
        return oc // len(grid), ic
    for size in allowed:
        if not (isinstance(size, list) and len(size) == 2):
            continue
        if not all(type(side) is int and side > 0 for side in size):
            continue
        height, width = size
        if grid.shape == (-(-oc // height), -(-ic // width)):
            return min(height, oc), min(width, ic)
    problem = "config.json gives no block or group size that fits"
    raise scale.error(f"has shape {list(scale.shape)} for {oc} x {ic} weights, and {problem}")


def _zero_points(stored: Tensor | None, grid: Array, codes: Codes) -> Array | None:
    """One for each scale, or None if all are zero."""
    if stored is None:
        return None
    zeros = stored.read()
    packed_shape = -(-len(grid) * codes.bits // 32), grid.shape[1]
    if codes.is_packed and stored.dtype == "I32" and zeros.shape == packed_shape:
        zeros = _signed_fields(zeros.T, codes.bits)[:, : len(grid)].T
    if zeros.size != grid.size:
        raise stored.error(f"must have its scale's shape, {list(grid.shape)}, got {list(stored.shape)}")
    zeros = zeros.astype(np.float32).reshape(grid.shape)
    return zeros if zeros.any() else None


def _column_groups(order: Tensor | None, ic: int, width: int, count: int) -> Array:
    """For each column of the matrix, its column of the grid."""
    in_order = np.arange(ic) // width
    if order is None:
        return in_order
    stored = order.read()
    if (stored == -1).all():  # how a writer says that it reordered nothing
        return in_order
    if not order.dtype.startswith("I") or order.shape != (ic,) or not np.isin(stored, in_order).all():
        raise order.error(f"must give each of {ic} columns one of {count} groups")
    return stored


@dataclass(frozen=True, kw_only=True)
class _Scaled:
    """weight = (code - zero point) * scale, where a block of height x width codes has one of each."""

    codes: Codes
    scales: Array
    zeros: Array | None
    height: int
    width: int
    column_groups: Array

    def _grid_rows(self, rows: slice) -> Array:
        return np.arange(*rows.indices(self.codes.oc)) // self.height

    def _for_each_weight(self, grid: Array, rows: slice) -> Array:
        by_row = grid[self._grid_rows(rows)]
        return by_row if by_row.shape[1] == 1 else by_row[:, self.column_groups]

    def floats(self, rows: slice) -> Array:
        values = self.codes.read(rows).astype(np.float32)
        if self.zeros is not None:
            values = values - self._for_each_weight(self.zeros, rows)
        return np.asarray(values * self._for_each_weight(self.scales, rows))

    def int8(self, rows: slice) -> Quantized:
        return self.codes.read(rows), self.scales[self._grid_rows(rows), 0]

    def groups(self, rows: slice) -> Groups:
        main, bits = self.codes.tensor, self.codes.bits
        integers = self.codes.read(rows)
        if bits < 8 and (integers >> bits - 1 != integers >> 7).any():
            raise main.error(f"holds values that do not fit the {bits} bits which config.json gives")
        scales = self.scales[self._grid_rows(rows)]
        offsets = None if self.zeros is None else -self.zeros[self._grid_rows(rows)] * scales
        return groups_of(main, bits, self.width, integers, scales, offsets, self.column_groups)

    def scaling_in_words(self) -> str:
        if self.scales.size == 1 and self.codes.oc > 1:
            unit = "tensor"
        elif (self.height, self.width) == (1, self.codes.ic):
            unit = "channel"
        else:
            unit = f"block of {self.height} x {self.width}"
        return f"a scale for each {unit}" + ("" if self.zeros is None else ", with zero points")


def _codes_in_words(codes: Codes, scale: Tensor) -> str:
    if _is_bitsandbytes(scale):
        return "bitsandbytes int8"
    if codes.is_fp8:
        return "FP8"
    return f"packed int{codes.bits}" if codes.is_packed else f"int{codes.bits}"


def decode(codes: Codes, sides: _Sides, block_sizes: Sequence[object]) -> Weight:
    """`block_sizes` are the values of the settings that may give a block's [height, width]."""
    main, oc, ic = codes.tensor, codes.oc, codes.ic
    scale = sides("weight_scale") or sides("weight_scale_inv") or sides("SCB")
    if scale is None:
        raise main.error(f"is {main.dtype} but lacks a scale: no weight_scale, weight_scale_inv or SCB")
    require_supported_size(main, oc, ic)
    grid = _scale_grid(scale, oc)
    layout = sides("weight_format") if _is_bitsandbytes(scale) else None
    if layout and layout.read().any():
        raise layout.error("names an old GPU layout; save the model again with a current bitsandbytes")
    height, width = _block_size(scale, grid, codes, block_sizes)
    zeros = _zero_points(sides("weight_zero_point"), grid, codes)
    order = sides("weight_g_idx")
    column_groups = _column_groups(order, ic, width, grid.shape[1])
    matrix = _Scaled(
        codes=codes, scales=grid, zeros=zeros, height=height, width=width, column_groups=column_groups
    )

    is_int8_by_row = not codes.is_fp8 and codes.bits == 8 and zeros is None and width == ic
    is_raw = (codes.is_fp8 or is_int8_by_row) and not codes.is_packed and zeros is None and order is None
    group_size = None if width == ic else width
    return Weight(
        tensor=main,
        oc=oc,
        ic=ic,
        format=f"{_codes_in_words(codes, scale)}, {matrix.scaling_in_words()}",
        floats=matrix.floats,
        int8=matrix.int8 if is_int8_by_row else None,
        groups=None if codes.is_fp8 else StoredGroups(integers_of(codes.bits), group_size, matrix.groups),
        raw=RawRows(main, np.ascontiguousarray(grid), height, width) if is_raw else None,
    )
