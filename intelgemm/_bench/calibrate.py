"""Measures the cost model's constants, each on a shape that one of them dominates."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product
from math import log
from statistics import median
from time import perf_counter, thread_time
from typing import Any

from intelgemm._base import checks
from intelgemm._bench import timing
from intelgemm._bench.shapes import Shape
from intelgemm._layers.options import LayerOptions
from intelgemm._layers.team import Team, planner_of
from intelgemm._planning import planner
from intelgemm._planning.costs import DEFAULT_RATES, Costs, Machine, Rates, estimate
from intelgemm._planning.plan import Knobs

_LEAST_US = 0.01  # a difference of two timings can come out below zero


class _Trial:
    """A warm layer under chosen knobs."""

    def __init__(self, team: Team, machine: Machine, mb: int, ic: int, oc: int, **changes: Any) -> None:
        self._shape = mb, 1, ic, oc
        planned = replace(planner.choose(machine, *self._shape)[0], split_ic=False, share_rows=False)
        self.knobs: Knobs = replace(planned, **changes)
        layers = timing.with_knobs(timing.random_layers(ic, oc, 1, LayerOptions(team)), self.knobs)
        self.timer = timing.call_timer(layers, timing.random_rows(mb, ic))

    def busy_us(self, machine: Machine) -> tuple[float, float]:
        """The model's overhead, and its time for quantizing and multiplying."""
        cost = estimate(machine, self.knobs, *self._shape)
        return cost.dispatch, cost.quantize + cost.multiply


def _times(trials: dict[str, _Trial], seconds: float) -> dict[str, float]:
    samples = timing.alternate({name: trial.timer for name, trial in trials.items()}, seconds)
    return {name: median(values) for name, values in samples.items()}


def _overheads(team: Team, machine: Machine, seconds: float) -> Costs:
    threads = len(team.cpus)
    everyone = {"threads": threads, "chunks": 1}
    halved = 16 * threads - 16 * (threads // 2)
    trials = {
        "alone": _Trial(team, machine, 1, 128, 16, threads=1),
        "team": _Trial(team, machine, 1, 128, 16 * threads, **everyone),
        "split": _Trial(team, machine, 1, 128, halved, split_ic=True, **everyone),
    }
    us = _times(trials, seconds)
    dispatch = us["team"] - us["alone"] - threads * machine.costs.thread_us
    dispatch, reduce = max(dispatch, _LEAST_US), max(us["split"] - us["team"], _LEAST_US)
    return replace(machine.costs, call_us=us["alone"], dispatch_us=dispatch, reduce_us=reduce)


def _rates(team: Team, machine: Machine, isa: str, seconds: float) -> Rates:
    machine, threads = replace(machine, isas=(isa,)), len(team.cpus)
    mb, oc = 16 if isa == "amx" else 4, timing.oc_within_l2(2048, team)
    tiled = {"panels": 4, "fold": 1}  # the loop that batches use too
    trials = {
        "products": _Trial(team, machine, mb, 2048, oc, threads=threads, chunks=1, **tiled),
        "quantized": _Trial(team, machine, 4, 8192, 16, threads=1),
        "outputs": _Trial(team, machine, 4, 16, 2048, threads=1, **tiled),
    }
    us, rates = _times(trials, seconds), DEFAULT_RATES[isa]
    for name in [*trials] * 20:  # each trial has a little of the others in it, so settle them together
        current = replace(machine, costs=replace(machine.costs, rates={isa: rates}))
        overhead, busy = trials[name].busy_us(current)
        scaled = getattr(rates, name) * busy / max(us[name] - overhead, _LEAST_US)
        rates = replace(rates, **{name: min(max(scaled, 0.01), 1e5)})
    return rates


def _bandwidths(team: Team, machine: Machine, seconds: float) -> Costs:
    """Through our own kernel, on a layer so large that nothing else counts."""
    threads, ic = len(team.cpus), 4096
    layers = timing.cold_layers(ic, oc := 512 * threads, LayerOptions(team))
    knobs, _ = planner.choose(machine, 1, 1, ic, oc)
    turns, x = timing.shared_rotation(), timing.random_rows(1, ic)
    variants = {count: timing.with_knobs(layers, replace(knobs, threads=count)) for count in (1, threads)}
    timers = {count: timing.call_timer(turns(own), x) for count, own in variants.items()}
    gbps = {count: ic * oc / median(us) / 1e3 for count, us in timing.alternate(timers, 2 * seconds).items()}
    return replace(machine.costs, core_gbps=gbps[1], team_gbps=gbps[threads])


def calibrate(team: Team, seconds: float = 0.4) -> Costs:
    machine = planner_of(team).machine()
    machine = replace(machine, costs=_overheads(team, machine, seconds))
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


def fitted(machine: Machine, planes: int, measured: dict[Shape, tuple[Knobs, float]]) -> Costs:
    """Adjusts bandwidth, arithmetic and the cost of a call to the shapes' own cold timings.

    The trials are warm, and simpler than a real shape. A small penalty keeps what the shapes do not settle.
    """
    costs = machine.costs

    def adjusted(memory: float, arithmetic: float, call: float) -> Costs:
        used = ((isa, costs.rates[isa]) for isa in machine.isas)
        rates = costs.rates | {isa: replace(it, products=it.products * arithmetic) for isa, it in used}
        team_gbps = costs.team_gbps and costs.team_gbps * memory
        core_gbps, call_us = costs.core_gbps * memory, costs.call_us * call
        return replace(costs, core_gbps=core_gbps, team_gbps=team_gbps, call_us=call_us, rates=rates)

    def misfit(factors: tuple[float, float, float]) -> float:
        trial = replace(machine, costs=adjusted(*factors))
        cases = ((own, mb, ic, oc, us) for (mb, ic, oc), (own, us) in measured.items())
        errors = (log(estimate(trial, own, mb, planes, ic, oc).total / us) for own, mb, ic, oc, us in cases)
        return sum(error**2 for error in errors) + 0.002 * sum(log(factor) ** 2 for factor in factors)

    steps = [1.05**power for power in range(-10, 11)]
    return adjusted(*min(product(steps, steps, (1.0, 1.5, 2.0, 3.0, 4.5, 6.0)), key=misfit))


def busy_shares(cpus: list[int], seconds: float = 0.3) -> list[float]:
    """The part of each CPU's time that others take from a thread which wants all of it."""

    def on(cpu: int) -> float:
        os.sched_setaffinity(0, [cpu])
        start, own = perf_counter(), thread_time()
        while perf_counter() < start + seconds:
            hashlib.sha256(block)  # without the GIL
        return 1 - (thread_time() - own) / (perf_counter() - start)

    block = bytes(4 << 20)
    with checks.starting_threads(), ThreadPoolExecutor(len(set(cpus))) as pool:
        return list(pool.map(on, set(cpus)))
