"""Runs jobs together, in steps that each read the weights once.

A step decodes one token of each job that is answering, with its guesses, and prefills pieces of the other
jobs' prompts. It is scheduled, run, and then turned into events.
"""

from bisect import bisect_right
from collections.abc import Iterator
from functools import cache, partial
from time import perf_counter
from typing import Literal, NamedTuple

from intelgemm._engine.drafting import Drafting
from intelgemm._engine.drafts.networks import give_up_drafter
from intelgemm._engine.job import Job
from intelgemm._engine.pacing import MOST_PIECE, Pacer
from intelgemm._engine.prefixes import PrefixCache
from intelgemm._engine.requests import ContextError, Event, Failed, Finished
from intelgemm._engine.scheduler import Scheduler
from intelgemm._graph.cache import Cache, add_hidden_states, confirm, snapshot, withdraw
from intelgemm._graph.runner import BLOCK, Logits, Runner
from intelgemm._graph.steps import HIDDEN_STATES
from intelgemm._layers.dtypes import Array
from intelgemm._models.generation import TokenRules

Events = Iterator[tuple[Job, Event]]
_NO_LIMIT = 1 << 62
_MOST_SCORED_LOGITS = 1 << 24  # in one step


class _BatchItem(NamedTuple):
    """One job's part of a step."""

    job: Job
    cache: Cache
    tokens: list[int]
    logit_rows: int  # so many of the last tokens need their logits, to choose from
    is_prefill: bool = False  # of a prompt, or of the text of a job that was set aside
    scored_rows: int = 0  # so many before those need theirs, to score the prompt

    @property
    def guesses(self) -> list[int]:
        return [] if self.is_prefill else self.tokens[1:]

    def without_guesses(self) -> "_BatchItem":
        return self if self.is_prefill else self._replace(tokens=self.tokens[:1], logit_rows=1)


def _most_cache_bytes(runners: list[Runner], blocks: int) -> int:
    return sum(runner.most_cache_bytes(blocks, at_once=MOST_PIECE) for runner in runners)


def _keep_hidden_states(item: _BatchItem, rows: Array) -> None:
    try:
        add_hidden_states(item.cache, rows)
    except MemoryError:  # the pass is done, and must not count as failed
        give_up_drafter(item.job)


