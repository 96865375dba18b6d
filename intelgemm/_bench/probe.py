"""The roofline: the best plain read that a team's cores manage."""

from itertools import product
from statistics import median
from typing import NamedTuple

from intelgemm import _core
from intelgemm._layers.team import Team, workers_of
from intelgemm._machine.cpu import isas

SLICE_SECONDS = 0.004


class Read(NamedTuple):
    """A way of reading memory."""

    streams: int
    hint: str  # the cache to prefetch into
    distance: int  # how many bytes ahead


_PREFETCHES = [
    ("none", 0),
    *product(["l1", "l2", "nta"], [512, 1024, 1536, 2048]),
    *product(["both"], [512, 1024]),
]
_READS = [Read(streams, *prefetch) for streams in (1, 2, 4, 8, 12, 16) for prefetch in _PREFETCHES]


def cold_bytes(team: Team) -> int:
    """Enough distinct data that none of it is still cached when its turn comes again."""
    return max(512 << 20, 4 * workers_of(team).llc_bytes)


class Probe:
    """Tries every way of reading once, and keeps the best few to race beside the kernels."""

    def __init__(self, team: Team) -> None:
        workers_of(team).make_room(cold_bytes(team), "the roofline's buffers")
        self._native = _core.ReadProbe(workers_of(team).executor, cold_bytes(team))
        self._isa = isas()[0]  # the widest loads, whichever family is being measured
        first_gbps = max(self.gbps(Read(streams=4, hint="none", distance=0), 16 << 20) for _ in range(4))
        self.slice_bytes = int(first_gbps * 1e9 * SLICE_SECONDS)
        semifinalists = self._ranked(_READS, rounds=3)[:24]
        # Many stay in the race, since the best changes with a shared host's state.
        self.finalists = self._ranked(semifinalists, rounds=5)[:12]

    def gbps(self, read: Read, size: int | None = None, calls: int = 1) -> float:
        """Times `calls` reads of `size` bytes, or else one slice."""
        return self._native.measure(self._isa, *read, size or self.slice_bytes, calls)

    def _ranked(self, reads: list[Read], rounds: int) -> list[Read]:
        """The fastest comes first."""
        turns = [{read: self.gbps(read) for read in reads} for _ in range(rounds)]
        # Against its own round, since a shared host drifts.
        return sorted(reads, key=lambda read: -median(turn[read] / median(turn.values()) for turn in turns))
