"""Speed as a fraction of the roofline, from turns that alternate with it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from math import ceil
from statistics import median
from time import perf_counter, sleep
from typing import Any

from intelgemm._bench.probe import Probe
from intelgemm._bench.timing import Timer, alternate, ratio

STEADY = 0.9  # a run that kept less of its turns says so
_BURST_SECONDS = 0.1
# A hypervisor places idle virtual CPUs anew, so resting shows a run the layouts that other runs get.
_REST_SECONDS = 0.1
_FLUKES = 3  # the very best bursts set no bar
_SAME_STATE = 0.88  # bursts whose rooflines are this close saw the same machine


@dataclass(frozen=True)
class Speed:
    us: float
    gbps: float
    roofline_gbps: float
    fraction: float
    spread: float
    kept: float
    overall: float  # the fraction over all the turns, in every state of the host


@dataclass(frozen=True)
class Turns:
    us: dict[Any, list[float]]
    reads: dict[Any, list[float]]  # GB/s of each of the probe's finalists
    kept: float  # these turns' share of all that were timed
    whole: "Turns | None" = None  # all of those

    @property
    def roofline(self) -> list[float]:
        return max(self.reads.values(), key=median)

    def speed(self, key: Any, size: int) -> Speed:
        """For a timer whose calls read `size` bytes of weights."""
        us, gbps = median(self.us[key]), [size / each / 1e3 for each in self.us[key]]
        figures = us, size / us / 1e3, median(self.roofline), *ratio(gbps, self.roofline)
        return Speed(*figures, self.kept, self.whole.speed(key, size).fraction if self.whole else figures[3])


def overall_note(row: Mapping[str, Any]) -> str:
    """Says so if the fraction differs in the host's slower states."""
    differs = abs((row.get("overall") or row["fraction"]) - row["fraction"]) > 0.025
    return f" ({row['overall']:.2f} over all of the host's states)" if differs else ""


def _burst(timers: Mapping[Any, Timer], probe: Probe) -> Turns:
    sleep(_REST_SECONDS)
    reads = probe.finalists
    for read in reads[:2]:  # wakes the threads, and lets the clocks rise
        probe.gbps(read)
    probes: list[tuple[Any, Timer]] = [(read, partial(probe.gbps, read)) for read in reads]
    everything = dict([*probes[::2], *timers.items(), *probes[1::2]])
    samples = alternate(everything, _BURST_SECONDS, rounds=3)
    return Turns({key: samples[key] for key in timers}, {read: samples[read] for read in reads}, 1.0)


def _joined(parts: list[dict[Any, list[float]]]) -> dict[Any, list[float]]:
    return {key: [value for part in parts for value in part[key]] for key in parts[0]}


def at_best_bandwidth(bursts: list[Turns]) -> Turns:
    """The bursts in which the host gave the most bandwidth. On a steady machine that is all of them.

    A shared host has states, and a kernel's fraction differs between them. The fastest is the nearest to
    an idle machine, and the one that every run can agree on.
    """
    levels = [median(burst.roofline) for burst in bursts]
    floor = _SAME_STATE * sorted(levels)[-min(_FLUKES + 1, ceil(len(levels) / 4))]
    kept = [burst for burst, level in zip(bursts, levels, strict=True) if level >= floor]
    whole = Turns(_joined([burst.us for burst in bursts]), _joined([burst.reads for burst in bursts]), 1.0)
    us, reads = _joined([burst.us for burst in kept]), _joined([burst.reads for burst in kept])
    return Turns(us, reads, len(kept) / len(bursts), whole)


def against_roofline(timers: Mapping[Any, Timer], probe: Probe, seconds: float, tick: Any = None) -> Turns:
    """Takes turns for about this long, and tells `tick` the seconds gone after each burst."""
    bursts: list[Turns] = []
    start = perf_counter()
    while len(bursts) < 2 or perf_counter() < start + seconds:
        bursts.append(_burst(timers, probe))
        if tick:
            tick(perf_counter() - start)
    return at_best_bandwidth(bursts)
