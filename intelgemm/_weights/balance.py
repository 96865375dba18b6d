"""*Balancing* scales the columns of a matrix, and divides its inputs to match, where they are made.

Rounding errs by one step for a whole row of weights, and by one for a whole row of inputs. So a small column
loses the most, and it tends to meet a large input. Columns of more equal size lose less.

Each function here only computes factors. preparing.py applies them.
"""

from collections.abc import Callable, Sequence
from math import fsum
from typing import NamedTuple

import numpy as np

from intelgemm import _core
from intelgemm._files.weight import Weight
from intelgemm._layers.dtypes import Array

_SAMPLED_ROWS = 256  # they stand for a whole matrix
_LARGEST_FACTOR = 8.0
_LARGEST_CANCELLING = 65536.0  # for a factor that only undoes what inputs and columns do to each other
_OUTLIER = 4.0  # from which such a factor is worth it in any matrix
_LOUD_UNIT = 8  # times the median unit of an MLP


def column_sizes(matrices: Sequence[Weight]) -> Array:
    """Each column's size, with the same say for each matrix. Every machine sums in the same order."""
    squares = [
        np.square(each.floats(slice(_SAMPLED_ROWS)), dtype=np.float64).sum(axis=0) for each in matrices
    ]
    return np.asarray(np.sqrt(sum(each / (fsum(each) or 1) for each in squares)))


def _over_median(values: Array) -> Array:
    return np.asarray(np.nan_to_num(values / np.median(values), nan=1))


def _is_beyond(factors: Array, limit: float) -> Array:
    return (factors > limit) | (factors < 1 / limit)


def _cancelling(inputs: Array, columns: Array) -> Array:
    """By how much each input's size stands out, as far as its column's does the opposite."""
    candidates = [np.ones(len(inputs)), _over_median(np.abs(inputs)), _over_median(1 / columns)]
    return np.asarray(np.clip(np.median(candidates, axis=0), 1 / _LARGEST_CANCELLING, _LARGEST_CANCELLING))


def column_factors(matrices: Sequence[Weight], norm: Array, matches_norm: bool) -> Array:
    """Factors that make the columns equal, or with `matches_norm` as large as their inputs."""
    with _core.DefaultFloatMode(), np.errstate(all="ignore"):
        columns = column_sizes(matrices)
        factors = _over_median(np.sqrt(np.abs(norm) / columns) if matches_norm else 1 / columns)
        cancelling = _cancelling(norm, columns)
        lowest = np.minimum(cancelling, 1 / _LARGEST_FACTOR)
        highest = np.maximum(cancelling, _LARGEST_FACTOR)
        return np.asarray(np.clip(factors, lowest, highest), np.float32)


def outlier_factors(matrices: Sequence[Weight], norm: Array) -> Array | None:
    """Factors for the columns that make up for a far larger or smaller weight of the norm, if any do."""
    with _core.DefaultFloatMode(), np.errstate(all="ignore"):
        cancelling = _cancelling(norm, column_sizes(matrices))
        is_outlier = _is_beyond(cancelling, _OUTLIER)
        return np.where(is_outlier, cancelling, 1).astype(np.float32) if is_outlier.any() else None


def head_factors(matrices: Sequence[Weight], norm: Array) -> Array:
    """The roots of the norm's weights, and for outliers what `outlier_factors` gives."""
    with _core.DefaultFloatMode(), np.errstate(all="ignore"):
        roots = np.clip(_over_median(np.sqrt(np.abs(norm))), 1 / _LARGEST_FACTOR, _LARGEST_FACTOR)
    outliers = outlier_factors(matrices, norm)
    return np.asarray(roots if outliers is None else np.where(outliers == 1, roots, outliers), np.float32)


def unit_factors(gate_scales: Array, up_scales: Array, down: Callable[[], Weight]) -> Array | None:
    """Factors for an MLP's down matrix, if a few of its inputs will be far larger than the others.

    Most models have such units in a layer or two. The scales of their rows of gate and up give them away.
    """
    with _core.DefaultFloatMode(), np.errstate(all="ignore"):
        up_rows = up_scales.astype(np.float64)
        sizes = gate_scales * up_rows
        if sizes.max() < _LOUD_UNIT * sizes.min() and up_rows.max() < _LARGEST_FACTOR * up_rows.min():
            return None  # which spares most of a mixture's experts the medians
        sizes = np.nan_to_num(sizes / np.median(sizes), posinf=0)
        factors = np.where(sizes > _LOUD_UNIT, np.minimum(np.sqrt(sizes), _LARGEST_FACTOR), 1)
        if _is_beyond(_over_median(up_rows), _LARGEST_FACTOR).any():
            cancelling = _cancelling(up_rows, column_sizes([down()]))
            factors = np.where(_is_beyond(cancelling, _LARGEST_FACTOR), cancelling, factors)
    return factors.astype(np.float32) if (factors != 1).any() else None


class ValueFactors(NamedTuple):
    row_divisors: Array  # of the values' matrix
    column_factors: Array  # of the output matrix


def value_factors(values: Weight, output: Weight, heads: int) -> ValueFactors | None:
    """Factors for attention's values, if some rows stand out and the output's columns make up for it."""
    queries_per_head = output.ic // values.oc  # each has its own columns of the output matrix
    with _core.DefaultFloatMode(), np.errstate(all="ignore"):
        columns = column_sizes([output]).reshape(heads, queries_per_head, -1).max(axis=1).reshape(-1)
        if not _is_beyond(_over_median(columns), _LARGEST_FACTOR).any():
            return None
        rows = np.abs(values.dense()).max(axis=1).astype(np.float64)
        cancelling = _cancelling(rows, columns)
        factors = np.where(_is_beyond(cancelling, _LARGEST_FACTOR), cancelling, 1).astype(np.float32)
    if (factors == 1).all():
        return None
    return ValueFactors(factors, np.repeat(factors.reshape(heads, -1), queries_per_head, axis=0).reshape(-1))
