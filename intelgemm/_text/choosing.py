"""The options that decide a request's tokens, and the choice of each one from its logits."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from intelgemm._base import checks
from intelgemm._decoder.decoder import Decoder, Logits
from intelgemm._decoder.generation import Sampling
from intelgemm._text.tokenizer import Tokenizer

_SAMPLING = "temperature", "top_p", "min_p", "seed", "repetition_penalty", "draft"
MAX_TOP_LOGPROBS = 20


@dataclass(frozen=True)
class Logprob:
    """A token with its log probability by the model alone, before any penalty, temperature or schema."""

    token: int
    bytes: bytes
    logprob: float
    top: tuple["Logprob", ...] = ()  # the likeliest tokens in its place

    @property
    def text(self) -> str:
        return self.bytes.decode(errors="replace")


def logprob_of(token: int, logits: Logits, count: int, tokenizer: Tokenizer) -> Logprob:
    top = logits.max()
    total = float(top) + float(np.log(np.exp(logits - top).sum(dtype=np.float64)))

    def one(each: int, *others: Logprob) -> Logprob:
        return Logprob(each, tokenizer.bytes_of(each), float(logits[each]) - total, others)

    count = min(count, len(logits))
    best = np.argpartition(logits, -count)[-count:].tolist() if count else []
    return one(token, *map(one, sorted(best, key=lambda each: (-logits[each], each))))


def _biases(given: Any, vocab_size: int) -> dict[int, float]:
    if not isinstance(given, Mapping):
        raise TypeError(f"logit_bias must map tokens to numbers, got {type(given).__name__}")
    biases = {}
    for key, bias in given.items():
        token = int(key) if isinstance(key, str) and key.isdecimal() else key  # JSON's keys are strings
        token = checks.integer("a token of logit_bias", token, 0, vocab_size - 1)
        biases[token] = checks.real("a value of logit_bias", bias, -100, 100)
    return biases


class Choosing:
    """Checked options. docs/text.md says what each means."""

    def __init__(self, options: Mapping[str, Any], vocab_size: int) -> None:
        get = options.get
        top_k = checks.integer("top_k", get("top_k", 0), -1, 1 << 60)
        own = {name: options[name] for name in _SAMPLING if name in options}
        self.sampling = Sampling(top_k=top_k if top_k > 0 else None, **own)
        self.presence = checks.real("presence_penalty", get("presence_penalty", 0), -2, 2)
        self.frequency = checks.real("frequency_penalty", get("frequency_penalty", 0), -2, 2)
        self.biases = _biases(get("logit_bias", {}), vocab_size)
        # As in OpenAI's chat, or as in its older completions, where it is the number of the likeliest.
        wanted = get("logprobs", "top_logprobs" in options)
        if wanted is False and get("top_logprobs"):
            raise ValueError("top_logprobs needs logprobs to be true")
        name = "top_logprobs" if isinstance(wanted, bool) else "logprobs"
        count = get(name, 0)
        self.top_logprobs = None if wanted is False else checks.integer(name, count, 0, MAX_TOP_LOGPROBS)


class Chooser:
    """Of one answer."""

    def __init__(self, net: Decoder, choosing: Choosing, prompt: list[int]) -> None:
        self._choosing, self._counts, self._offsets = choosing, Counter[int](), dict(choosing.biases)
        self._sampler = net._network.native.new_sampler(choosing.sampling)
        self._sampler.note(prompt if choosing.sampling.repetition_penalty != 1 else [])

    def choose(self, logits: Logits) -> int:
        """It changes the logits."""
        own = self._choosing
        if self._offsets:
            logits[np.fromiter(self._offsets, np.intp)] += np.fromiter(self._offsets.values(), np.float32)
        token = self._sampler.choose(logits)
        if own.presence or own.frequency:
            self._counts[token] += 1
            penalty = own.frequency * self._counts[token]
            self._offsets[token] = own.biases.get(token, 0) - own.presence - penalty
        return token
