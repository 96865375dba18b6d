"""Measures the cost model's constants, each on a shape that one of them dominates."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product
from math import ceil, log
from statistics import median
from time import perf_counter, thread_time
from typing import Any, NamedTuple

from intelgemm._base import checks
from intelgemm._bench import timing
from intelgemm._bench.shapes import Shape
from intelgemm._layers.options import LayerOptions
from intelgemm._layers.team import Team, planner_of
from intelgemm._planning import planner
from intelgemm._planning.costs import DEFAULT_RATES, Costs, Machine, Rates, estimate
from intelgemm._planning.plan import Estimate, Knobs

_LEAST_US = 0.01  # a difference of two timings can come out below zero


class _Trial:
    """A warm layer under the planner's plainest knobs, with some changes."""

    def __init__(self, team: Team, machine: Machine, shape: Shape, **changes: Any) -> None:
        self._problem = shape.mb, 1, shape.ic, shape.oc  # with one plane
        planned, _ = planner.choose(machine, *self._problem)
        plainest = replace(planned, split_ic=False, share_rows=False)
        self._knobs = replace(plainest, **changes)
        layers = timing.random_layers(shape.ic, shape.oc, 1, LayerOptions(team))
        x = timing.random_rows(shape.mb, shape.ic)
        self.timer = timing.call_timer(timing.with_knobs(layers, self._knobs), x)

    def estimate(self, machine: Machine) -> Estimate:
        return estimate(machine, self._knobs, *self._problem)


def _times(trials: dict[str, _Trial], seconds: float) -> dict[str, float]:
    return timing.medians({name: trial.timer for name, trial in trials.items()}, seconds)


def overheads(team: Team, machine: Machine, seconds: float) -> Costs:
    """The costs of a call, of a dispatch and of partial sums, from layers with almost no work."""
    threads = len(team.cpus)
    a_panel_each = Shape(mb=1, ic=128, oc=16 * threads)
    half_a_panel_each = Shape(mb=1, ic=128, oc=16 * ceil(threads / 2))
    trials = {
        "alone": _Trial(team, machine, Shape(mb=1, ic=128, oc=16), threads=1),
        "team": _Trial(team, machine, a_panel_each, threads=threads, chunks=1),
        "split": _Trial(team, machine, half_a_panel_each, threads=threads, chunks=1, split_ic=True),
    }
    us = _times(trials, seconds)
    return replace(
        machine.costs,
        call_us=us["alone"],
        dispatch_us=max(us["team"] - us["alone"] - threads * machine.costs.thread_us, _LEAST_US),
        reduce_us=max(us["split"] - us["team"], _LEAST_US),
    )


def _rates(team: Team, machine: Machine, isa: str, seconds: float) -> Rates:
    """One family's rates. Each trial is named after the rate that dominates it."""
    machine = replace(machine, isas=(isa,))
    in_l2 = Shape(mb=16 if isa == "amx" else 4, ic=2048, oc=timing.oc_within_l2(2048, team))
    tiled = {"panels": 4, "fold": 1}  # the loop that batches use too
    trials = {
        "products": _Trial(team, machine, in_l2, threads=len(team.cpus), chunks=1, **tiled),
        "quantized": _Trial(team, machine, Shape(mb=4, ic=8192, oc=16), threads=1),
        "outputs": _Trial(team, machine, Shape(mb=4, ic=16, oc=2048), threads=1, **tiled),
    }
    us = _times(trials, seconds)
    rates = DEFAULT_RATES[isa]
    for _ in range(20):  # each trial has a little of the others in it, so the rates settle together
        for name, trial in trials.items():
            modelled = trial.estimate(replace(machine, costs=replace(machine.costs, rates={isa: rates})))
            measured_us = max(us[name] - modelled.dispatch, _LEAST_US)
            rate = getattr(rates, name) * (modelled.quantize + modelled.multiply) / measured_us
            rates = replace(rates, **{name: min(max(rate, 0.01), 1e5)})
    return rates


