"""What every drafter takes and gives."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from intelgemm import _core
from intelgemm._engine.drafts.matcher import Matcher
from intelgemm._engine.drafts.odds import Draft
from intelgemm._graph.cache import Cache


class Answering(Protocol):
    """A job, as drafters see it. They see no other job's text."""

    tokens: list[int]
    cache: Cache | None
    matcher: Matcher
    uses_drafter: bool

    @property
    def native_sampler(self) -> _core.Sampler | None: ...


class Ask(NamedTuple):
    job: Answering
    # Guess k is wanted only if those before it are all right with at least chance k.
    least_chances: Sequence[float]
    most_tokens: int = 1 << 60  # that a drafter which lags may read now. With fewer, no guess is wanted


class Guessed(NamedTuple):
    drafts: Sequence[Draft | None]  # one for each ask, if it has any guess
    first_rows: int = 0  # that a network ran in its first round


class Drafter(Protocol):
    def guess(self, asks: Sequence[Ask]) -> Guessed:
        """Nothing that it does may change an answer, or fail one."""
