"""Weights that are integers or FP8 codes, with a grid of scales: one for each tensor, row, group or block."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from intelgemm._files.stored import Extras, Stored, holds_only, scattered
from intelgemm._files.tensors import FLOATS, Tensor
from intelgemm._files.weight import Weight, require_supported_size
from intelgemm._layers.dtypes import Array
from intelgemm._planning.precision import integers_of

_Sides = Callable[[str], Tensor | None]
_Grid = tuple[int, int]  # the rows and columns of a matrix's scales


@dataclass(frozen=True)
class Codes:
    """A matrix before its scales are applied."""

    tensor: Tensor
    ic: int
    bits: int

    @property
    def oc(self) -> int:
        return self.tensor.shape[0]

    @property
    def is_fp8(self) -> bool:
        return self.tensor.dtype.startswith("F8")

    @property
    def is_packed(self) -> bool:
        return self.tensor.dtype == "I32"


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
    return Codes(main, ic, bits)


def _is_bitsandbytes(scale: Tensor) -> bool:
    return scale.name.endswith(".SCB")


def _grid_of(scale: Tensor, oc: int) -> _Grid:
    if len(scale.shape) > 2 or 0 in scale.shape:
        raise scale.error(f"cannot have shape {list(scale.shape)}")
    if scale.dtype not in (*FLOATS, "U8", "F8_E8M0"):
        raise scale.error(f"must be floats, got {scale.dtype}")
    rows, columns = (*scale.shape, 1, 1)[:2]
    if len(scale.shape) < 2 and rows not in (1, oc):
        raise scale.error(f"must have 1 or {oc} values, got {rows}")
    return rows, columns


def _block_size(scale: Tensor, grid: _Grid, codes: Codes, allowed: Sequence[object]) -> tuple[int, int]:
    """The rows and columns that share a scale. Edge blocks would make the ratio of the shapes wrong."""
    oc, ic = codes.oc, codes.ic
    if grid in ((1, 1), (oc, 1)):
        return oc // grid[0], ic
    for size in allowed:
        if not (isinstance(size, list) and len(size) == 2):
            continue
        if not all(type(side) is int and side > 0 for side in size):
            continue
        height, width = size
        if grid == (-(-oc // height), -(-ic // width)):
            return min(height, oc), min(width, ic)
    problem = "config.json gives no block or group size that fits"
    raise scale.error(f"has shape {list(scale.shape)} for {oc} x {ic} weights, and {problem}")


def _has_packed_zero_points(zeros: Tensor, grid: _Grid, codes: Codes) -> bool:
    return (
        codes.is_packed and zeros.dtype == "I32" and zeros.shape == (-(-grid[0] * codes.bits // 32), grid[1])
    )


def _zero_points(stored: Tensor | None, grid: _Grid, codes: Codes) -> Tensor | Array | None:
    """One for each scale, or None if all are zero."""
    if stored is None:
        return None
    if _has_packed_zero_points(stored, grid, codes):
        return None if holds_only(stored, codes.bits, 1 << codes.bits - 1) else stored
    zeros = stored.read()
    if zeros.size != grid[0] * grid[1]:
        raise stored.error(f"must have its scale's shape, {list(grid)}, got {list(stored.shape)}")
    return zeros.reshape(grid) if zeros.any() else None


def _columns(order: Tensor | None, ic: int, width: int, count: int) -> Extras:
    if order is None:
        return Extras()
    groups = order.read()
    if (groups == -1).all():  # how a writer says that it reordered nothing
        return Extras()
    if (
        not order.dtype.startswith("I")
        or order.shape != (ic,)
        or not 0 <= groups.min() <= groups.max() < count
    ):
        raise order.error(f"must give each of {ic} columns one of {count} groups")
    return scattered(groups, width)


def _unit_in_words(codes: Codes, grid: _Grid, height: int, width: int) -> str:
    if grid == (1, 1) and codes.oc > 1:
        return "tensor"
    return "channel" if (height, width) == (1, codes.ic) else f"block of {height} x {width}"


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
    grid = _grid_of(scale, oc)
    layout = sides("weight_format") if _is_bitsandbytes(scale) else None
    if layout and layout.read().any():
        raise layout.error("names an old GPU layout; save the model again with a current bitsandbytes")
    height, width = _block_size(scale, grid, codes, block_sizes)
    zeros = sides("weight_zero_point")
    order = sides("weight_g_idx")

    def read_extras() -> Extras:
        return _columns(order, ic, width, grid[1])._replace(zero_points=_zero_points(zeros, grid, codes))

    stored = Stored(
        layout="fields" if codes.is_packed else "rows",
        values=main,
        oc=oc,
        ic=ic,
        traits=None if codes.is_fp8 else integers_of(codes.bits),
        scales=scale,
        zero_point_form="packed" if zeros and _has_packed_zero_points(zeros, grid, codes) else "plain",
        height=height,
        group_size=None if width == ic else width,
        scale_divisor=127 if _is_bitsandbytes(scale) else 1,  # it stores each row's largest
        read_extras=read_extras if zeros or order else Extras,
    )
    has_zero_points = stored.read_extras().zero_points is not None  # they are not kept, since they are many
    words = f"{_codes_in_words(codes, scale)}, a scale for each {_unit_in_words(codes, grid, height, width)}"
    is_int8 = not codes.is_fp8 and codes.bits == 8 and not has_zero_points and width == ic
    return Weight.of(stored, f"{words}, with zero points" if has_zero_points else words, is_int8)
