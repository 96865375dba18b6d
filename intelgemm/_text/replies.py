"""From the engine's events to the pieces of an answer."""

import codecs
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from intelgemm._engine.job import Job
from intelgemm._engine.requests import Event, Failed, Finished, PromptScores, Token, Usage
from intelgemm._text.call_parts import CallCutter, CallPart
from intelgemm._text.guide import Guide
from intelgemm._text.prompts import Prepared
from intelgemm._text.reader import Reader
from intelgemm._text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token with its log probability by the model alone, before any penalty, temperature or schema."""

    token: int
    bytes: bytes
    logprob: float
    top: tuple["Logprob", ...] = ()  # the likeliest tokens in its place

    @property
    def text(self) -> str:
        return self.bytes.decode(errors="replace")


class Ending(NamedTuple):
    reason: Literal["stop", "length", "tool_calls"]
    usage: Usage
    stop_string: str | None = None
    reasoning_tokens: int = 0


class Piece(NamedTuple):
    """What one token adds. One more piece, without a token, has the ending and all that was held back.

    Any pieces with the prompt's log probabilities come first, and have nothing else.
    """

    text: str
    reasoning: str
    calls: list[CallPart]
    token: int | None = None
    logprob: Logprob | None = None
    ending: Ending | None = None
    prompt_logprobs: tuple[Logprob, ...] = ()


Listener = Callable[[Piece | Exception], None]


class Reply:
    """Turns one job's events into pieces for its listener, on the engine's thread."""

    def __init__(
        self,
        prepared: Prepared,
        tokenizer: Tokenizer,
        stops: Collection[int],
        listener: Listener,
        group: Hashable = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._stops = stops
        self._listener = listener
        self._marks = prepared.framing.marks
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        constraint = prepared.constraint
        self._guide = Guide(constraint, prepared.framing, tokenizer, stops) if constraint else None
        self._reader = self._guide.reader if self._guide else Reader(prepared.framing)
        self._calls = CallCutter(self._reader, prepared.framing, prepared.streams_calls)
        self._reasoning_tokens = 0
        self.job = Job(prepared.request, self._guide.restrict if self._guide else None, group)

    def take(self, event: Event) -> None:
        if isinstance(event, Failed):
            self._listener(event.error)
        elif isinstance(event, Token):
            self._listener(self._piece(event))
        elif isinstance(event, PromptScores):
            self._listener(Piece("", "", [], prompt_logprobs=tuple(map(self._logprob, event.tokens))))
        else:
            self._listener(self._last_piece(event))

    def _marked_text(self, token: int) -> str:
        if token in self._stops:
            return ""
        if token in self._marks.of_token:
            return self._characters.decode(b"", final=True) + self._marks.of_token[token]
        if token in self._tokenizer.silent:
            return ""
        return self._characters.decode(self._tokenizer.bytes_of(token))

    def _logprob(self, event: Token) -> Logprob:
        assert event.logprob is not None
        bytes_of = self._tokenizer.bytes_of
        top = tuple(Logprob(token, bytes_of(token), logprob) for token, logprob in event.top)
        return Logprob(event.token, bytes_of(event.token), event.logprob, top)

    def _piece(self, event: Token) -> Piece:
        if self._guide:
            self._guide.take(event.token)
        parts = self._reader.feed(self._marked_text(event.token))
        if self._reader.is_stopped or (self._guide and self._guide.is_complete):
            self.job.stop()
        self._reasoning_tokens += self._reader.is_reasoning
        logprob = None if event.logprob is None else self._logprob(event)
        return Piece(parts.text, parts.reasoning, self._calls.parts(parts), event.token, logprob)

    def _last_piece(self, event: Finished) -> Piece:
        is_cut = event.reason == "length"
        parts = self._reader.end(self._characters.decode(b"", final=True), is_cut)
        ending = Ending("length", event.usage, self._reader.stop_string, self._reasoning_tokens)
        if self._reader.is_stopped or not is_cut:
            ending = ending._replace(reason="tool_calls" if self._reader.call_count else "stop")
        return Piece(parts.text, parts.reasoning, self._calls.parts(parts), ending=ending)
