"""What the drafters that run a network have in common."""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from intelgemm._engine.drafts.drafter import Answering, Ask, Drafter, Guessed
from intelgemm._engine.drafts.odds import Draft, Odds
from intelgemm._engine.requests import MAX_GUESSES
from intelgemm._graph import guessing
from intelgemm._graph.cache import Cache, companion_of, lock_of, resumable_length, set_companion, tokens_of
from intelgemm._graph.guessing import Guesses, Start
from intelgemm._graph.runner import Runner
from intelgemm._layers.dtypes import Array


class Unread(NamedTuple):
    """What a drafter's network must run for a text, before it can guess."""

    cache: Cache
    tokens: list[int]
    hidden: Array | None = None  # a row for each token


def cache_of(job: Answering) -> Cache:
    assert job.cache is not None
    return job.cache


def give_up_drafter(job: Answering) -> None:
    """The answer goes on without a network's guesses, and without the memory that they took."""
    job.uses_drafter = False
    if job.cache is not None:
        set_companion(job.cache, None)


class NetworkDrafter(Drafter):
    reads_hidden_states = False  # if so, it must be asked after every pass, for guesses or for none

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        # By the margin of a guess's logit. They start as those of SmolLM2-135M for 1.7B.
        self.odds = Odds(slope=1.05, bias=-0.6)

    @abstractmethod
    def _unread(self, ask: Ask) -> Unread:
        """It has at least one token if guesses are wanted and can be made."""

    @abstractmethod
    def _note_read(self, ask: Ask, unread: Unread, guesses: list[int]) -> None:
        """Keeps those of the rows that it has run which a later call can use."""

    def lag(self, job: Answering) -> int:
        """How many tokens it would have to run first, that it skipped while no guess was wanted."""
        return 0

    def _own_cache(self, job: Answering, shift: int, most: int) -> Cache:
        """Its cache for a job, with at most so many rows. Row i is that of the text's token i + `shift`."""
        own = companion_of(cache_of(job))
        if own is None:
            own = self.runner.new_cache()
            set_companion(cache_of(job), own)
        # Only its last rows may be for other tokens than the text came to have.
        end = max(min(len(own), most), 0)
        tokens = tokens_of(own)
        doubtful = range(max(end - MAX_GUESSES - 1, 0), end)
        end = next((row for row in doubtful if tokens[row] != job.tokens[row + shift]), end)
        end = resumable_length(own, end)
        if end < len(own):
            own.truncate(end)
        return own

    def guess(self, asks: Sequence[Ask]) -> Guessed:
        with ExitStack() as locks:
            for cache in sorted((cache_of(ask.job) for ask in asks), key=id):
                locks.enter_context(lock_of(cache))
            try:
                unread = {index: each for index, each in enumerate(map(self._unread, asks)) if each.tokens}
                found = self._guess(asks, unread) if unread else {}
            except (ValueError, MemoryError):
                for ask in asks:
                    give_up_drafter(ask.job)
                return Guessed([None] * len(asks))
        drafts = [self._draft(ask, found.get(index)) for index, ask in enumerate(asks)]
        return Guessed(drafts, first_rows=sum(len(each.tokens) for each in unread.values()))

    def _guess(self, asks: Sequence[Ask], unread: dict[int, Unread]) -> dict[int, Guesses]:
        """Both dicts go by the index of the ask."""
        starts = [self._start(asks[index], each) for index, each in unread.items()]
        rows = [each.hidden for each in unread.values() if each.hidden is not None]
        hidden = np.concatenate(rows) if rows else None
        results = guessing.guess(
            self.runner, starts, slope=self.odds.slope, bias=self.odds.bias, hidden=hidden
        )
        found = dict(zip(unread, results, strict=True))
        for index, guesses in found.items():
            self._note_read(asks[index], unread[index], guesses.tokens)
        return found

    def _start(self, ask: Ask, unread: Unread) -> Start:
        return Start(
            cache=unread.cache,
            tokens=unread.tokens,
            sampler=ask.job.native_sampler,
            position=len(ask.job.tokens),
            least_chances=ask.least_chances,
        )

    def _draft(self, ask: Ask, guesses: Guesses | None) -> Draft | None:
        if guesses is None or not guesses.tokens:
            return None
        position = len(ask.job.tokens)
        return Draft(position=position, tokens=guesses.tokens, evidence=guesses.margins, odds=self.odds)
