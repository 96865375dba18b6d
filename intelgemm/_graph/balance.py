"""*Balancing* scales the columns of a matrix, and divides its inputs to match, where they are made.

Rounding errs by one step for a whole row of weights, and by one for a whole row of inputs. So a small column
loses the most, and it tends to meet a large input. Columns of more equal size lose less.
"""

from collections.abc import Sequence
from math import fsum

import numpy as np

from intelgemm import _core
from intelgemm._files.weight import Weight
from intelgemm._layers.dtypes import Array
from intelgemm._layers.linear import Linear

_ROWS, _MOST = 256, 8.0  # that stand for a matrix; the largest factor
_MOST_CANCELLING = 65536.0  # for a factor that only undoes what a norm and its readers do to each other
_OUTLIER = 4.0  # from which such a factor is worth it in any matrix
_LOUD = 8  # times the median unit


def _column_sizes(matrices: Sequence[Weight]) -> Array:
    """Every machine sums in the same order."""
    squares = [np.square(each.floats(slice(_ROWS)), dtype=np.float64).sum(axis=0) for each in matrices]
    return np.asarray(np.sqrt(sum(each / (fsum(each) or 1) for each in squares)))


def _around_one(values: Array) -> Array:
    return np.asarray(np.nan_to_num(values / np.median(values), nan=1))


def _cancelling(inputs: Array, columns: Array) -> Array:
    """By how much each input's size stands out, as far as its column does the opposite."""
    candidates = [np.ones(len(inputs)), _around_one(np.abs(inputs)), _around_one(1 / columns)]
    return np.asarray(np.clip(np.median(candidates, axis=0), 1 / _MOST_CANCELLING, _MOST_CANCELLING))


def column_factors(matrices: Sequence[Weight], norm: Array, input_sizes: Array | None) -> Array:
    """They make the columns equal, or as large as their inputs."""
    with _core.DefaultFloatMode(), np.errstate(all="ignore"):
        columns = _column_sizes(matrices)
        factors = _around_one(1 / columns if input_sizes is None else np.sqrt(np.abs(input_sizes) / columns))
        cancelling = _cancelling(norm, columns)
        lowest, highest = np.minimum(cancelling, 1 / _MOST), np.maximum(cancelling, _MOST)
        return np.asarray(np.clip(factors, lowest, highest), np.float32)


def outlier_factors(matrices: Sequence[Weight], norm: Array) -> Array | None:
    """For the columns that make up for a far larger or smaller weight of the norm, if there are any."""
    with _core.DefaultFloatMode(), np.errstate(all="ignore"):
        cancelling = _cancelling(norm, _column_sizes(matrices))
        is_outlier = _beyond(cancelling, _OUTLIER)
        return np.where(is_outlier, cancelling, 1).astype(np.float32) if is_outlier.any() else None


def _beyond(factors: Array, most: float) -> Array:
    return (factors > most) | (factors < 1 / most)


def unit_factors(gate: Linear, up: Linear, down: Weight) -> Array | None:
    """For the columns of an MLP's down matrix, if a few of its inputs will be far larger than the others.

    Most models have such units in a layer or two. Their rows of the gate and up matrices give them away.
    """
    with _core.DefaultFloatMode(), np.errstate(all="ignore"):
        rows = up._matrices[0].scales().astype(np.float64)
        sizes = gate._matrices[0].scales() * rows
        sizes = np.nan_to_num(sizes / np.median(sizes), posinf=0)
        factors = np.where(sizes > _LOUD, np.minimum(np.sqrt(sizes), _MOST), 1)
        if _beyond(_around_one(rows), _MOST).any():
            cancelling = _cancelling(rows, _column_sizes([down]))
            factors = np.where(_beyond(cancelling, _MOST), cancelling, factors)
    return factors.astype(np.float32) if (factors != 1).any() else None


def value_factors(values: Weight, output: Weight, heads: int) -> tuple[Array, Array] | None:
    """For the rows of attention's values, if some stand out and the output's columns make up for it.

    It gives the same for those columns, too: each of the values' `heads` has several heads of the output.
    """
    readers = output.ic // values.oc
    with _core.DefaultFloatMode(), np.errstate(all="ignore"):
        columns = _column_sizes([output]).reshape(heads, readers, -1).max(axis=1).reshape(-1)
        if not _beyond(_around_one(columns), _MOST).any():
            return None
        rows = np.abs(values.dense()).max(axis=1).astype(np.float64)
        cancelling = _cancelling(rows, columns)
        factors = np.where(_beyond(cancelling, _MOST), cancelling, 1).astype(np.float32)
    of_columns = np.repeat(factors.reshape(heads, -1), readers, axis=0).reshape(-1)
    return (factors, of_columns) if (factors != 1).any() else None
