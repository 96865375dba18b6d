"""From the rows that some matrices took for a sample of tokens, to how they are rounded to levels.

Rotation spreads a channel's rounding error evenly over its inputs. So each column is first scaled by the
fourth root of its input's mean square over its own, which leaves the least error in the products. The
directions that many inputs share go to the rounder, which cancels errors along them; see
cpp/formats/rounder.h.

Without `further_directions` it calls no BLAS and no libm, so every machine gets the same bits.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from intelgemm import _core
from intelgemm._files.weight import Weight
from intelgemm._layers.dtypes import Array
from intelgemm._layers.quantize import rotated
from intelgemm._planning.plan import Form
from intelgemm._weights.balance import column_sizes
from intelgemm._weights.parameters import Matrix, Reading

_BLOCK = 64  # inputs that are rotated together
_LARGEST_FACTOR = 65536.0
# Each token counts the same whatever its size, and this much again in proportion to its size. The few huge
# inputs of a first token need that.
_BY_SIZE = 0.3
# An input that was quiet in the sample may not be so for other text, and a column's size is sampled too.
_INPUT_FLOOR = 0.3
_COLUMN_FLOOR = 0.05
_DAMPING = 1.0
_SHARED = 0.3  # how much the part of an input that the directions explain counts for its factor
_ROWS_PER_DIRECTION = 32
_SEARCHES = 2  # for further directions


@dataclass(frozen=True, eq=False)
class Calibration:
    """It serves all the matrices that take the same rows."""

    factors: Array  # for their columns
    variances: Array  # of each input, once it is divided by its factor and rotated, without the directions
    directions: Array  # [rank, ic], likewise
    maker: Matrix | None = None  # as in Reading
    _rounders: dict[Form, _core.Rounder] = field(default_factory=dict)

    def rounder(self, form: Form) -> _core.Rounder:
        if form not in self._rounders:
            self._rounders[form] = _core.Rounder(form.native, self.variances, self.directions)
        return self._rounders[form]


def _block_means(values: Array) -> Array:
    """Each value's place gets the mean of its block."""
    starts = np.arange(0, len(values), _BLOCK)
    lengths = np.diff(starts, append=len(values))
    return np.repeat(np.add.reduceat(values, starts) / lengths, lengths)


def _typical(values: Array) -> float:
    """The median of those that are positive, or else 1."""
    positive = values[values > 0]
    return float(np.median(positive)) if len(positive) else 1.0


def _floor(sizes: Array, partners: Array) -> Array:
    """A typical size, or less where the partner is so large that the two are typical together."""
    return np.asarray(np.fmin(_typical(sizes), _typical(sizes * partners) / partners))


def _weighted(rows: Array, columns: Array) -> Array:
    """The rows, each times the root of how much it counts. Those that are zero or not finite do not count."""
    squares = np.square(rows)
    squares *= columns.astype(np.float32)
    energies = squares.sum(axis=1).astype(np.float64)
    counts = np.isfinite(energies) & (energies > 0)
    if not counts.all():
        rows = np.where(counts[:, None], rows, np.float32(0))
        energies[~counts] = _typical(energies[counts])
    return np.asarray(rows * np.sqrt(1 / energies + _BY_SIZE / energies.mean()).astype(np.float32)[:, None])


def _remove_mean(rows: Array, chosen: Array) -> Array:
    """Takes the chosen rows' mean from them, and returns it as a direction."""
    count = max(int(chosen.sum()), 1)
    mean = rows[chosen].sum(axis=0) / np.float32(count)
    rows[chosen] -= mean
    return np.asarray(mean * np.sqrt(np.float32(count)))


def _remove_principal_directions(rows: Array, floor: Array, count: int) -> Array:
    """Takes from the rows the directions that the most inputs share, and returns them."""
    to_equal_inputs = (1 / (np.square(rows).sum(axis=0) + floor)).astype(np.float32)
    mixtures = np.random.default_rng(0).standard_normal((len(rows), count), np.float32)
    for _ in range(_SEARCHES + 1):
        mixtures, _ = np.linalg.qr(rows @ (mixtures.T @ rows * to_equal_inputs).T)
    directions = mixtures.T @ rows
    rows -= mixtures @ directions
    return np.asarray(directions)


def _factors(inputs: Array, columns: Array) -> Array:
    """They leave every block of a matrix the same size, since a channel's blocks share its levels."""
    factors = np.sqrt(np.sqrt(inputs / columns))
    factors /= np.sqrt(_block_means(columns * factors * factors))
    return np.asarray(np.clip(factors / np.median(factors), 1 / _LARGEST_FACTOR, _LARGEST_FACTOR), np.float32)


def calibrate(reading: Reading, weights: Sequence[Weight], further_directions: int = 0) -> Calibration:
    """`weights` are some or all of the reading's matrices. Its rows are in the model's own units."""
    with _core.DefaultFloatMode(), np.errstate(all="ignore"):
        columns = np.square(column_sizes(weights))
        columns /= _typical(columns)
        rows = _weighted(reading.rows, columns)
        totals = np.square(rows).sum(axis=0).astype(np.float64)
        floor = _INPUT_FLOOR * _floor(totals, columns)

        directions = np.stack(
            [_remove_mean(rows, chosen) for chosen in (reading.is_first, ~reading.is_first)]
        )
        count = min(further_directions, len(rows) // _ROWS_PER_DIRECTION, rows.shape[1] // 4)
        if count:
            directions = np.concatenate([directions, _remove_principal_directions(rows, floor, count)])
        unshared = np.square(rows).sum(axis=0) + floor

        inputs = unshared + _SHARED * np.maximum(totals + floor - unshared, 0)
        factors = _factors(inputs, columns + _COLUMN_FLOOR * _floor(columns, totals))
        variances = _block_means(unshared / factors / factors)
        unit = np.median(variances)
        return Calibration(
            factors=factors,
            variances=(variances / unit + _DAMPING).astype(np.float32),
            directions=rotated(directions / factors / np.sqrt(unit)),
            maker=reading.maker,
        )
