"""What the engine is asked for, and the events with which it answers."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from math import log
from secrets import randbits
from typing import Literal, NamedTuple

from intelgemm._base import checks

MAX_GUESSES = 15  # of one draft; a cache can always take so many back
_NO_TOP_K = 1 << 60


class ContextError(ValueError):
    """A prompt has more tokens than the model or its caches take. Gateways look for these words."""

    def __init__(self, limit: int, problem: str) -> None:
        super().__init__(limit, problem)

    def __str__(self) -> str:
        return "This model's maximum context length is {} tokens, so the prompt is too long: {}".format(
            *self.args
        )


@dataclass(frozen=True)
class Sampling:
    """How tokens are chosen from logits. docs/text.md says what each field means."""

    temperature: float = 0.0
    top_k: int = _NO_TOP_K
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    biases: Mapping[int, float] = field(default_factory=dict)
    draft: int | None = None  # the number of guesses, unless the engine is to choose it
    min_tokens: int = 0
    ignore_eos: bool = False

    @property
    def log_min_p(self) -> float:
        """As the native sampler takes it."""
        return log(self.min_p or 1e-100)


def checked_sampling(
    *,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float = 0.0,
    seed: int | None = None,
    repetition_penalty: float = 1.0,
    presence_penalty: float = 0.0,
    frequency_penalty: float = 0.0,
    biases: Mapping[int, float] | None = None,
    draft: int | None = None,
    min_tokens: int = 0,
    ignore_eos: bool = False,
) -> Sampling:
    """Checks a user's values, which may be numpy's scalars. Without a seed, it takes a random one."""
    return Sampling(
        temperature=checks.real("temperature", temperature, 0, 1e6),
        top_k=_NO_TOP_K if top_k is None else checks.integer("top_k", top_k, 1, _NO_TOP_K),
        top_p=1.0 if top_p is None else checks.real("top_p", top_p, 0, 1),
        min_p=checks.real("min_p", min_p, 0, 1),
        seed=randbits(64) if seed is None else checks.integer("seed", seed, 0, (1 << 64) - 1),
        repetition_penalty=checks.real("repetition_penalty", repetition_penalty, 1e-6, 1e6),
        presence_penalty=checks.real("presence_penalty", presence_penalty, -2, 2),
        frequency_penalty=checks.real("frequency_penalty", frequency_penalty, -2, 2),
        biases=biases or {},
        draft=None if draft is None else checks.integer("draft", draft, 0, MAX_GUESSES),
        min_tokens=checks.integer("min_tokens", min_tokens, 0, 1 << 60),
        ignore_eos=checks.flag("ignore_eos", ignore_eos),
    )


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    top_logprobs: int | None = None  # how many of the likeliest tokens to score beside each chosen one
    scope: Hashable = None  # prefixes are shared only within one
    scores_prompt: bool = False


class Score(NamedTuple):
    token: int
    logprob: float


class Token(NamedTuple):
    """The answer's next token. Its scores are the model's own, before any option."""

    token: int
    logprob: float | None = None
    top: tuple[Score, ...] = ()


class PromptScores(NamedTuple):
    """The prompt's next tokens, from its second on."""

    tokens: list[Token]


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int  # of the prompt, which needed no prefill
    answer_tokens: int
    passes: int  # over the weights, that gave those tokens
    guesses: int  # that those passes checked
    queue_seconds: float  # until its prompt's turn came
    prompt_seconds: float  # from then to the first token
    answer_seconds: float  # from the first token to the last

    @property
    def first_token_seconds(self) -> float:
        return self.queue_seconds + self.prompt_seconds

    @property
    def kept_guesses(self) -> int:
        return max(self.answer_tokens - self.passes, 0)


class Finished(NamedTuple):
    reason: Literal["stop", "length"]
    usage: Usage


class Failed(NamedTuple):
    error: Exception


Event = PromptScores | Token | Finished | Failed  # in this order, and only one of the last two
