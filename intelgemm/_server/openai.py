"""OpenAI's chat completions and text completions."""

import hashlib
import re
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from intelgemm._base import checks
from intelgemm._base.checks import Json
from intelgemm._engine.requests import Usage
from intelgemm._server.dialect import Served
from intelgemm._server.errors import HttpError
from intelgemm._text.llm import in_openais_form
from intelgemm._text.options import Options
from intelgemm._text.replies import Logprob, Piece

MAX_CHOICES = 16
_LEAST_LOGPROB = -9999.0
_BYTES_A_PIECE = 64  # that Python takes beside its text
# These change no answer.
_HARMLESS = {
    "metadata",
    "store",
    "service_tier",
    "prediction",
    "prompt_cache_options",
    "prompt_cache_retention",
}
# These change none while they have these values.
_NEUTRAL = {"echo": False, "best_of": 1, "suffix": "", "modalities": ["text"], "verbosity": "medium"}


class _Fields(Struct, kw_only=True, forbid_unknown_fields=True):
    """A field that we do not know may change the answer."""


class _StreamOptions(_Fields):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class _JsonSchema(_Fields):
    name: str | None = None
    description: str | None = None
    schema: Json | bool | None = None
    strict: bool | None = None


class _ResponseFormat(_Fields, kw_only=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None

    def schema(self) -> Json | bool | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.json_schema is None:
            raise ValueError("response_format.json_schema must be given")
        return {} if self.json_schema.schema is None else self.json_schema.schema


class _Body(_Fields, kw_only=True):
    model: str | None = None
    n: int = 1
    stream: bool = False
    stream_options: _StreamOptions | None = None
    response_format: _ResponseFormat | None = None
    max_tokens: int | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    draft: int | None = None
    stop: str | list[str] | None = None
    logprobs: bool | int | None = None
    top_logprobs: int | None = None
    # Prefixes are shared only among requests that agree on all of these.
    cache_salt: str | None = None
    prompt_cache_key: str | None = None
    user: str | None = None
    safety_identifier: str | None = None

    def scope(self, identity: Hashable) -> Hashable:
        names = self.cache_salt, self.prompt_cache_key, self.user, self.safety_identifier
        return identity, hashlib.sha256(msgspec.json.encode(names)).digest()

    def options(self, max_tokens: int | None, **more: Any) -> Options:
        seed = (
            None
            if self.seed is None
            else checks.integer("seed", self.seed, -1 << 63, (1 << 64) - 1) % (1 << 64)
        )
        return Options(
            max_tokens=max_tokens,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            seed=seed,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self.logit_bias,
            draft=self.draft,
            stop=self.stop,
            logprobs=self.logprobs,
            top_logprobs=self.top_logprobs,
            schema=self.response_format.schema() if self.response_format else None,
            **more,
        )


class _ChatBody(_Body, kw_only=True):
    messages: list[Json]
    max_completion_tokens: int | None = None
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: Json | None = None


class _TextBody(_Body, kw_only=True):
    prompt: Any

    def prompts(self) -> list[Any]:
        """One text or list of tokens, or several."""
        given = self.prompt
        prompts = given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]
        for prompt in prompts:
            if not (
                isinstance(prompt, str) or (isinstance(prompt, list) and prompt and type(prompt[0]) is int)
            ):
                raise TypeError("prompt must be a string or a list of tokens, or a list of those")
        return prompts


_BodyT = TypeVar("_BodyT", bound=_Body)


def _parsed(data: bytes, kind: type[_BodyT]) -> _BodyT:
    try:
        given = msgspec.json.decode(data)
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise ValueError(f"the body is not valid JSON: {error}") from None
    checks.of_type("the body", given, dict, "a JSON object")
    fields = {name: value for name, value in given.items() if value not in (None, _NEUTRAL.get(name))}
    fields = {name: value for name, value in fields.items() if name not in _HARMLESS}
    for name in fields:
        if name not in kind.__struct_fields__:
            raise HttpError(
                400, f"intelgemm does not apply the field {name:.60}", name[:60], "unsupported_parameter"
            )
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        named = re.search(r"`\$\.(\w+)|field `(\w+)`$", str(error))
        raise HttpError(400, f"{error!s:.500}", named and (named[1] or named[2])) from None


