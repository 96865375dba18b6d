"""Speed as a fraction of the roofline, from turns that alternate with it."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median
from time import sleep
from typing import Any

from intelgemm._measure.probe import Probe
from intelgemm._measure.timing import Timer, alternate, ratio

STEADY = 0.9  # a run that kept less of its turns says so
_BURST_SECONDS = 0.1
# A hypervisor places idle virtual CPUs anew, so resting shows a run the layouts that other runs get.
_REST_SECONDS = 0.1
_FEWEST_BURSTS = 4
_SAME_STATE = 0.88  # bursts whose rooflines are this close saw the same machine


@dataclass(frozen=True)
class Speed:
    us: float
    gbps: float
    roofline_gbps: float
    fraction: float
    spread: float
    kept: float


@dataclass(frozen=True)
class Turns:
    us: dict[Any, list[float]]
    roofline: list[float]
    kept: float = 1.0  # these turns' share of all that were timed

    def speed(self, key: Any, size: int) -> Speed:
        """For a timer whose calls read `size` bytes of weights."""
        gbps = [size / each / 1e3 for each in self.us[key]]
        figures = median(self.us[key]), median(gbps), median(self.roofline), *ratio(gbps, self.roofline)
        return Speed(*figures, self.kept)


def in_turns(timers: Mapping[Any, Timer], probe: Probe, seconds: float, rounds: int = 5) -> Turns:
    first, second = probe.finalists
    everything = {first: lambda: probe.gbps(first), **timers, second: lambda: probe.gbps(second)}
    samples = alternate(everything, seconds, rounds)
    roofline = max(samples.pop(first), samples.pop(second), key=median)
    return Turns(samples, roofline)


def at_best_bandwidth(bursts: list[Turns]) -> Turns:
    """The bursts in which the host gave the most bandwidth. On a steady machine that is all of them.

    A shared host has states, and a kernel's fraction differs between them. The fastest state is the
    hardest to keep up with, and the one that every run can agree on.
    """
    levels = [median(burst.roofline) for burst in bursts]
    floor = _SAME_STATE * sorted(levels)[-min(_FEWEST_BURSTS, len(levels))]
    kept = [burst for burst, level in zip(bursts, levels, strict=True) if level >= floor]
    return Turns(
        {key: [us for burst in kept for us in burst.us[key]] for key in kept[0].us},
        [gbps for burst in kept for gbps in burst.roofline],
        len(kept) / len(bursts),
    )


def burst(timers: Mapping[Any, Timer], probe: Probe) -> Turns:
    """A few turns after a rest."""
    sleep(_REST_SECONDS)
    for read in probe.finalists:  # wakes the threads, and lets the clocks rise
        probe.gbps(read)
    return in_turns(timers, probe, _BURST_SECONDS, rounds=3)
