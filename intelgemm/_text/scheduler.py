"""Runs the jobs of all threads together, in steps that each read the weights once.

A step has one token of each job that is answering, and pieces of the prompts that are being read. Its thread
lives only while there are jobs.
"""

import os
import threading
from collections import deque
from collections.abc import Iterable
from time import perf_counter
from typing import NamedTuple

from intelgemm._base import checks
from intelgemm._decoder.cache import Cache, common_length
from intelgemm._decoder.decoder import Decoder, Logits
from intelgemm._text.job import Job

MAX_RUNNING = 64
# A step with a prompt aims to last so many usual steps, or if nobody waits for a token, so many seconds.
_STEPS_A_PIECE, _SECONDS_A_PIECE = 6, 0.5
_LEAST_PIECE, _MOST_PIECE = 16, 1024
_BLOCK = 64  # sizes are rounded up to so many tokens, so that few need working out
_MAX_CACHES = 128


class Prefixes:
    """The caches of finished requests, from which later ones start."""

    def __init__(self) -> None:
        self._kept: dict[Cache, int] = {}  # with its bytes; the one that was used last comes last
        self.nbytes = 0  # a block that several share counts for each

    def _drop(self, cache: Cache) -> None:
        self.nbytes -= self._kept.pop(cache)

    def keep(self, cache: Cache) -> None:
        for other in list(self._kept):
            if common_length(other, cache._tokens) == len(other):
                self._drop(other)
        self._kept[cache] = cache.nbytes
        self.nbytes += self._kept[cache]

    def shrink(self, nbytes: int) -> None:
        while self._kept and (self.nbytes > nbytes or len(self._kept) > _MAX_CACHES):
            self._drop(next(iter(self._kept)))

    def longest(self, tokens: list[int], running: Iterable[Cache]) -> Cache | None:
        """A new cache with as many of the tokens as any has, short of the last."""
        lengths = {cache: common_length(cache, tokens) for cache in [*self._kept, *running]}
        best = max(reversed(lengths), key=lengths.__getitem__, default=None)
        if best is None or not lengths[best]:
            return None
        if best in self._kept and 2 * lengths[best] >= len(best):  # and not just for a shared system message
            self._kept[best] = self._kept.pop(best)
        cache = best.copy()
        cache.truncate(min(lengths[best], len(tokens) - 1))
        # What a window or a recurrent state has dropped is read again as a prompt is, in pieces.
        cache.truncate(cache._native.length())
        return cache


class _Turn(NamedTuple):
    """One job's part of a step."""

    job: Job
    cache: Cache
    tokens: list[int]
    wanted: int  # the logits of so many of the last ones


