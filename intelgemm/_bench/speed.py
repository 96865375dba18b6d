"""Speed as a fraction of the roofline, from turns that alternate with it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import ceil
from statistics import median
from time import perf_counter, sleep

from intelgemm._bench.probe import Probe
from intelgemm._bench.records import Speed
from intelgemm._bench.timing import Key, Timer, alternate, ratio

STEADY = 0.9  # a run that kept less of its turns says so
_NOISY_SPREAD = 0.15
_BURST_SECONDS = 0.1
# A hypervisor places idle virtual CPUs anew, so resting shows a run the layouts that other runs get.
_REST_SECONDS = 0.1
_FLUKES = 3  # the very best bursts set no bar
_SAME_STATE = 0.88  # bursts whose rooflines are this close saw the same machine
_NOTABLE_DIFFERENCE = 0.025  # between two fractions

_Samples = dict[Hashable, list[float]]


@dataclass(frozen=True)
class Turns:
    """Timings that were taken in turns. Each list has a value for each round."""

    us: _Samples  # of each timer
    reads: _Samples  # GB/s of each of the probe's finalists
    kept: float = 1.0  # these turns' share of all that were timed
    whole: "Turns | None" = None  # all of those

    @property
    def roofline(self) -> list[float]:
        return max(self.reads.values(), key=median)

    def speed(self, key: Hashable, size: int) -> Speed:
        """The speed of a timer whose calls read `size` bytes of weights."""
        us = median(self.us[key])
        fraction, spread = ratio([size / each / 1e3 for each in self.us[key]], self.roofline)
        return Speed(
            us=us,
            gbps=size / us / 1e3,
            roofline_gbps=median(self.roofline),
            fraction=fraction,
            spread=spread,
            kept=self.kept,
            overall=self.whole.speed(key, size)["fraction"] if self.whole else fraction,
        )


def overall_note(speed: Speed) -> str:
    """Says so if the fraction differs in the host's slower states."""
    overall = speed.get("overall", speed["fraction"])
    if abs(overall - speed["fraction"]) <= _NOTABLE_DIFFERENCE:
        return ""
    return f" ({overall:.2f} over all of the host's states)"


def spread_warning(speeds: Sequence[Speed]) -> str:
    """Says so if the fractions vary too much to be trusted."""
    spread = max(speed["spread"] for speed in speeds)
    if spread <= _NOISY_SPREAD:
        return ""
    return f"The fractions spread by up to {spread:.2f}: measure again when nothing else runs."


def _burst(timers: Mapping[Key, Timer], probe: Probe) -> Turns:
    sleep(_REST_SECONDS)
    reads = probe.finalists
    for read in reads[:2]:  # wakes the threads, and lets the clocks rise
        probe.gbps(read)
    probes = [(read, partial(probe.gbps, read)) for read in reads]
    between_probes = dict[Hashable, Timer]([*probes[::2], *timers.items(), *probes[1::2]])
    samples = alternate(between_probes, _BURST_SECONDS, rounds=3)
    return Turns(us={key: samples[key] for key in timers}, reads={read: samples[read] for read in reads})


def _joined(bursts: list[Turns]) -> Turns:
    def join(parts: list[_Samples]) -> _Samples:
        return {key: [value for part in parts for value in part[key]] for key in parts[0]}

    return Turns(us=join([burst.us for burst in bursts]), reads=join([burst.reads for burst in bursts]))


def at_best_bandwidth(bursts: list[Turns]) -> Turns:
    """The bursts in which the host gave the most bandwidth. On a steady machine that is all of them.

    A shared host has states, and a kernel's fraction differs between them. The fastest is the nearest to
    an idle machine, and the one that every run can agree on.
    """
    levels = [median(burst.roofline) for burst in bursts]
    flukes = min(_FLUKES, ceil(len(levels) / 4) - 1)  # a short run has fewer to spare
    floor = _SAME_STATE * sorted(levels, reverse=True)[flukes]
    kept = [burst for burst, level in zip(bursts, levels, strict=True) if level >= floor]
    return replace(_joined(kept), kept=len(kept) / len(bursts), whole=_joined(bursts))


def against_roofline(
    timers: Mapping[Key, Timer], probe: Probe, seconds: float, tick: Callable[[float], None] | None = None
) -> Turns:
    """Takes turns for about this long, and tells `tick` the seconds gone after each burst."""
    bursts: list[Turns] = []
    start = perf_counter()
    while len(bursts) < 2 or perf_counter() < start + seconds:
        bursts.append(_burst(timers, probe))
        if tick:
            tick(perf_counter() - start)
    return at_best_bandwidth(bursts)