class Engine:
    """Generates the answers of its jobs, a step at a time.

    With `cache_bytes` it is *shared* by many callers. It then makes the caches, keeps them for later prompts
    within that many bytes, and prefills in pieces. Without it, the engine serves one caller, whose jobs bring
    their caches.
    """

    def __init__(
        self, runner: Runner, drafting: Drafting, rules: TokenRules, cache_bytes: int | None = None
    ) -> None:
        self._runner = runner
        self._drafting = drafting
        self._rules = rules
        self._is_shared = cache_bytes is not None
        self.limit = _NO_LIMIT if cache_bytes is None else cache_bytes
        self._bytes_for_blocks = cache(partial(_most_cache_bytes, [runner, *drafting.runners]))
        self._pacer = Pacer()
        self.scheduler = Scheduler[Job](self.limit, self.bytes_for)
        # It stays empty unless the engine is shared.
        self.prefixes = PrefixCache(
            takes_waypoints=runner.forgets, runs_last_again=drafting.reads_hidden_states
        )
        lengths = range(1, runner.network.context + 1)
        self.most_tokens = bisect_right(lengths, self.limit, key=self.bytes_for)
        # Of the passes that only decode.
        self.decode_bytes = 0.0
        self.decode_seconds = 0.0

    def bytes_for(self, tokens: int) -> int:
        """The most that a cache takes on its way to so many tokens."""
        return self._bytes_for_blocks(tokens // BLOCK + 1)

    def fit(self, job: Job) -> None:
        """Shortens its answer to what the caches can hold. Any thread may call it, before `add`."""
        prompt = len(job.tokens)
        if prompt > self.most_tokens:
            needed = f"the prompt's cache needs {self.bytes_for(prompt) / 1e6:.1f} MB"
            raise ContextError(self.most_tokens, f"{needed}, and the limit is {self.limit / 1e6:.1f} MB")
        job.max_tokens = min(job.max_tokens, self.most_tokens + 1 - prompt)

    def add(self, job: Job) -> None:
        self.scheduler.add(job)

    @property
    def is_idle(self) -> bool:
        return not (self.scheduler.running or self.scheduler.waiting)

    def step(self) -> Events:
        """Runs one step. It pauses at each event, so that the caller can stop or cancel that job in time."""
        self._retire()
        for job in self.scheduler.schedule():
            self._give_up_cache(job)
        if self._is_shared:
            self.prefixes.shrink(self.scheduler.free_bytes)
        start = perf_counter()
        to_decode = [job for job in self.scheduler.running if job.is_decoding]
        to_prefill = [job for job in self.scheduler.running if not job.is_decoding]
        decodes = self._decodes(to_decode, has_prompts=bool(to_prefill))
        prefills = self._prefills(to_prefill, others_are_decoding=bool(decodes)) if to_prefill else []
        if decodes or prefills:
            yield from self._run(decodes + prefills)
            self._pacer.note_step(perf_counter() - start, sum(len(item.tokens) for item in prefills))
        self._retire()

    def fail_all(self, error: Exception) -> Events:
        """Fails the running jobs, after an error that no one of them is to blame for."""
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
        if self._is_shared and job.cache is not None:
            self.prefixes.finish(job.cache)
        job.cache = None

    def _decodes(self, jobs: list[Job], has_prompts: bool) -> list[_BatchItem]:
        """Each job's last token, and the guesses after it."""
        guesses = self._drafting.guesses(jobs, self._rules.stops, has_prompts)
        items = []
        for job in jobs:
            assert job.cache is not None
            tokens = [job.tokens[-1], *guesses.get(job, ())]
            items.append(_BatchItem(job, job.cache, tokens, logit_rows=len(tokens)))
        return items

    def _prefills(self, jobs: list[Job], others_are_decoding: bool) -> list[_BatchItem]:
        """The pieces of these jobs' texts that this step takes."""
        budget = self._piece_length(others_are_decoding)
        items = []
        for job in self.scheduler.prefill_order(jobs):
            if budget <= 0:
                break
            # A job looks for a prefix only now, since others may have prefilled more of it while it waited.
            if job.cache is None:
                job.cache = self._cache_from_longest_prefix(job)
            job.note_start()
            if job.unscored:
                budget = min(budget, _MOST_SCORED_LOGITS // self._runner.network.vocab_size + 1)
            item = self._piece_of(job, job.cache, budget)
            items.append(item)
            budget -= len(item.tokens)
        return items

    def _piece_of(self, job: Job, cache: Cache, budget: int) -> _BatchItem:
        count = self.prefixes.most_to_prefill(cache, budget) if self._is_shared else budget
        tokens = job.tokens[len(cache) : len(cache) + count]
        is_last_piece = len(tokens) == job.uncached
        scored_rows = min(max(len(cache) + len(tokens) - job.scored, 0), job.unscored)
        return _BatchItem(job, cache, tokens, int(is_last_piece), is_prefill=True, scored_rows=scored_rows)

    def _piece_length(self, others_are_decoding: bool) -> int:
        if self._is_shared:
            return self._pacer.next_piece(others_are_decoding)
        return MOST_PIECE if self._drafting.reads_hidden_states else _NO_LIMIT  # which take memory

    def _cache_from_longest_prefix(self, job: Job) -> Cache:
        assert self._is_shared
        reusable = job.tokens[: job.scored + 1] if job.unscored else job.tokens  # a cache has no logits
        match = self.prefixes.longest(reusable, job.request.scope)
        cache = self._runner.new_cache() if match.cache is None else match.cache
        self.prefixes.start(cache, job.request.scope, len(job.tokens), match.shared)
        if not (job.answered or job.scored):
            job.cached_tokens = len(cache)
        return cache

    def _run(self, batch: list[_BatchItem]) -> Events:
        try:
            logits = self._timed_pass(batch)
        except (ValueError, MemoryError) as error:
            yield from self._recover(batch, error)
            return
        row = 0
        for item in batch:
            if item.scored_rows and not item.job.is_over:
                yield item.job, item.job.score_prompt(logits[row : row + item.scored_rows])
            row += item.scored_rows
            yield from self._events_of(item, logits[row : row + item.logit_rows])
            row += item.logit_rows

    def _timed_pass(self, batch: list[_BatchItem]) -> Logits:
        native = self._runner.network.native
        programs = native.programs_built()
        start = perf_counter()
        logits = self._pass(batch)
        seconds = perf_counter() - start
        if not batch[-1].is_prefill:
            self.decode_bytes += self._drafting.costs.bytes_read(len(logits))
            self.decode_seconds += seconds
        if batch[-1].is_prefill or native.programs_built() != programs:
            self._drafting.costs.note_unusual_pass()
        else:
            self._drafting.costs.note_pass(len(logits), seconds)
        return logits

    def _pass(self, batch: list[_BatchItem]) -> Logits:
        tokens = [item.tokens for item in batch]
        caches = [item.cache for item in batch]
        logit_rows = [item.scored_rows + item.logit_rows for item in batch]
        if not (self._drafting.reads_hidden_states and any(item.job.uses_drafter for item in batch)):
            return self._runner.run(tokens, caches, logit_rows)
        logits, outputs = self._runner.run_with(tokens, caches, logit_rows, outputs=[HIDDEN_STATES])
        rows = outputs[HIDDEN_STATES][:, 0]
        for item in batch:
            if item.job.uses_drafter:
                _keep_hidden_states(item, rows[: len(item.tokens)])
            rows = rows[len(item.tokens) :]
        self._drafting.follow([item.job for item in batch if item.is_prefill and item.job.uses_drafter])
        return logits

    def _recover(self, batch: list[_BatchItem], error: Exception) -> Events:
        """Runs each job alone, so that only the one at fault fails. The failed step has changed no cache."""
        if any(item.guesses for item in batch):  # which may be to blame, and must fail nobody
            batch = [item.without_guesses() for item in batch]
        elif isinstance(error, MemoryError) and self.prefixes.nbytes:
            self.prefixes.shrink(0)
        elif isinstance(error, MemoryError) and self._uses_a_drafter():
            for job in self.scheduler.running:
                give_up_drafter(job)
        elif len(batch) == 1:
            yield self._ended_by(batch[0].job, error)
            return
        for item in batch:
            yield from self._run([item])

    def _uses_a_drafter(self) -> bool:
        return self._drafting.drafter is not None and any(job.uses_drafter for job in self.scheduler.running)

    def _ended_by(self, job: Job, error: Exception) -> tuple[Job, Event]:
        """An answer that runs out of memory keeps its text.

        But a caller who brought the cache gets it back as it was, with the error.
        """
        if isinstance(error, MemoryError) and job.answered and self._is_shared:
            return self._finished(job, "length")
        return self._failed(job, error)

    def _events_of(self, item: _BatchItem, rows: Logits) -> Events:
        """Chooses a token from each row of logits, for as long as the guesses were right."""
        job = item.job
        guesses = item.guesses
        if guesses:
            withdraw(item.cache, len(guesses))
            job.guesses += len(guesses)
        if item.logit_rows:
            job.passes += 1
        if item.is_prefill and self._is_shared:
            self._note_prefill(item)
        elif item.is_prefill and len(item.tokens) < len(job.request.prompt) - job.cached_tokens:
            # Each piece has taken a snapshot, but the caller can count on those at the prompt's two ends.
            snapshot(item.cache, len(item.cache) if item.logit_rows else job.cached_tokens)
        for index, logits in enumerate(rows):
            if job.is_over:
                return
            if not job.max_tokens:  # it only wanted its prompt scored
                yield self._finished(job, "length")
                return
            try:
                event = job.choose(logits, self._runner, self._rules)
            except Exception as error:  # a schema may turn out too hard
                yield self._failed(job, error)
                return
            yield job, event
            if job.is_over:
                return
            is_eos = event.token in self._rules.stops and not job.request.sampling.ignore_eos
            is_stopped = job.is_stopped or is_eos
            if is_stopped or job.answered == job.max_tokens:
                yield self._finished(job, "stop" if is_stopped else "length")
                return
            if index == len(guesses) or event.token != guesses[index]:
                return
            confirm(item.cache, event.token)

    def _note_prefill(self, item: _BatchItem) -> None:
        if item.logit_rows:  # the end of a prompt is where the next request is the likeliest to part from it
            snapshot(item.cache, len(item.cache))
        self.prefixes.note_piece(item.cache)
        self.prefixes.shrink(self.scheduler.free_bytes)

    def _finished(self, job: Job, reason: Literal["stop", "length"]) -> tuple[Job, Event]:
        job.is_over = True
        return job, Finished(reason, job.usage())

    def _failed(self, job: Job, error: Exception) -> tuple[Job, Event]:
        job.is_over = True
        return job, Failed(error)
