"""The options of one answer, under OpenAI's names. docs/text.md says what each means."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from difflib import get_close_matches
from typing import Any

from intelgemm._base import checks
from intelgemm._base.checks import Json
from intelgemm._engine.requests import Sampling, checked_sampling
from intelgemm._text.tokenizer import require_text

MAX_TOP_LOGPROBS = 20
_MAX_STOPS = 16
_MAX_STOP_LENGTH = 1024
_NO_LIMIT = 1 << 60
_FOR_CHATS = (
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "reasoning_effort",
    "chat_template_kwargs",
    "continue_final_message",
)


@dataclass(frozen=True, kw_only=True)
class Options:
    """As a user gave them, with None for the model's default. Each method checks what it reads.

    A msgspec struct would refuse numpy's scalars, and leave the value out of an error.
    """

    max_tokens: int | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None = None
    draft: int | None = None
    stop: str | Sequence[str] | None = None
    logprobs: bool | int | None = None
    top_logprobs: int | None = None
    echo: bool | None = None
    schema: Json | bool | None = None
    cache_salt: str | None = None
    tools: Sequence[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: Json | None = None
    continue_final_message: bool | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Options":
        names = [each.name for each in fields(cls)]
        for name in given.keys() - names:
            close = get_close_matches(name, names, n=1)
            hint = f"; the closest is {close[0]}" if close else ""
            raise TypeError(f"there is no option {name}{hint}")
        return cls(**given)

    def _given(self) -> Json:
        return {name: value for name, value in vars(self).items() if value is not None}

    def over(self, defaults: "Options") -> "Options":
        """These options, and the defaults for the others."""
        return Options(**defaults._given() | self._given())

    def require_no_chat_options(self) -> None:
        for name in _FOR_CHATS:
            if getattr(self, name) is not None:
                raise ValueError(f"{name} needs messages, and the prompt is a string")

    def most_tokens(self) -> int:
        if self.max_tokens is None:
            return _NO_LIMIT
        most = checks.integer("max_tokens", self.max_tokens, 0 if self.is_on("echo") else 1, _NO_LIMIT)
        checks.integer("min_tokens", self.min_tokens or 0, 0, most)
        return most

    def is_on(self, name: str) -> bool:
        """For a flag that is off by default."""
        return checks.flag(name, self._given().get(name, False))

    def sampling(self, vocab_size: int) -> Sampling:
        given = self._given()
        top_k = checks.integer("top_k", given.get("top_k", 0), -1, _NO_LIMIT)  # both 0 and -1 mean all
        names = "temperature", "top_p", "min_p", "seed", "draft", "min_tokens", "ignore_eos"
        penalties = "repetition_penalty", "presence_penalty", "frequency_penalty"
        plain = {name: given[name] for name in (*names, *penalties) if name in given}
        return checked_sampling(top_k=top_k if top_k > 0 else None, biases=self._biases(vocab_size), **plain)

    def _biases(self, vocab_size: int) -> dict[int, float]:
        checks.of_type("logit_bias", self.logit_bias, Mapping | None, "a map from tokens to numbers")
        biases = {}
        for key, bias in (self.logit_bias or {}).items():
            token = int(key) if isinstance(key, str) and key.isdecimal() else key  # JSON's keys are strings
            token = checks.integer("a token of logit_bias", token, 0, vocab_size - 1)
            biases[token] = checks.real("a value of logit_bias", bias, -100, 100)
        return biases

    def scored_alternatives(self) -> int | None:
        """How many of the likeliest tokens to score, or None if no log probabilities are wanted.

        In text completions, `logprobs` is this number.
        """
        if self.logprobs is False and self.top_logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if self.logprobs is False or (self.logprobs is None and self.top_logprobs is None):
            return None
        if self.logprobs is None or self.logprobs is True:
            return checks.integer("top_logprobs", self.top_logprobs or 0, 0, MAX_TOP_LOGPROBS)
        return checks.integer("logprobs", self.logprobs, 0, MAX_TOP_LOGPROBS)

    def stop_strings(self) -> tuple[str, ...]:
        if self.stop is None:
            return ()
        given = self.stop if isinstance(self.stop, list | tuple) else [self.stop]
        checks.integer("the number of stop strings", len(given), 0, _MAX_STOPS)
        stops = tuple(require_text("stop", stop) for stop in given)
        for stop in stops:
            checks.integer("the length of a stop string", len(stop), 1, _MAX_STOP_LENGTH)
        return stops
