"""The caches of running and finished jobs, from which later ones start.

A window or a recurrent state cannot go back far. So for such a model a prompt leaves *waypoints*: copies of
its cache at a few lengths. One of them lies where it parted from an earlier prompt, since a third is likely
to part there too.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from intelgemm._graph.cache import (
    Cache,
    bytes_beside,
    common_length,
    prefix_of,
    resumable_length,
    tokens_of,
)

_MAX_FINISHED = 128
_MAX_WAYPOINTS = 8  # of one sequence
_LEAST_STRIDE = 256  # the tokens from one waypoint to the next
_LEAST_GAIN = 32  # the tokens that a waypoint must save


class Match(NamedTuple):
    cache: Cache | None  # a new one, with as many of the tokens as need no prefill
    shared: int  # the tokens that an earlier sequence has too


@dataclass(eq=False)
class _Sequence:
    cache: Cache
    scope: Hashable
    stride: int
    fork: int  # where it wants a waypoint, or 0
    is_running: bool = True
    waypoints: list[Cache] = field(default_factory=list)  # the shortest first
    nbytes: int = 0  # without a running job's own cache, which the scheduler counts


class PrefixCache:
    def __init__(self, takes_waypoints: bool, runs_last_again: bool = False) -> None:
        """With `runs_last_again`, a match leaves out the last shared token, whose hidden state is needed."""
        self._runs_last_again = runs_last_again
        self.nbytes = 0  # a block that several sequences share counts for each
        self._takes_waypoints = takes_waypoints
        self._sequences: dict[Cache, _Sequence] = {}  # the one that was used last comes last

    def longest(self, tokens: list[int], scope: Hashable) -> Match:
        """Finds the longest prefix that is kept, short of the last token, which must run for its logits."""
        best_length = 0
        most_shared = 0
        best: tuple[_Sequence, Cache] | None = None
        for sequence in self._sequences.values():
            if sequence.scope != scope:
                continue
            shared = min(common_length(sequence.cache, tokens) - self._runs_last_again, len(tokens) - 1)
            most_shared = max(most_shared, shared)
            if shared < max(best_length, 1):
                continue
            for cache in (*sequence.waypoints, sequence.cache):
                length = resumable_length(cache, min(shared, len(cache)))
                if length >= max(best_length, 1):
                    best_length = length
                    best = (sequence, cache)
        if best is None:
            return Match(None, most_shared)
        sequence, cache = best
        # A short match, such as a system message that all sequences have, is no reason to keep a long cache.
        if 2 * best_length >= len(cache):
            self._mark_as_used(sequence)
        return Match(prefix_of(cache, best_length), most_shared)

    def start(self, cache: Cache, scope: Hashable, prompt_tokens: int, shared: int) -> None:
        """Lets others start from this running cache. `shared` is that of its `Match`."""
        stride = max(prompt_tokens // _MAX_WAYPOINTS, _LEAST_STRIDE)
        wants_a_fork = self._takes_waypoints and shared >= len(cache) + _LEAST_GAIN
        self._sequences[cache] = _Sequence(cache, scope, stride, fork=shared if wants_a_fork else 0)

    def most_to_prefill(self, cache: Cache, wanted: int) -> int:
        """Shortens a piece of a prompt, so that the waypoint after it, one token short, lies at its fork."""
        fork = self._sequences[cache].fork
        return min(wanted, fork + 1 - len(cache)) if fork else wanted

    def note_piece(self, cache: Cache) -> None:
        """Takes a waypoint, if one is due after the piece that was just prefilled."""
        if not self._takes_waypoints:
            return
        sequence = self._sequences[cache]
        length = len(cache) - 1  # one short, since a prompt that ends here must run its last token again
        last = len(sequence.waypoints[-1]) if sequence.waypoints else 0
        is_at_the_fork = 0 < sequence.fork <= length
        if is_at_the_fork:
            sequence.fork = 0
        if is_at_the_fork or length >= last + sequence.stride:
            sequence.waypoints.append(prefix_of(cache, length))
            self._thin_waypoints(sequence)
            self._recount_bytes(sequence)

    def finish(self, cache: Cache) -> None:
        """Keeps a cache whose job is done with it, in place of any whose tokens it begins with."""
        sequence = self._sequences[cache]
        cache.truncate(len(cache))  # frees any guesses
        sequence.is_running = False
        for other in list(self._sequences.values()):
            if other is not sequence and not other.is_running and self._covers(sequence, other):
                sequence.waypoints += other.waypoints
                self._drop(other.cache)
        self._thin_waypoints(sequence)
        self._recount_bytes(sequence)
        self._mark_as_used(sequence)
        finished = [each.cache for each in self._sequences.values() if not each.is_running]
        for oldest in finished[:-_MAX_FINISHED]:
            self._drop(oldest)

    def _drop(self, cache: Cache) -> None:
        self.nbytes -= self._sequences.pop(cache).nbytes

    def shrink(self, nbytes: int) -> None:
        """Drops finished sequences, the least recently used first, and then the running ones' waypoints."""
        if self.nbytes <= nbytes:
            return
        for sequence in sorted(self._sequences.values(), key=lambda each: each.is_running):
            sequence.waypoints.clear()
            self._recount_bytes(sequence)
            if self.nbytes > nbytes and not sequence.is_running:
                self._drop(sequence.cache)
            if self.nbytes <= nbytes:
                return

    @staticmethod
    def _covers(sequence: _Sequence, other: _Sequence) -> bool:
        if other.scope != sequence.scope:
            return False
        return common_length(other.cache, tokens_of(sequence.cache)) == len(other.cache)

    def _mark_as_used(self, sequence: _Sequence) -> None:
        self._sequences[sequence.cache] = self._sequences.pop(sequence.cache)

    @staticmethod
    def _thin_waypoints(sequence: _Sequence) -> None:
        """Drops those that lie closest to the next."""
        waypoints = sequence.waypoints
        waypoints.sort(key=len)
        while len(waypoints) > _MAX_WAYPOINTS:
            earlier, _ = min(pairwise(waypoints), key=lambda pair: len(pair[1]) - len(pair[0]))
            waypoints.remove(earlier)

    def _recount_bytes(self, sequence: _Sequence) -> None:
        waypoints = sequence.waypoints
        self.nbytes -= sequence.nbytes
        if sequence.is_running:
            # A running cache soon drops the blocks of windows that it still shares with them.
            sequence.nbytes = sum(waypoint.nbytes for waypoint in waypoints[-1:])
            sequence.nbytes += sum(bytes_beside(one, following) for one, following in pairwise(waypoints))
        else:
            sequence.nbytes = sequence.cache.nbytes
            sequence.nbytes += sum(bytes_beside(waypoint, sequence.cache) for waypoint in waypoints)
        self.nbytes += sequence.nbytes
