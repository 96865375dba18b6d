"""One request while it runs: from each step's logits to the next piece of its answer."""

import codecs
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from secrets import token_hex
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from intelgemm._decoder.cache import Cache
from intelgemm._decoder.decoder import Decoder, Logits
from intelgemm._decoder.generation import Drafter
from intelgemm._text.choosing import Chooser, Logprob, logprob_of
from intelgemm._text.requests import Request
from intelgemm._text.splitting import Splitter
from intelgemm._text.tokenizer import Tokenizer


@dataclass
class Answer:
    """`tokens` include the one at which the model stopped. `logprobs` has an entry for each."""

    text: str = ""
    tokens: list[int] = field(default_factory=list)
    finish_reason: str | None = None  # "stop", "length" or "tool_calls"
    logprobs: list[Logprob] | None = None
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # in OpenAI's form
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt, which did not have to be read again


class Piece(NamedTuple):
    """What one token adds."""

    text: str
    reasoning: str
    logprob: Logprob | None
    is_last: bool


Listener = Callable[[Piece | Exception], None]


class Job:
    """Only the scheduler's thread uses it, until it has given its last piece. Anyone may cancel it."""

    cache: Cache | None = None
    is_cancelled = is_done = False

    def __init__(self, request: Request, net: Decoder, tokenizer: Tokenizer, listener: Listener) -> None:
        self._request, self._net, self._tokenizer, self._listener = request, net, tokenizer, listener
        self.tokens = request.prompt.copy()  # with those of the answer so far
        self.answer = Answer(prompt_tokens=len(self.tokens))
        self.answer.logprobs = None if request.choosing.top_logprobs is None else []
        self.times = [perf_counter()]  # when it was made, and when it got its first and last token
        self.passes = 0
        own = request.constraint.copy() if request.constraint else None
        self._lazy = own if own and own.is_lazy else None
        self._constraint = None if self._lazy else own
        self._splitter = Splitter(request.framing, bool(self._constraint))
        self._frames = request.framing.frames()
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._chooser: Chooser | None = None
        self._drafter, self._draft = Drafter(), request.choosing.sampling.draft
        self._drafter.note(self.tokens if self._draft else [])

    def guesses(self) -> list[int]:
        most = min(self._draft, self._request.max_tokens - len(self.answer.tokens) - 1)
        return self._drafter.guess(most) if most > 0 else []

    def fail(self, error: Exception) -> None:
        self.is_done = True
        self._listener(error)

    def _choose(self, logits: Logits) -> tuple[int, bool]:
        """The token, and whether the answer ends with it."""
        self._chooser = self._chooser or Chooser(self._net, self._request.choosing, self._request.prompt)
        if self._lazy and (begun := self._splitter.calls_so_far):
            self._constraint, self._lazy = self._lazy if self._lazy.wake(begun) else None, None
        stops, constraint = self._net._stop_tokens, self._constraint
        if constraint and self._splitter.part == "reasoning":
            logits[[stop for stop in stops if 0 <= stop < len(logits)]], constraint = -np.inf, None
        if constraint:
            constraint.mask(logits)
        token = self._chooser.choose(logits)
        return token, token in stops or bool(constraint and constraint.take(token))

    def _text_of(self, token: int) -> bytes:
        data = self._tokenizer.bytes_of(token)
        is_silent = token in self._tokenizer.silent and data.decode() not in self._frames
        return b"" if is_silent or token in self._net._stop_tokens else data

    def take(self, logits: Logits) -> int:
        """Chooses the next token, and tells the listener."""
        answer, count, logprob = self.answer, self._request.choosing.top_logprobs, None
        token, stops = self._choose(logits if count is None else logits.copy())
        self.tokens.append(token)
        answer.tokens.append(token)
        self._drafter.note([token] if self._draft else [])
        self.times[2:] = [perf_counter()]
        if count is not None and answer.logprobs is not None:
            answer.logprobs.append(logprob := logprob_of(token, logits, count, self._tokenizer))
        is_last = stops or len(answer.tokens) == self._request.max_tokens
        new = self._splitter.feed(self._characters.decode(self._text_of(token), is_last), is_last)
        stops |= self._splitter.part == "stopped"
        if stops or is_last:
            new["text"] += self._finish(stops)
        answer.text += new["text"]
        answer.reasoning = (answer.reasoning or "") + new["reasoning"] or None
        self._listener(Piece(new["text"], new["reasoning"], logprob, self.is_done))
        return token

    def _finish(self, stops: bool) -> str:
        calls, text = self._splitter.end()
        for name, arguments in calls:
            function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
            # Mistral's templates take only ids of nine letters and digits.
            self.answer.tool_calls.append({"id": token_hex(5)[:9], "type": "function", "function": function})
        self.answer.finish_reason = "length" if not stops else "tool_calls" if calls else "stop"
        self.is_done = True
        return text
