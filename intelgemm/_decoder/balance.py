"""*Balancing* scales the columns of a matrix, and divides its inputs to match, where they are made.

Rounding errs by one step for a whole row of weights, and by one for a whole row of inputs. So a small column
loses the most, and it tends to meet a large input. Columns of more equal size lose less.
"""

from collections.abc import Sequence
from math import fsum

import numpy as np

from intelgemm import _core
from intelgemm._checkpoints.weight import Weight
from intelgemm._layers.dtypes import Array
from intelgemm._layers.linear import Linear

_ROWS, _MOST = 256, 8.0  # that stand for a matrix; the largest factor
_LOUD = 8  # times the median unit


def column_factors(matrices: Sequence[Weight], input_sizes: Array | None) -> Array:
    """They make the columns equal, or as large as their inputs. Every machine sums in the same order."""
    with _core.DefaultFloatMode(), np.errstate(all="ignore"):
        squares = [np.square(each.floats(slice(_ROWS)), dtype=np.float64).sum(axis=0) for each in matrices]
        columns = np.sqrt(sum(each / (fsum(each) or 1) for each in squares))
        factors = 1 / columns if input_sizes is None else np.sqrt(np.abs(input_sizes) / columns)
        factors = np.nan_to_num(factors / np.median(factors), nan=1)
        return np.asarray(np.clip(factors, 1 / _MOST, _MOST), np.float32)


def unit_factors(gate: Linear, up: Linear) -> Array | None:
    """For the columns of an MLP's down matrix, if a few of its inputs will be far larger than the others.

    Most models have such units in a layer or two. Their rows of the gate and up matrices give them away.
    """
    with _core.DefaultFloatMode(), np.errstate(all="ignore"):
        sizes = gate._matrices[0].scales() * up._matrices[0].scales().astype(np.float64)
        sizes = np.nan_to_num(sizes / np.median(sizes), posinf=0)
        factors = np.where(sizes > _LOUD, np.minimum(np.sqrt(sizes), _MOST), 1).astype(np.float32)
    return factors if (factors > 1).any() else None