def _bandwidths(team: Team, machine: Machine, seconds: float) -> Costs:
    """Of one core and of the team, through our own kernel, on a layer so large that nothing else counts."""
    threads = len(team.cpus)
    ic = 4096
    oc = 512 * threads
    layers = timing.cold_layers(ic, oc, LayerOptions(team))
    knobs, _ = planner.choose(machine, 1, 1, ic, oc)
    rotation = timing.Rotation()
    x = timing.random_rows(1, ic)
    variants = {count: timing.with_knobs(layers, replace(knobs, threads=count)) for count in (1, threads)}
    timers = {count: rotation.timer(variant, x) for count, variant in variants.items()}
    gbps = {count: ic * oc / us / 1e3 for count, us in timing.medians(timers, 2 * seconds).items()}
    return replace(machine.costs, core_gbps=gbps[1], team_gbps=gbps[threads])


def calibrate(team: Team, seconds: float = 0.4) -> Costs:
    machine = replace(planner_of(team).machine(), slowings={})  # stored rates must stand without a race
    machine = replace(machine, costs=overheads(team, machine, seconds))
    rates = {isa: _rates(team, machine, isa, seconds) for isa in machine.isas}
    return replace(_bandwidths(team, machine, seconds), rates=machine.costs.rates | rates)


def typical(samples: list[Any]) -> Any:
    """The median of each constant. A shared host drifts, so one calibration alone is a matter of luck."""
    first = samples[0]
    if isinstance(first, dict):
        return {key: typical([sample[key] for sample in samples]) for key in first}
    if isinstance(first, Costs | Rates):
        return type(first)(**typical([vars(sample) for sample in samples]))
    return median(samples)


class _Factors(NamedTuple):
    memory: float
    arithmetic: float
    call: float


def _adjusted(machine: Machine, factors: _Factors) -> Costs:
    costs = machine.costs
    rates = dict(costs.rates)
    for isa in machine.isas:
        rates[isa] = replace(rates[isa], products=rates[isa].products * factors.arithmetic)
    return replace(
        costs,
        core_gbps=costs.core_gbps * factors.memory,
        team_gbps=costs.team_gbps * factors.memory if costs.team_gbps else costs.team_gbps,
        call_us=costs.call_us * factors.call,
        rates=rates,
    )


def fitted(machine: Machine, planes: int, measured: dict[Shape, tuple[Knobs, float]]) -> Costs:
    """Adjusts bandwidth, arithmetic and the cost of a call to the shapes' own cold timings.

    The trials are warm, and simpler than a real shape. A small penalty keeps what the shapes do not settle.
    """

    def misfit(factors: _Factors) -> float:
        candidate = replace(machine, costs=_adjusted(machine, factors), slowings={})
        squares = 0.0
        for (mb, ic, oc), (knobs, us) in measured.items():
            squares += log(estimate(candidate, knobs, mb, planes, ic, oc).total / us) ** 2
        return squares + 0.002 * sum(log(factor) ** 2 for factor in factors)

    near_one = [1.05**power for power in range(-10, 11)]
    grid = [_Factors(*factors) for factors in product(near_one, near_one, (1.0, 1.5, 2.0, 3.0, 4.5, 6.0))]
    return _adjusted(machine, min(grid, key=misfit))


def busy_shares(cpus: list[int], seconds: float = 0.3) -> list[float]:
    """The part of each CPU's time that others take from a thread which wants all of it."""
    block = bytes(4 << 20)

    def busy_share(cpu: int) -> float:
        os.sched_setaffinity(0, [cpu])
        start = perf_counter()
        thread_start = thread_time()
        while perf_counter() < start + seconds:
            hashlib.sha256(block)  # works without the GIL
        return 1 - (thread_time() - thread_start) / (perf_counter() - start)

    with checks.starting_threads(), ThreadPoolExecutor(len(set(cpus))) as pool:
        return list(pool.map(busy_share, set(cpus)))