class Scheduler:
    """`cache_bytes` bounds the caches of running and finished jobs together."""

    def __init__(self, net: Decoder, cache_bytes: int) -> None:
        self._net, self.cache_bytes, self._sizes = net, cache_bytes, dict[int, int]()
        self._step_seconds, self._piece_seconds, self._piece = 0.0, 1e9, _LEAST_PIECE
        self._limit = f"{cache_bytes / 1e6:.1f} MB"
        self._reset()

    def _reset(self) -> None:
        self._process, self._lock = os.getpid(), threading.Lock()
        self._thread: threading.Thread | None = None
        self.waiting, self.running, self.prefixes = deque[Job](), list[Job](), Prefixes()

    def bytes_for(self, tokens: int) -> int:
        blocks = tokens // _BLOCK + 1
        if blocks not in self._sizes:
            self._sizes[blocks] = self._net.new_cache()._native.missing_bytes(blocks * _BLOCK, _MOST_PIECE)
        return self._sizes[blocks]

    def submit(self, jobs: list[Job]) -> None:
        if (size := max(self.bytes_for(len(job.tokens)) for job in jobs)) > self.cache_bytes:
            raise ValueError(f"the prompt's cache needs {size / 1e6:.1f} MB, and the limit is {self._limit}")
        if self._process != os.getpid():  # a forked child has neither the thread nor its jobs' callers
            self._reset()
        with self._lock:
            if not self._thread:
                thread = threading.Thread(target=self._work, name="intelgemm scheduler", daemon=True)
                with checks.starting_threads():
                    thread.start()
                self._thread = thread
            self.waiting += jobs

    def _work(self) -> None:
        while True:
            with self._lock:
                if self._thread is not threading.current_thread():  # Ctrl-C came while it was being started
                    return
                self.waiting = deque(job for job in self.waiting if not job.is_cancelled)
                if not (self.waiting or self.running):
                    self._thread = None
                    return
                self._admit()
            try:
                self._step()
            except Exception as error:  # nobody must be left waiting
                for job in self.running:
                    job.fail(error)
            self._retire()

    def _used(self) -> int:
        return sum(self.bytes_for(len(job.tokens)) for job in self.running)

    def _admit(self) -> None:
        used = self._used()
        while self.waiting and len(self.running) < MAX_RUNNING:
            if used + (size := self.bytes_for(len(self.waiting[0].tokens))) > self.cache_bytes:
                break
            self.running.append(self.waiting.popleft())
            used += size
        self.prefixes.shrink(self.cache_bytes - used)

    def _retire(self) -> None:
        for job in [job for job in self.running if job.is_done or job.is_cancelled]:
            self.running.remove(job)
            if job.cache:
                self.prefixes.keep(job.cache)
            job.cache = None
        while self.running and self._used() > self.cache_bytes:
            newest = self.running.pop()
            newest.cache = None
            if self.running:  # it starts again when there is room, and its tokens so far give the same logits
                with self._lock:
                    self.waiting.appendleft(newest)
            else:
                newest.fail(MemoryError(f"the answer's cache outgrew the limit of {self._limit}"))
        self.prefixes.shrink(self.cache_bytes - self._used())

    def _prompt_turns(self, jobs: list[Job], seconds: float) -> list[_Turn]:
        """The shortest prompt goes first. A job looks for a prefix only when its turn comes."""
        left = int(min(max(seconds / self._piece_seconds, _LEAST_PIECE), 2 * self._piece, _MOST_PIECE))
        self._piece, turns = left, []
        for job in sorted(jobs, key=lambda job: len(job.tokens) - len(job.cache or ())):
            if left <= 0:
                break
            if job.cache is None:
                found = self.prefixes.longest(job.tokens, (each.cache for each in self.running if each.cache))
                job.cache = self._net.new_cache() if found is None else found
                if not job.answer.tokens:
                    job.answer.cached_tokens = len(job.cache)
            tokens = job.tokens[len(job.cache) : len(job.cache) + left]
            turns.append(_Turn(job, job.cache, tokens, int(len(job.cache) + len(tokens) == len(job.tokens))))
            left -= len(tokens)
        return turns

    def _step(self) -> None:
        turns, reading = list[_Turn](), list[Job]()
        for job in self.running:
            if job.cache and job.answer.tokens and len(job.cache) + 1 == len(job.tokens):
                tokens = job.tokens[-1:] + job.guesses()
                turns.append(_Turn(job, job.cache, tokens, len(tokens)))
            else:
                reading.append(job)
        seconds = _STEPS_A_PIECE * self._step_seconds if turns else _SECONDS_A_PIECE
        pieces = self._prompt_turns(reading, seconds) if reading else []
        start = perf_counter()
        self._run(turns + pieces)
        took, read = perf_counter() - start, sum(len(turn.tokens) for turn in pieces)
        if not read:  # it rises slowly, so that one late step does not count
            self._step_seconds = min(took, 1.1 * self._step_seconds or took)
        elif read >= _LEAST_PIECE:
            self._piece_seconds = took / read

    def _run(self, turns: list[_Turn]) -> None:
        """A failed step changes no cache. Each job then runs alone, so that only the one at fault fails."""
        try:
            _, caches, lists, wanted = map(list, zip(*turns, strict=True))
            logits = self._net._run(lists, caches, wanted)
        except (ValueError, MemoryError) as error:
            if isinstance(error, MemoryError) and self.prefixes.nbytes:
                self.prefixes.shrink(0)
            elif len(turns) == 1:
                turns[0].job.cache = None
                return turns[0].job.fail(error)
            for turn in turns:
                self._run([turn])
            return None
        row = 0
        for turn in turns:
            self._take(turn, logits[row : row + turn.wanted])
            row += turn.wanted
        return None

    def _take(self, turn: _Turn, rows: Logits) -> None:
        job, guesses = turn.job, turn.tokens[len(turn.tokens) - turn.wanted + 1 :]
        job.passes += bool(job.answer.tokens)
        try:
            for logits, guess in zip(rows, [*guesses, None], strict=False):
                if job.take(logits) != guess or job.is_done:
                    break
        except Exception as error:
            job.fail(error)
        if guesses:
            turn.cache.truncate(len(job.tokens) - 1)