def error_body(error: HttpError) -> bytes:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    message = str(error).encode(errors="backslashreplace").decode()
    return msgspec.json.encode(
        {"error": {"message": message, "type": kind, "param": error.param, "code": error.code}}
    )


def _event(data: bytes) -> bytes:
    return b"data: " + data + b"\n\n"


@dataclass
class _Choice:
    """What has come of one answer, or of one piece of it."""

    texts: list[str] = field(default_factory=list)
    reasonings: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    logprobs: list[Any] = field(
        default_factory=list
    )  # encoded as they come, so that a long reply stalls nobody
    reason: str | None = None


class _Exchange(ABC):
    _id_prefix: str
    _whole_object: str
    _chunk_object: str

    def __init__(
        self, body: _Body, prompts: list[Any], options: Options, served: Served, identity: Hashable
    ) -> None:
        served.require_model(body.model)
        self._n = checks.integer("n", body.n, 1, MAX_CHOICES)
        checks.integer("n times the number of prompts", self._n * len(prompts), 1, MAX_CHOICES)
        prepared = [served.prompter.prepare(prompt, options, body.scope(identity)) for prompt in prompts]
        self.answers = [each.sibling(index) for each in prepared for index in range(self._n)]
        self.streams = body.stream
        self._streams_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._has_logprobs = prepared[0].request.top_logprobs is not None
        identifier = f"{self._id_prefix}-{secrets.token_hex(12)}"
        self._head = {"id": identifier, "created": int(time.time()), "model": served.names[0]}
        self._choices = [_Choice() for _ in self.answers]
        self._usages: dict[int, Usage] = {}

    @abstractmethod
    def _encoded_logprob(self, index: int, logprob: Logprob) -> tuple[Any, int]:
        """With its size."""

    @abstractmethod
    def _logprobs(self, encoded: list[Any]) -> Json: ...

    @abstractmethod
    def _content(self, index: int, choice: _Choice) -> Json: ...

    def _add(self, choice: _Choice, index: int, piece: Piece) -> int:
        size = len(piece.text) + len(piece.reasoning) + _BYTES_A_PIECE
        if piece.text:
            choice.texts.append(piece.text)
        if piece.reasoning:
            choice.reasonings.append(piece.reasoning)
        choice.calls += map(in_openais_form, piece.calls)
        if piece.logprob:
            encoded, encoded_size = self._encoded_logprob(index, piece.logprob)
            choice.logprobs.append(encoded)
            size += encoded_size
        if piece.ending:
            choice.reason, self._usages[index] = piece.ending
        return size

    def _choice(self, index: int, choice: _Choice) -> Json:
        has_logprobs = choice.logprobs if self.streams else self._has_logprobs
        logprobs = self._logprobs(choice.logprobs) if has_logprobs else None
        return {"index": index, "logprobs": logprobs, "finish_reason": choice.reason} | self._content(
            index, choice
        )

    def _usage(self) -> Json:
        firsts = [self._usages[index] for index in range(0, len(self.answers), self._n)]
        prompt = sum(usage.prompt_tokens for usage in firsts)
        new = sum(usage.answer_tokens for usage in self._usages.values())
        details = {"cached_tokens": sum(usage.cached_tokens for usage in firsts)}
        counts = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
        return counts | {"prompt_tokens_details": details}

    def _chunk(self, choices: list[Json], usage: Json | None = None) -> bytes:
        counts = {"usage": usage} if self._streams_usage else {}
        return _event(
            msgspec.json.encode(self._head | {"object": self._chunk_object, "choices": choices} | counts)
        )

    def event(self, index: int, piece: Piece) -> bytes:
        choice = _Choice()
        self._add(choice, index, piece)
        return self._chunk([self._choice(index, choice)])

    def last_events(self) -> bytes:
        return (self._chunk([], self._usage()) if self._streams_usage else b"") + _event(b"[DONE]")

    def error_event(self, error: HttpError) -> bytes:
        return _event(error_body(error))

    def keep(self, index: int, piece: Piece) -> int:
        return self._add(self._choices[index], index, piece)

    def whole(self) -> bytes:
        choices = [self._choice(index, choice) for index, choice in enumerate(self._choices)]
        reply = {"object": self._whole_object, "choices": choices, "usage": self._usage()}
        return msgspec.json.encode(self._head | reply)


