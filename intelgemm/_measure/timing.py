"""Times layers on cold weights, in slices that alternate with whatever they are compared with."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from math import ceil
from statistics import median, quantiles
from time import perf_counter
from typing import Any, TypeVar

import numpy as np

from intelgemm._arrays import BFLOAT16, Array
from intelgemm._linear import Linear
from intelgemm._measure.probe import SLICE_SECONDS, Probe, cold_bytes
from intelgemm._team import Team

Key = TypeVar("Key", bound=Hashable)
Timer = Callable[[], float]

# A tiny shape would need so many layers that building them took minutes. It is reported as warm.
MAX_LAYERS = 8192


def random_rows(mb: int, ic: int) -> Array:
    return np.random.default_rng(0).standard_normal((mb, ic), dtype=np.float32).astype(BFLOAT16)


def random_layers(ic: int, oc: int, count: int, team: Team, activations: str = "int8") -> Iterator[Linear]:
    """Windows into one random pool, so that no two pages are alike for a hypervisor to merge."""
    team._require_room(count * ic * oc, f"{count} layers of ic{ic}oc{oc}")
    rng = np.random.default_rng([ic, oc])
    pool = rng.integers(-127, 128, oc * ic + count, dtype=np.int8)
    scale = np.full(oc, 1 / (73 * ic**0.5), np.float32)  # keeps the output the size of the input
    for index in range(count):
        yield Linear.from_int8(
            pool[index:][: oc * ic].reshape(oc, ic), scale, team=team, activations=activations
        )


def cold_count(size: int, team: Team) -> int:
    return min(ceil(cold_bytes(team) / size), MAX_LAYERS)


def cold_layers(ic: int, oc: int, team: Team, activations: str = "int8") -> list[Linear]:
    return list(random_layers(ic, oc, cold_count(ic * oc, team), team, activations))


def call_timer(layers: Sequence[Callable[..., Any]] | Iterator[Callable[..., Any]], x: Array) -> Timer:
    """Each use times one slice of consecutive calls, and gives the microseconds a call."""
    turns = cycle(layers) if isinstance(layers, Sequence) else layers

    def time(calls: int) -> float:
        batch = list(islice(turns, calls))
        start = perf_counter()
        for layer in batch:
            layer(x)
        return (perf_counter() - start) / calls * 1e6

    time(1)
    calls = max(round(SLICE_SECONDS * 1e6 / min(time(2), time(2))), 1)
    return lambda: time(calls)


def alternate(timers: Mapping[Key, Timer], seconds: float) -> dict[Key, list[float]]:
    """Takes turns for about this long, and at least five times."""
    samples: dict[Key, list[float]] = {key: [] for key in timers}
    rounds, stop = 0, perf_counter() + seconds
    while rounds < 5 or perf_counter() < stop:
        for key, timer in timers.items():
            samples[key].append(timer())
        rounds += 1
    return samples


def ratio(above: Sequence[float], below: Sequence[float]) -> tuple[float, float]:
    """The median of the turns' ratios, and their interquartile range."""
    low, middle, high = quantiles([a / b for a, b in zip(above, below, strict=True)], n=4)
    return middle, high - low


@dataclass(frozen=True)
class Speed:
    us: float
    gbps: float
    roofline_gbps: float
    fraction: float
    spread: float


def against_roofline(timer: Timer, size: int, probe: Probe, seconds: float) -> Speed:
    """The speed of calls that each read `size` bytes of weights."""
    first, second = probe.finalists
    samples = alternate(
        {"first": lambda: probe.gbps(first), "us": timer, "second": lambda: probe.gbps(second)}, seconds
    )
    roofline = max(samples["first"], samples["second"], key=median)
    gbps = [size / us / 1e3 for us in samples["us"]]
    return Speed(median(samples["us"]), median(gbps), median(roofline), *ratio(gbps, roofline))
