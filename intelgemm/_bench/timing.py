"""Times layers on cold weights, in slices that alternate with whatever they are compared with."""

import itertools
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import ceil
from statistics import median, quantiles
from time import perf_counter
from typing import NamedTuple, TypeVar

import numpy as np

from intelgemm._bench.probe import SLICE_SECONDS, cold_bytes
from intelgemm._layers.dtypes import BFLOAT16, Array
from intelgemm._layers.groups import Groups
from intelgemm._layers.layer import matrices_of
from intelgemm._layers.linear import Linear, linear_of, linear_on, plans_of
from intelgemm._layers.options import LayerOptions
from intelgemm._layers.team import Team, workers_of
from intelgemm._planning import planner
from intelgemm._planning.plan import INT8, Form, Knobs
from intelgemm._planning.plans import PlanTable
from intelgemm._planning.precision import AS_STORED, Precision

Key = TypeVar("Key", bound=Hashable)
Timer = Callable[[], float]  # runs one slice, and gives its figure
Call = Callable[[Array], object]  # a layer, or whatever stands in its place

# A tiny shape would need so many layers that building them took minutes. It is reported as warm.
MAX_LAYERS = 8192
_RANDOM_INT8_DEVIATION = 73


def random_rows(mb: int, ic: int) -> Array:
    return np.random.default_rng(0).standard_normal((mb, ic), dtype=np.float32).astype(BFLOAT16)


def random_weights(ic: int, oc: int, count: int) -> Iterator[tuple[Array, Array]]:
    """Windows into one random pool, so that no two pages are alike for a hypervisor to merge."""
    pool = np.random.default_rng([ic, oc]).integers(-127, 128, oc * ic + count, dtype=np.int8)
    # This keeps the output the size of the input.
    scale = np.full(oc, 1 / (_RANDOM_INT8_DEVIATION * ic**0.5), np.float32)
    return ((pool[index:][: oc * ic].reshape(oc, ic), scale) for index in range(count))


def weight_bytes(ic: int, oc: int, precision: Precision = AS_STORED) -> int:
    return round(ic * oc * precision.form.native.bytes_per_weight)


def in_form(integers: Array, scale: Array, form: Form) -> Groups:
    """Random weights of about the same size as these int8 ones."""
    oc, ic = integers.shape
    dropped_bits = 8 - form.traits.bits
    growth = 1 if form.has_levels else 2**dropped_bits
    scales = np.broadcast_to(scale[:, None] * growth, (oc, ceil(ic / (form.group_size or ic))))
    return Groups(
        form.name, form.group_size or None, integers >> dropped_bits if dropped_bits else integers, scales
    )


def _layer_of(integers: Array, scale: Array, options: LayerOptions) -> Linear:
    """A layer of about these int8 weights, in the precision of the options."""
    form = options.precision.form
    weights = (integers, scale) if form == INT8 else in_form(integers, scale, form)
    return linear_of(weights, None, options.team, options.activations)


def random_layers(ic: int, oc: int, count: int, options: LayerOptions) -> Iterator[Linear]:
    size = count * weight_bytes(ic, oc, options.precision)
    workers_of(options.team).make_room(size, f"{count} layers of ic{ic}oc{oc}")
    return (_layer_of(integers, scale, options) for integers, scale in random_weights(ic, oc, count))


def knobs_for(plans: PlanTable, mb: int) -> Knobs:
    knobs, _ = plans.choices[planner.bound_for(mb)]
    return knobs


def with_knobs(layers: Iterable[Linear], knobs: Knobs, activations: str = "int8") -> list[Linear]:
    """The same packed weights, of one shape, which run every batch with these knobs."""
    layers = list(layers)
    planned = plans_of(layers[0])
    plans = replace(
        planned, activations=activations, choices=dict.fromkeys(planned.choices, (knobs, "given"))
    )
    return [linear_on(matrices_of(layer)[0], layer.team, plans, layer.group_size) for layer in layers]


def cold_count(size: int, team: Team) -> int:
    """How many layers of `size` bytes must take turns for each to be out of the caches again."""
    return min(ceil(cold_bytes(team) / size), MAX_LAYERS)


def cold_layers(ic: int, oc: int, options: LayerOptions) -> list[Linear]:
    count = cold_count(weight_bytes(ic, oc, options.precision), options.team)
    return list(random_layers(ic, oc, count, options))


def oc_within_l2(ic: int, team: Team) -> int:
    """The width at which each thread's share fills half of its L2."""
    channels_each = workers_of(team).topology.l2_bytes // 2 // ic
    return len(team.cpus) * max(channels_each // 64, 1) * 64


def _slice_timer(endless_layers: Iterator[Call], x: Array) -> Timer:
    def us_a_call(calls: int) -> float:
        layers = list(itertools.islice(endless_layers, calls))
        start = perf_counter()
        for layer in layers:
            layer(x)
        return (perf_counter() - start) / calls * 1e6

    us_a_call(1)  # warms up
    estimate_us = min(us_a_call(2), us_a_call(2))
    calls_in_a_slice = max(round(SLICE_SECONDS * 1e6 / estimate_us), 1)
    return lambda: us_a_call(calls_in_a_slice)


def call_timer(layers: Sequence[Call], x: Array) -> Timer:
    """Each use times one slice of calls of the layers in turn, and gives the microseconds a call."""
    return _slice_timer(itertools.cycle(layers), x)


class Rotation:
    """Makes timers for the same weights. Each goes on where the last stopped, so none warms another's."""

    def __init__(self) -> None:
        self._turns = itertools.count()

    def timer(self, layers: Sequence[Call], x: Array) -> Timer:
        return _slice_timer((layers[turn % len(layers)] for turn in self._turns), x)


def warmed(timer: Timer) -> Timer:
    """For a turn that follows another process's: the first slice wakes the threads, and is dropped."""

    def second_slice() -> float:
        timer()
        return timer()

    return second_slice


@contextmanager
def caller_on(team: Team) -> Iterator[None]:
    """Keeps this thread among the team's, as a decode loop should: outside it would only wait."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, team.cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def alternate(timers: Mapping[Key, Timer], seconds: float, rounds: int = 5) -> dict[Key, list[float]]:
    """Takes turns for about this long, and at least `rounds` times."""
    samples: dict[Key, list[float]] = {key: [] for key in timers}
    stop = perf_counter() + seconds
    while rounds > 0 or perf_counter() < stop:
        for key, timer in timers.items():
            samples[key].append(timer())
        rounds -= 1
    return samples


def medians(timers: Mapping[Key, Timer], seconds: float) -> dict[Key, float]:
    """Each timer's median, from turns that last about this long."""
    return {key: median(samples) for key, samples in alternate(timers, seconds).items()}


class Ratio(NamedTuple):
    median: float
    spread: float  # the interquartile range


def ratio(above: Sequence[float], below: Sequence[float]) -> Ratio:
    """Compares two timers turn by turn, so that a drift of the host cancels."""
    low, middle, high = quantiles([a / b for a, b in zip(above, below, strict=True)], n=4)
    return Ratio(middle, high - low)
