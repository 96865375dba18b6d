"""What OpenAI's chat completions and text completions share in their replies."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

import msgspec

from intelgemm._base import checks
from intelgemm._base.checks import Json
from intelgemm._engine.requests import Usage
from intelgemm._server.dialect import COMMENT, OBJECT_BYTES, Served, timings
from intelgemm._server.errors import HttpError
from intelgemm._server.openai.bodies import CompletionBody
from intelgemm._text.call_parts import CallPart
from intelgemm._text.options import Options
from intelgemm._text.replies import Logprob, Piece

_MAX_CHOICES = 16

Encoded = TypeVar("Encoded")  # a log probability in a dialect's form


def error_body(error: HttpError) -> bytes:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    fields = {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    return msgspec.json.encode({"error": fields})


def _event(data: bytes) -> bytes:
    return b"data: " + data + b"\n\n"


@dataclass
class Choice(Generic[Encoded]):
    """What has come of one answer, or of one piece of it."""

    texts: list[str] = field(default_factory=list)
    reasonings: list[str] = field(default_factory=list)
    calls: list[CallPart] = field(default_factory=list)
    # They are encoded as they come, so that a long reply stalls nobody.
    logprobs: list[Encoded] = field(default_factory=list)
    reason: str | None = None


class Completion(ABC, Generic[Encoded]):
    """An `Exchange` with `n` answers to each of its prompts. A subclass gives the form of an answer."""

    _id_prefix: str
    _whole_object: str
    _chunk_object: str
    keep_alive = COMMENT

    def __init__(
        self,
        body: CompletionBody,
        prompts: Sequence[object],
        options: Options,
        served: Served,
        identity: Hashable,
    ) -> None:
        served.require_model(body.model)
        self._n = checks.integer("n", body.n, 1, _MAX_CHOICES)
        checks.integer("n times the number of prompts", self._n * len(prompts), 1, _MAX_CHOICES)
        prepared = [served.prompter.prepare(prompt, options, body.scope(identity)) for prompt in prompts]
        prepared = [replace(each, streams_calls=body.stream) for each in prepared]
        self.answers = [each.sibling(index) for each in prepared for index in range(self._n)]
        self.streams = body.stream
        self._streams_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._counts_in_each_chunk = bool(body.stream_options and body.stream_options.continuous_usage_stats)
        self._answer_tokens = 0
        self._has_logprobs = prepared[0].request.top_logprobs is not None
        identifier = f"{self._id_prefix}-{secrets.token_hex(12)}"
        self._head = {"id": identifier, "created": int(time.time()), "model": served.names[0]}
        self._choices: list[Choice[Encoded]] = [Choice() for _ in self.answers]
        self._usages: dict[int, Usage] = {}

    @abstractmethod
    def _encoded_logprob(self, index: int, logprob: Logprob) -> tuple[Encoded, int]:
        """The next log probability of an answer, and the bytes that it takes."""

    @abstractmethod
    def _logprobs(self, encoded: list[Encoded]) -> Json:
        """A choice's field `logprobs`."""

    @abstractmethod
    def _content(self, index: int, choice: Choice[Encoded]) -> Json:
        """The fields of a choice that hold what it says."""

    def first_events(self) -> bytes:
        return b""  # a load tool would take any chunk for the first token

    def event(self, index: int, piece: Piece) -> bytes:
        choice: Choice[Encoded] = Choice()
        self._add(choice, index, piece)
        more = {"timings": timings(piece.ending.usage)} if piece.ending else {}
        if self._counts_in_each_chunk:
            more["usage"] = self._usage()
        return self._chunk([self._choice(index, choice)], more)

    def last_events(self) -> bytes:
        usage = self._chunk([], {"usage": self._usage()}) if self._streams_usage else b""
        return usage + _event(b"[DONE]")

    def error_event(self, error: HttpError) -> bytes:
        return _event(error_body(error))

    def keep(self, index: int, piece: Piece) -> int:
        return self._add(self._choices[index], index, piece)

    def whole(self) -> bytes:
        choices = [self._choice(index, choice) for index, choice in enumerate(self._choices)]
        reply = {"object": self._whole_object, "choices": choices, "usage": self._usage()}
        return msgspec.json.encode(self._head | reply | {"timings": timings(self._usages[0])})

    def _add(self, choice: Choice[Encoded], index: int, piece: Piece) -> int:
        """Adds a piece to a choice. Returns about how many bytes that takes."""
        size = len(piece.text) + len(piece.reasoning) + OBJECT_BYTES
        if piece.text:
            choice.texts.append(piece.text)
        if piece.reasoning:
            choice.reasonings.append(piece.reasoning)
        choice.calls += piece.calls
        self._answer_tokens += piece.token is not None
        if piece.logprob:
            encoded, encoded_size = self._encoded_logprob(index, piece.logprob)
            choice.logprobs.append(encoded)
            size += encoded_size
        if piece.ending:
            choice.reason = piece.ending.reason
            self._usages[index] = piece.ending.usage
        return size

    def _choice(self, index: int, choice: Choice[Encoded]) -> Json:
        has_logprobs = bool(choice.logprobs) if self.streams else self._has_logprobs
        logprobs = self._logprobs(choice.logprobs) if has_logprobs else None
        fields: Json = {"index": index, "logprobs": logprobs, "finish_reason": choice.reason}
        return fields | self._content(index, choice)

    def _usage(self) -> Json:
        """Each prompt counts once, by its first answer."""
        prompt_tokens = sum(len(each.request.prompt) for each in self.answers[:: self._n])
        cached = sum(usage.cached_tokens for index, usage in self._usages.items() if index % self._n == 0)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._answer_tokens,
            "total_tokens": prompt_tokens + self._answer_tokens,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _chunk(self, choices: list[Json], more: Json) -> bytes:
        chunk: Json = self._head | {"object": self._chunk_object, "choices": choices}
        if self._streams_usage:
            chunk["usage"] = None
        return _event(msgspec.json.encode(chunk | more))
