"""Rounds a weight to plain data, in the way that its `Holding` says."""

import numpy as np

from intelgemm import _core
from intelgemm._files.tensors import ALL, DTYPES
from intelgemm._files.weight import Weight
from intelgemm._layers.dtypes import Array
from intelgemm._layers.groups import Groups, quantize_groups
from intelgemm._layers.quantize import quantize_weight
from intelgemm._weights.prepared import Int8Rows, Rounded, Table, TwiceRounded
from intelgemm._weights.recipe import Holding, Method


def not_finite(weight: Weight, row: int) -> ValueError:
    return weight.tensor.error(f"has NaN or infinity in row {row} or its scale")


def require_finite_scales(weight: Weight, scales: Array) -> None:
    """Rounding gives a row that is not finite a scale of NaN."""
    is_finite = np.isfinite(scales)
    if not is_finite.all():
        raise not_finite(weight, int(np.argmin(is_finite)))


def to_int8(weight: Weight, columns: slice = ALL, threads: int = 1) -> Int8Rows:
    """The file's own int8, or else its floats rounded. The scales are those of whole rows."""
    integers = np.empty((weight.oc, len(range(weight.ic)[columns])), np.int8)
    scales = np.empty(weight.oc, np.float32)

    def fill(rows: slice) -> None:
        with _core.DefaultFloatMode(), np.errstate(all="ignore"):
            if weight.int8:
                block, block_scales = weight.int8(rows)
            else:
                block, block_scales = quantize_weight(weight.floats(rows), checked=False)
        integers[rows] = block[:, columns]
        scales[rows] = block_scales

    weight.map_blocks(fill, threads)
    require_finite_scales(weight, scales)
    return Int8Rows(integers, scales)


def to_groups(weight: Weight, holding: Holding, rows: slice = ALL) -> Groups:
    """Some rows with the file's own groups, or rounded to new ones."""
    with _core.DefaultFloatMode(), np.errstate(all="ignore"):
        if holding.method is Method.KEEP_GROUPS and weight.groups:
            groups = weight.groups.read(rows)
        else:
            bits, group_size = holding.precision.for_floats
            groups = quantize_groups(weight.floats(rows), bits, group_size or weight.ic)
    bad_row = groups.first_bad_row()
    if bad_row is not None:
        raise not_finite(weight, range(weight.oc)[rows][bad_row])
    return groups


def require_runnable_groups(weight: Weight, holding: Holding) -> None:
    stored = weight.groups
    if holding.method is Method.KEEP_GROUPS and stored and stored.group_size:
        step = stored.traits.smallest_group
        if stored.group_size % step:
            problem = f"has groups of {stored.group_size}, and we run multiples of {step}; pass bits=8"
            raise weight.tensor.error(problem)


def _twice(weight: Weight) -> TwiceRounded:
    first = to_int8(weight)
    with _core.DefaultFloatMode():
        remainder = weight.dense() - first.integers * first.scales[:, None]
    return TwiceRounded(first, Int8Rows(*quantize_weight(remainder)))


def _int8_table(weight: Weight, threads: int) -> Table:
    size = _core.EMBEDDING_GROUP
    integers = np.empty((weight.oc, weight.ic), np.int8)
    scales = np.empty((weight.oc, weight.ic // size), np.float32)

    def fill(rows: slice) -> None:
        block, block_scales = quantize_weight(weight.floats(rows).reshape(-1, size), checked=False)
        integers[rows] = block.reshape(-1, weight.ic)
        scales[rows] = block_scales.reshape(-1, weight.ic // size)

    weight.map_blocks(fill, threads)
    return Table(integers, scales)


def rounded(weight: Weight, holding: Holding, threads: int = 1) -> Rounded:
    """For a matrix that is no layer."""
    match holding.method:
        case Method.KEEP_INT8 | Method.ROUND_TO_INT8:
            return to_int8(weight, threads=threads)
        case Method.ROUND_TWICE:
            return _twice(weight)
        case Method.FLOAT_TABLE:
            return Table(weight.dense(DTYPES[holding.dtype], threads))
        case Method.INT8_TABLE:
            return _int8_table(weight, threads)
        case Method.KEEP_TABLE if weight.groups:
            groups = weight.groups.read(ALL)
            return Table(np.ascontiguousarray(groups.integers), groups.scales)
        case _:
            raise AssertionError(holding)
