"""What a pass costs for each number of rows, where one of a single row costs 1.

It starts from a hopeful model, so that more rows get tried, and corrects that by timing. A machine's speed
drifts and a context grows, so only the ratio of two passes in a row counts.
"""

from collections import Counter
from collections.abc import Iterable
from itertools import accumulate, pairwise
from math import exp, hypot, log

from intelgemm._graph.network import Part

_MOST_ROWS = 128  # beyond these, each row costs as much as the last
_LEAST_ROW_COST = 0.005
_LARGEST_ERROR = 0.25  # of a ratio's logarithm; more is taken to be a disturbance
_FIRST_RATE = 0.5
_LAST_RATE = 0.05
# A row that seems too dear is never tried, so now and then its cost moves back toward the model's.
_PASSES_TO_FORGET = 256
_FORGOTTEN = 0.1


def _bytes_by_rows(parts: Iterable[Part]) -> list[float]:
    """The weights that a pass reads for 1, 2 and more rows, if each row chooses its experts at random."""
    counts = Counter((part.weights, part.weights + part.unread) for part in parts if part.weights)
    return [
        sum(count * whole * (1 - (1 - read / whole) ** rows) for (read, whole), count in counts.items())
        for rows in range(1, _MOST_ROWS + 1)
    ]


def _modelled_row_costs(sizes: list[float], ridge_rows: float) -> list[float]:
    """The arithmetic overlaps the reading in part."""
    costs = [hypot(size / sizes[0], rows / ridge_rows) for rows, size in enumerate(sizes, start=1)]
    return [max((more - fewer) / costs[0], _LEAST_ROW_COST) for fewer, more in pairwise(costs)]


class RowCosts:
    def __init__(self, parts: Iterable[Part], ridge_rows: float) -> None:
        """At `ridge_rows`, multiplying takes as long as reading the weights."""
        self._sizes = _bytes_by_rows(parts)
        self._modelled = _modelled_row_costs(self._sizes, ridge_rows)
        self._further = self._modelled.copy()  # what the second row adds, and so on
        self._timings = [0] * len(self._further)
        self._add_up()
        self._passes = 0
        self._last_rows = 0  # or 0, if the last pass is no measure for the next
        self._last_seconds = 0.0
        self.unit_seconds = 0.0  # of a pass that costs 1, going by the last one; or 0

    def _add_up(self) -> None:
        self._costs = [0.0, *accumulate(self._further, initial=1.0)]

    def of(self, rows: int) -> float:
        if rows <= _MOST_ROWS:
            return self._costs[rows]
        return self._costs[-1] + (rows - _MOST_ROWS) * self._further[-1]

    def bytes_read(self, rows: int) -> float:
        return self._sizes[min(rows, _MOST_ROWS) - 1]

    def note_pass(self, rows: int, seconds: float) -> None:
        last_rows = self._last_rows
        if last_rows and rows != last_rows and max(rows, last_rows) <= _MOST_ROWS:
            self._correct(last_rows, rows, seconds / self._last_seconds)
        self._last_seconds = seconds
        self._last_rows = rows
        self.unit_seconds = seconds / self.of(rows)
        self._passes += 1
        if self._passes % _PASSES_TO_FORGET == 0:
            self._forget_some()

    def note_unusual_pass(self) -> None:
        """For one that read a prompt, or built its program."""
        self._last_rows = 0
        self.unit_seconds = 0.0

    def _correct(self, first_rows: int, second_rows: int, ratio: float) -> None:
        """The rows that only one of the two passes had share the error."""
        fewer, more = sorted((first_rows, second_rows))
        measured = ratio if second_rows == more else 1 / ratio
        error = log(measured * self._costs[fewer] / self._costs[more])
        error = min(max(error, -_LARGEST_ERROR), _LARGEST_ERROR)
        change = self._costs[more] * (exp(error) - 1) / (more - fewer)
        for index in range(fewer - 1, more - 1):
            rate = max(_FIRST_RATE / (1 + self._timings[index] / 2), _LAST_RATE)
            self._further[index] = max(self._further[index] + rate * change, _LEAST_ROW_COST)
            self._timings[index] += 1
        self._add_up()

    def _forget_some(self) -> None:
        pairs = zip(self._further, self._modelled, strict=True)
        self._further = [cost + _FORGOTTEN * (modelled - cost) for cost, modelled in pairs]
        self._add_up()
