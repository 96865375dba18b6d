"""Times rival families on this CPU. They give the same bits, so the planner should just take the faster."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import product
from math import inf
from time import perf_counter
from typing import NamedTuple

import numpy as np

from intelgemm import _core
from intelgemm._machine.workers import Workers
from intelgemm._planning import planner
from intelgemm._planning.costs import TARGET, Slowing, kind_of, paid_rows
from intelgemm._planning.plan import INT8, Form
from intelgemm._planning.precision import form_of, levels_of

SECONDS = 0.2  # after which it starts no further call
_LEAST_ROUNDS = 3
_MOST_ROUNDS = 20
_IC = 2048
# What the wider matrix takes beyond the narrower is the multiply alone. Both stay in L2.
_WIDTHS = 32, 288
_ROWS = 4, 64
_MOST_UNPACKING_ROWS = 40  # or one disturbed time could make a rate of any size
_FORMS = INT8, levels_of(4), form_of("4-bit", 32, has_offsets=False, is_exact=True)


class Trial(NamedTuple):
    form: Form
    oc: int
    rows: int
    isa: str


class Result(NamedTuple):
    products: dict[str, float]  # in a nanosecond with int8, by family
    slowings: dict[tuple[str, str], Slowing]  # by family and kind of weights

    def __str__(self) -> str:
        def rates(kind: str) -> str:
            return " against ".join(
                f"{rate * self.slowings[isa, kind].rate:.0f}" for isa, rate in self.products.items()
            )

        by_kind = ", ".join(f"{rates(kind)} with {kind}" for kind in map(kind_of, _FORMS))
        return f"{' against '.join(self.products)}, in products a nanosecond on one core: {by_kind}"


def _matrix(executor: _core.Executor, form: Form, oc: int) -> _core.Matrix:
    matrix = _core.Matrix(executor, form.native, oc, _IC, None, [], is_rotated=not form.group_size)
    multipliers = np.ones((oc, _IC // form.group_size), np.int16) if form.group_size else None
    matrix.pack(np.ones((oc, _IC), np.int8), np.ones(oc, np.float32), multipliers)
    return matrix


def _calls(isas: tuple[str, ...]) -> dict[Trial, Callable[[], None]]:
    """They run on the caller alone, so neither the size of a team nor its memory comes into them."""
    executor = Workers(1, None, None, None, "native", lookahead=False).executor
    x = np.random.default_rng(0).laplace(size=(max(_ROWS), _IC)).astype(np.float32)
    y = np.empty((max(_ROWS), max(_WIDTHS)), np.float32)
    float32 = _core.DTYPES.index("float32")

    def call_of(trial: Trial, matrix: _core.Matrix) -> Callable[[], None]:
        machine = replace(TARGET, isas=(trial.isa,), node_ends=(1,))
        knobs, _ = planner.choose(machine, trial.rows, 1, _IC, max(_WIDTHS), trial.form)
        op = _core.Linear(_core.ROUNDINGS["int8+"], [matrix], _core.KnobTable([(trial.rows, knobs)]))
        layer = _core.Layer(executor, op)
        return lambda: layer.run(
            _core.address(x), float32, trial.rows, [_core.address(y)], float32, 0, 0, 0, 0
        )

    calls = {}
    for form, oc in product(_FORMS, _WIDTHS):
        matrix = _matrix(executor, form, oc)
        for rows, isa in product(_ROWS, isas):
            trial = Trial(form, oc, rows, isa)
            calls[trial] = call_of(trial, matrix)
    return calls


def best_times(
    calls: dict[Trial, Callable[[], None]], clock: Callable[[], float] = perf_counter
) -> dict[Trial, float] | None:
    """In seconds. None if the time runs out too early, as on a busy core or under an emulator."""
    deadline = clock() + SECONDS
    best = dict.fromkeys(calls, inf)
    for round in range(_MOST_ROUNDS):
        for trial, call in calls.items():
            for _ in range(2):  # the first warms the caches
                start = clock()
                if start > deadline:
                    return best if round >= _LEAST_ROUNDS else None
                call()
                best[trial] = min(best[trial], clock() - start)
    return best


def _fit(times: dict[Trial, float], form: Form, isa: str) -> tuple[float, float] | None:
    """The products in a nanosecond, and the rows' worth of time that a weight takes whatever the rows."""
    narrow, wide = _WIDTHS
    few_ns, many_ns = (
        1e9
        * (times[Trial(form, wide, rows, isa)] - times[Trial(form, narrow, rows, isa)])
        / (wide - narrow)
        / _IC
        for rows in _ROWS
    )
    if many_ns <= 0:
        return None
    few, many = (paid_rows(isa, rows) for rows in _ROWS)
    slope = (many_ns - few_ns) / (many - few)
    ns_a_row = min(max(slope, many_ns / (many + _MOST_UNPACKING_ROWS)), many_ns / many)
    return 1 / ns_a_row, many_ns / ns_a_row - many


def result_of(times: dict[Trial, float]) -> Result | None:
    """None if the times make no sense."""
    result = Result(products={}, slowings={})
    for form, isa in dict.fromkeys((trial.form, trial.isa) for trial in times):
        fit = _fit(times, form, isa)
        if fit is None:
            return None
        products, unpacking_rows = fit
        if form == INT8:
            result.products[isa] = products
        result.slowings[isa, kind_of(form)] = Slowing(products / result.products[isa], unpacking_rows)
    return result


@cache
def race(isas: tuple[str, ...]) -> Result | None:
    """None unless there are rivals, and they could be timed."""
    times = best_times(_calls(isas)) if len(isas) > 1 else None
    return result_of(times) if times else None
