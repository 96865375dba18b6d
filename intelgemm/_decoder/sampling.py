"""Chooses the next token. The team waits meanwhile, so nothing here sorts a whole vocabulary."""

from collections.abc import Iterable

import numpy as np

from intelgemm._base import checks
from intelgemm._layers.dtypes import Array

_MAX_DRAFT = 15


class Sampler:
    """The arguments are those of `Decoder.generate`. They apply in transformers' order."""

    def __init__(
        self,
        temperature: float,
        top_k: int | None,
        top_p: float | None,
        seed: int | None,
        repetition_penalty: float,
    ) -> None:
        self._temperature = checks.real("temperature", temperature, 0, 1e6)
        self._top_k = None if top_k is None else checks.integer("top_k", top_k, 1, 1 << 60)
        self._top_p = 1.0 if top_p is None else checks.real("top_p", top_p, 0, 1)
        self._penalty = checks.real("repetition_penalty", repetition_penalty, 1e-6, 1e6)
        self._random = np.random.default_rng(
            None if seed is None else checks.integer("seed", seed, 0, (1 << 64) - 1)
        )
        self._seen: set[int] = set()
        self._seen_array = np.empty(0, np.intp)

    @property
    def is_greedy(self) -> bool:
        return self._temperature == 0

    def checked_draft(self, draft: int) -> int:
        if (draft := checks.integer("draft", draft, 0, _MAX_DRAFT)) and not self.is_greedy:
            raise ValueError(f"draft needs a temperature of 0, got {self._temperature}")
        return draft

    def note(self, tokens: Iterable[int]) -> None:
        """Tokens that the repetition penalty applies to from now on."""
        if self._penalty != 1 and (new := set(tokens) - self._seen):
            self._seen |= new
            self._seen_array = np.append(self._seen_array, list(new))

    def choose(self, logits: Array) -> int:
        """It may change the logits."""
        if self._seen:
            seen = logits[self._seen_array]
            logits[self._seen_array] = np.where(seen < 0, seen * self._penalty, seen / self._penalty)
        token = int(logits.argmax()) if self.is_greedy else self._draw(logits)
        self.note([token])
        return token

    def _draw(self, logits: Array) -> int:
        tokens = np.arange(len(logits))
        if self._top_k and self._top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -self._top_k)[-self._top_k])
            logits = logits[tokens]
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((logits - logits.max()) / np.float32(max(self._temperature, 1e-30)))
        if self._top_p < 1:
            total = float(weights.sum())
            # All the tokens below this bound together weigh less than top_p leaves out.
            likely = np.flatnonzero(weights >= min(total * (1 - self._top_p) / len(weights), 1))
            likely = likely[np.argsort(-weights[likely], kind="stable")]
            likely = likely[: weights[likely].cumsum(dtype=np.float64).searchsorted(total * self._top_p) + 1]
            tokens, weights = tokens[likely], weights[likely]
        ends = weights.cumsum(dtype=np.float64)
        return int(tokens[ends.searchsorted(self._random.random() * ends[-1], side="right")])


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
