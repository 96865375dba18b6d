"""Runs jobs together, in steps that each read the weights once.

A step has one token of each job that is answering, with its guesses, and pieces of the prompts that are being
read. It is scheduled, run, and then turned into events.
"""

from bisect import bisect_right
from collections.abc import Iterator
from functools import cache, partial
from time import perf_counter
from typing import Literal, NamedTuple

from intelgemm._engine.job import Job
from intelgemm._engine.pacing import MOST_PIECE, Pacer
from intelgemm._engine.prefixes import PrefixCache
from intelgemm._engine.requests import ContextError, Event, Failed, Finished
from intelgemm._engine.scheduler import Scheduler
from intelgemm._graph.cache import Cache, confirm, snapshot, withdraw
from intelgemm._graph.runner import BLOCK, Logits, Runner
from intelgemm._models.generation import TokenRules

Events = Iterator[tuple[Job, Event]]
_NO_LIMIT = 1 << 62


class _Turn(NamedTuple):
    """One job's part of a step."""

    job: Job
    cache: Cache
    tokens: list[int]
    wanted: int  # the logits of so many of the last ones
    is_piece: bool = False  # of a prompt, or of the text of a job that was set aside


class Engine:
    """`cache_bytes` bounds the caches of running and finished jobs together.

    Without it, the engine serves one caller, whose jobs bring their own caches and are read in one piece.
    """

    def __init__(self, runner: Runner, rules: TokenRules, cache_bytes: int | None = None) -> None:
        self._runner = runner
        self._rules = rules
        self._limit = _NO_LIMIT if cache_bytes is None else cache_bytes
        self._bytes_for_blocks = cache(partial(runner.most_cache_bytes, at_once=MOST_PIECE))
        self._pacer = Pacer()
        self.scheduler = Scheduler[Job](self._limit, self.bytes_for)
        self.prefixes = None if cache_bytes is None else PrefixCache(takes_waypoints=runner.forgets)
        lengths = range(1, runner.network.context + 1)
        self._most_tokens = bisect_right(lengths, self._limit, key=self.bytes_for)

    def bytes_for(self, tokens: int) -> int:
        """The most that a cache takes on its way to so many tokens."""
        return self._bytes_for_blocks(tokens // BLOCK + 1)

    def fit(self, job: Job) -> None:
        """Shortens its answer to what the caches can hold. Any thread may call it, before `add`."""
        prompt = len(job.tokens)
        if prompt > self._most_tokens:
            needed = f"the prompt's cache needs {self.bytes_for(prompt) / 1e6:.1f} MB"
            limit = f"the limit is {self._limit / 1e6:.1f} MB, or {self._most_tokens} tokens"
            raise ContextError(f"{needed}, and {limit}")
        job.max_tokens = min(job.max_tokens, self._most_tokens + 1 - prompt)

    def add(self, job: Job) -> None:
        self.scheduler.add(job)

    @property
    def is_idle(self) -> bool:
        return not (self.scheduler.running or self.scheduler.waiting)

    def step(self) -> Events:
        """The caller takes each event before the next is made, and so may stop or cancel its job in time."""
        self._retire()
        for job in self.scheduler.schedule():
            self._give_up_cache(job)
        self._shrink_prefixes()
        answering, reading = list[_Turn](), list[Job]()
        for job in self.scheduler.running:
            if job.cache is not None and job.answered and job.unread == 1:
                tokens = job.tokens[-1:] + job.guesses()
                answering.append(_Turn(job, job.cache, tokens, len(tokens)))
            else:
                reading.append(job)
        pieces = self._pieces(reading, bool(answering)) if reading else []
        if answering or pieces:
            start = perf_counter()
            yield from self._run(answering + pieces)
            self._pacer.note_step(perf_counter() - start, sum(len(turn.tokens) for turn in pieces))
        self._retire()

    def fail_all(self, error: Exception) -> Events:
        """After an error that no one job is to blame for."""
        for job in self.scheduler.running:
            if not job.is_over:
                yield self._failed(job, error)
        self._retire()

    def _retire(self) -> None:
        for job in self.scheduler.running + self.scheduler.waiting:
            if job.is_over:
                self.scheduler.remove(job)
                self._give_up_cache(job)
                job.release()

    def _give_up_cache(self, job: Job) -> None:
        if self.prefixes and job.cache is not None:
            self.prefixes.finish(job.cache)
        job.cache = None

    def _shrink_prefixes(self) -> None:
        if self.prefixes:
            self.prefixes.shrink(self.scheduler.free_bytes)

    def _pieces(self, jobs: list[Job], others_are_answering: bool) -> list[_Turn]:
        left = self._pacer.next_piece(others_are_answering) if self.prefixes else _NO_LIMIT
        turns = []
        for job in self.scheduler.reading_order(jobs):
            if left <= 0:
                break
            cache = self._cache_of(job)
            count = self.prefixes.most_to_read(cache, left) if self.prefixes else left
            tokens = job.tokens[len(cache) : len(cache) + count]
            turns.append(_Turn(job, cache, tokens, wanted=int(len(tokens) == job.unread), is_piece=True))
            left -= len(tokens)
        return turns

    def _cache_of(self, job: Job) -> Cache:
        """A job looks for a prefix only when its turn comes, since by then more may have been read."""
        if job.cache is None:
            assert self.prefixes
            found, shared = self.prefixes.longest(job.tokens, job.request.scope)
            job.cache = self._runner.new_cache() if found is None else found
            self.prefixes.start(job.cache, job.request.scope, len(job.tokens), shared)
            if not job.answered:
                job.cached_tokens = len(job.cache)
        return job.cache

    def _run(self, turns: list[_Turn]) -> Events:
        _, caches, lists, wanted, _ = map(list, zip(*turns, strict=True))
        try:
            logits = self._runner.run(lists, caches, wanted)
        except (ValueError, MemoryError) as error:
            yield from self._recover(turns, error)
            return
        row = 0
        for turn in turns:
            yield from self._finish(turn, logits[row : row + turn.wanted])
            row += turn.wanted

    def _recover(self, turns: list[_Turn], error: Exception) -> Events:
        """A failed step changes no cache. Each job then runs alone, so that only the one at fault fails."""
        is_out_of_memory = isinstance(error, MemoryError)
        job = turns[0].job
        if is_out_of_memory and self.prefixes and self.prefixes.nbytes:
            self.prefixes.shrink(0)
        elif len(turns) == 1:
            # A caller who brought the cache gets it back as it was, with the error.
            keeps_its_text = is_out_of_memory and job.answered and self.prefixes
            yield self._finished(job, "length") if keeps_its_text else self._failed(job, error)
            return
        for turn in turns:
            yield from self._run([turn])

    def _finish(self, turn: _Turn, rows: Logits) -> Events:
        job, cache = turn.job, turn.cache
        guesses = turn.tokens[1:] if turn.wanted > 1 else []
        if guesses:
            withdraw(cache, len(guesses))
        job.passes += bool(job.answered)
        if turn.is_piece and self.prefixes:
            self._note_piece(self.prefixes, turn)
        for index, logits in enumerate(rows):
            if job.is_over:
                return
            try:
                event = job.choose(logits, self._runner, self._rules)
            except Exception as error:  # a schema may turn out too hard
                yield self._failed(job, error)
                return
            yield job, event
            if job.is_over:
                return
            is_stopped = job.is_stopped or event.token in self._rules.stops
            if is_stopped or job.answered == job.max_tokens:
                yield self._finished(job, "stop" if is_stopped else "length")
                return
            if index == len(guesses) or event.token != guesses[index]:
                return
            confirm(cache, event.token)

    def _note_piece(self, prefixes: PrefixCache, turn: _Turn) -> None:
        if turn.wanted:  # the end of a prompt is where the next request is the likeliest to part from it
            snapshot(turn.cache)
        prefixes.note_piece(turn.cache)
        self._shrink_prefixes()

    def _finished(self, job: Job, reason: Literal["stop", "length"]) -> tuple[Job, Event]:
        job.is_over = True
        return job, Finished(reason, job.usage())

    def _failed(self, job: Job, error: Exception) -> tuple[Job, Event]:
        job.is_over = True
        return job, Failed(error)
