"""Times layers on cold weights, in slices that alternate with whatever they are compared with."""

import itertools
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import ceil
from statistics import quantiles
from time import perf_counter
from typing import Any, TypeVar

import numpy as np

from intelgemm._bench.probe import SLICE_SECONDS, cold_bytes
from intelgemm._layers.dtypes import BFLOAT16, Array
from intelgemm._layers.groups import Groups
from intelgemm._layers.linear import Linear, linear_of, linear_on
from intelgemm._layers.options import LayerOptions
from intelgemm._layers.team import Team, workers_of
from intelgemm._planning.plan import Knobs
from intelgemm._planning.precision import AS_STORED, Precision

Key = TypeVar("Key", bound=Hashable)
Timer = Callable[[], float]

# A tiny shape would need so many layers that building them took minutes. It is reported as warm.
MAX_LAYERS = 8192


def random_rows(mb: int, ic: int) -> Array:
    return np.random.default_rng(0).standard_normal((mb, ic), dtype=np.float32).astype(BFLOAT16)


def random_weights(ic: int, oc: int, count: int) -> Iterator[tuple[Array, Array]]:
    """Windows into one random pool, so that no two pages are alike for a hypervisor to merge."""
    pool = np.random.default_rng([ic, oc]).integers(-127, 128, oc * ic + count, dtype=np.int8)
    scale = np.full(oc, 1 / (73 * ic**0.5), np.float32)  # keeps the output the size of the input
    return ((pool[index:][: oc * ic].reshape(oc, ic), scale) for index in range(count))


def weight_bytes(ic: int, oc: int, precision: Precision = AS_STORED) -> int:
    return round(ic * oc * precision.form.native.bytes_per_weight)


def random_layers(ic: int, oc: int, count: int, options: LayerOptions) -> Iterator[Linear]:
    team, activations, precision = options.team, options.activations, options.precision
    workers_of(team).require_room(count * weight_bytes(ic, oc, precision), f"{count} layers of ic{ic}oc{oc}")
    bits, size = precision.for_floats

    def layer(integers: Array, scale: Array) -> Linear:
        if size is None:
            return linear_of((integers, scale), None, team, activations, options.rotates)
        scales = np.broadcast_to(scale[:, None] * (1 << 8 - bits), (oc, -(-ic // size)))
        return linear_of(Groups(f"{bits}-bit", size, integers >> 8 - bits, scales), None, team, activations)

    return itertools.starmap(layer, random_weights(ic, oc, count))


def with_knobs(layers: Iterable[Linear], knobs: Knobs, activations: str = "int8") -> list[Linear]:
    """The same packed weights, of one shape, which run every batch with these knobs."""
    first, *rest = layers
    choices = dict.fromkeys(first._plans.choices, (knobs, "given"))
    plans = replace(first._plans, activations=activations, choices=choices)
    return [linear_on(layer._matrix, layer.team, plans, layer.group_size) for layer in (first, *rest)]


def cold_count(size: int, team: Team) -> int:
    return min(ceil(cold_bytes(team) / size), MAX_LAYERS)


def cold_layers(ic: int, oc: int, options: LayerOptions) -> list[Linear]:
    count = cold_count(weight_bytes(ic, oc, options.precision), options.team)
    return list(random_layers(ic, oc, count, options))


def oc_within_l2(ic: int, team: Team) -> int:
    """The width at which each thread's share fills half of its L2."""
    return len(team.cpus) * max(workers_of(team).topology.l2_bytes // 2 // ic // 64, 1) * 64


def shared_rotation() -> Callable[[Sequence[Any]], Iterator[Any]]:
    """For calls on the same weights: each goes on where the last stopped, so none warms another's."""
    turns = itertools.count()
    return lambda layers: (layers[turn % len(layers)] for turn in turns)


def call_timer(layers: Sequence[Callable[..., Any]] | Iterator[Callable[..., Any]], x: Array) -> Timer:
    """Each use times one slice of consecutive calls, and gives the microseconds a call."""
    turns = itertools.cycle(layers) if isinstance(layers, Sequence) else layers

    def time(calls: int) -> float:
        batch = list(itertools.islice(turns, calls))
        start = perf_counter()
        for layer in batch:
            layer(x)
        return (perf_counter() - start) / calls * 1e6

    time(1)
    calls = max(round(SLICE_SECONDS * 1e6 / min(time(2), time(2))), 1)
    return lambda: time(calls)


def warmed(timer: Timer) -> Timer:
    """For a turn that follows another process's: the first slice wakes the threads, and is dropped."""
    return lambda: [timer(), timer()][1]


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


def ratio(above: Sequence[float], below: Sequence[float]) -> tuple[float, float]:
    """The median of the turns' ratios, and their interquartile range."""
    low, middle, high = quantiles([a / b for a, b in zip(above, below, strict=True)], n=4)
    return middle, high - low