def _chat_entry(logprob: Logprob) -> Json:
    return {
        "token": logprob.text,
        "logprob": max(logprob.logprob, _LEAST_LOGPROB),
        "bytes": list(logprob.bytes),
    }


class Chat(_Exchange):
    _id_prefix = "chatcmpl"
    _whole_object = "chat.completion"
    _chunk_object = "chat.completion.chunk"

    def __init__(self, data: bytes, served: Served, identity: Hashable) -> None:
        body = _parsed(data, _ChatBody)
        options = body.options(
            body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
            tools=body.tools,
            tool_choice=body.tool_choice,
            parallel_tool_calls=body.parallel_tool_calls,
            reasoning_effort=body.reasoning_effort,
            chat_template_kwargs=body.chat_template_kwargs,
        )
        super().__init__(body, [body.messages], options, served, identity)
        self._calls_sent: dict[int, int] = {}  # for each answer whose stream has begun

    def _encoded_logprob(self, index: int, logprob: Logprob) -> tuple[Any, int]:
        encoded = msgspec.json.encode(
            _chat_entry(logprob) | {"top_logprobs": list(map(_chat_entry, logprob.top))}
        )
        return Raw(encoded), len(encoded)

    def _logprobs(self, encoded: list[Any]) -> Json:
        return {"content": encoded, "refusal": None}

    def _content(self, index: int, choice: _Choice) -> Json:
        text, reasoning = "".join(choice.texts), "".join(choice.reasonings)
        # Clients differ in their name for it.
        message: Json = {"reasoning": reasoning, "reasoning_content": reasoning} if reasoning else {}
        if not self.streams:
            message |= {"role": "assistant", "content": text, "refusal": None}
            return {
                "message": message
                | ({"content": text or None, "tool_calls": choice.calls} if choice.calls else {})
            }
        if index not in self._calls_sent:
            message |= {"role": "assistant", "content": ""}
        if text:
            message["content"] = text
        sent = self._calls_sent.get(index, 0)
        if choice.calls:
            message["tool_calls"] = [call | {"index": place} for place, call in enumerate(choice.calls, sent)]
        self._calls_sent[index] = sent + len(choice.calls)
        return {"delta": message}


class Text(_Exchange):
    _id_prefix = "cmpl"
    _whole_object = _chunk_object = "text_completion"
    _DEFAULT_MAX_TOKENS = 16

    def __init__(self, data: bytes, served: Served, identity: Hashable) -> None:
        body = _parsed(data, _TextBody)
        options = body.options(self._DEFAULT_MAX_TOKENS if body.max_tokens is None else body.max_tokens)
        super().__init__(body, body.prompts(), options, served, identity)
        self._offsets = [0] * len(self.answers)

    def _encoded_logprob(self, index: int, logprob: Logprob) -> tuple[Any, int]:
        offset = self._offsets[index]
        self._offsets[index] += len(logprob.text)
        top = msgspec.json.encode({each.text: each.logprob for each in (*logprob.top, logprob)})
        return (logprob.text, logprob.logprob, Raw(top), offset), len(top) + 4 * _BYTES_A_PIECE

    def _logprobs(self, encoded: list[Any]) -> Json:
        names = "tokens", "token_logprobs", "top_logprobs", "text_offset"
        return {name: [entry[place] for entry in encoded] for place, name in enumerate(names)}

    def _content(self, index: int, choice: _Choice) -> Json:
        return {"text": "".join(choice.texts)}
