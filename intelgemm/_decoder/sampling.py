"""The settings by which the team chooses the next token, and guesses at the tokens after it."""

import secrets
from collections.abc import Iterable
from math import log

from intelgemm._base import checks

_MAX_DRAFT, _MAX_TOP_K = 15, 1 << 60


class Sampling:
    """The arguments are those of `Decoder.generate`. cpp/decoder/sampler.h applies them."""

    def __init__(
        self,
        temperature: float,
        top_k: int | None,
        top_p: float | None,
        seed: int | None,
        repetition_penalty: float,
        min_p: float = 0.0,
    ) -> None:
        self.temperature = checks.real("temperature", temperature, 0, 1e6)
        self.top_k = _MAX_TOP_K if top_k is None else checks.integer("top_k", top_k, 1, _MAX_TOP_K)
        self.top_p = 1.0 if top_p is None else checks.real("top_p", top_p, 0, 1)
        self.repetition_penalty = checks.real("repetition_penalty", repetition_penalty, 1e-6, 1e6)
        self.log_min_p = log(checks.real("min_p", min_p, 0, 1) or 1e-100)
        self.seed = secrets.randbits(64) if seed is None else checks.integer("seed", seed, 0, (1 << 64) - 1)

    def checked_draft(self, draft: int) -> int:
        if (draft := checks.integer("draft", draft, 0, _MAX_DRAFT)) and self.temperature != 0:
            raise ValueError(f"draft needs a temperature of 0, got {self.temperature}")
        return draft


class Drafter:
    """Guesses that the text goes on as it did the last time that its latest few tokens appeared."""

    _LENGTHS = (3, 2)

    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._next_after: dict[tuple[int, ...], int] = {}  # the position that followed each run of tokens

    def note(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            for length in self._LENGTHS:
                self._next_after[tuple(self._tokens[-length:])] = len(self._tokens)
            self._tokens.append(token)

    def guess(self, most: int) -> list[int]:
        for length in self._LENGTHS:
            if start := self._next_after.get(tuple(self._tokens[-length:])):
                return (self._tokens[start : start + most] * most)[:most]  # a loop goes round again
        return []
