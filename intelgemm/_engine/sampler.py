"""Chooses one answer's tokens from their logits. cpp/decoder/sampler.h does the work on the vocabulary."""

from collections import Counter

import numpy as np

from intelgemm._engine.requests import Sampling, Score, Token
from intelgemm._graph.runner import Logits, Runner
from intelgemm._models.generation import TokenRules


def scored(token: int, logits: Logits, count: int) -> Token:
    """The token with its log probability, and those of the `count` likeliest tokens."""
    highest = logits.max()
    total = float(highest) + float(np.log(np.exp(logits - highest).sum(dtype=np.float64)))
    count = min(count, len(logits))
    likeliest = np.argpartition(logits, -count)[-count:].tolist() if count else []
    likeliest.sort(key=lambda each: (-logits[each], each))
    top = tuple(Score(each, float(logits[each]) - total) for each in likeliest)
    return Token(token, float(logits[token]) - total, top)


class Sampler:
    """The biases apply first, then the repetition penalty, and then the other penalties."""

    def __init__(self, runner: Runner, rules: TokenRules, sampling: Sampling, prompt: list[int]) -> None:
        self._rules = rules
        self._sampling = sampling
        self._counts = Counter[int]()
        self._chosen = 0
        biases = dict(sampling.biases) | dict.fromkeys(rules.suppressed, -np.inf)
        self._biased_tokens = np.fromiter(biases, np.intp)
        self._biases = np.fromiter(biases.values(), np.float32)
        self.native = runner.network.native.new_sampler(sampling)
        if sampling.repetition_penalty != 1:
            self.native.note(prompt)

    def apply_biases_and_rules(self, logits: Logits, text: list[int]) -> None:
        if len(self._biases):
            logits[self._biased_tokens] += self._biases
        if not self._chosen:
            logits[list(self._rules.suppressed_first)] = -np.inf
        if self._chosen < self._sampling.min_tokens:
            logits[[stop for stop in self._rules.stops if 0 <= stop < len(logits)]] = -np.inf
        for *start, last in self._rules.bad_words:
            if not start or text[-len(start) :] == start:
                logits[last] = -np.inf

    def choose(self, logits: Logits, position: int) -> int:
        token = self.native.choose(logits, position)
        self._chosen += 1
        presence = self._sampling.presence_penalty
        frequency = self._sampling.frequency_penalty
        if presence or frequency:
            self._counts[token] += 1
            self.native.set_offset(token, -presence - frequency * self._counts[token])
        return token
