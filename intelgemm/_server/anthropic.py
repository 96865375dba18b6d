"""Anthropic's messages, and the counting of their tokens."""

import secrets
from collections.abc import Hashable
from dataclasses import replace
from typing import Literal

import msgspec
from msgspec import Raw

from intelgemm._base import checks
from intelgemm._base.checks import Json
from intelgemm._server.bodies import AnswerBody, Fields, parsed
from intelgemm._server.dialect import Served, named_event, timings
from intelgemm._server.errors import HttpError
from intelgemm._server.items import Item, Items, Step
from intelgemm._server.turns import Turns, kind_of, text_of
from intelgemm._text.fields import given_fields
from intelgemm._text.options import Options
from intelgemm._text.prompts import Prompter
from intelgemm._text.replies import Ending, Piece
from intelgemm._text.tokenizer import require_text

_BLOCKS = {
    "system": ["text"],
    "user": ["text", "tool_result"],
    "assistant": ["text", "thinking", "redacted_thinking", "tool_use"],
}
_TOOL_FIELDS = {
    "name": "name",
    "description": "description",
    "input_schema": "parameters",
    "strict": "strict",
}
_HARMLESS_IN_A_TOOL = "type", "cache_control", "eager_input_streaming", "defer_loading"
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_ERRORS = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}
_ERRORS |= {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}


def _error(error: HttpError) -> Json:
    kind = _ERRORS.get(error.status, "invalid_request_error")
    details = {"details": {"error_code": error.code}} if error.code else {}
    return {"type": "error", "error": {"type": kind, "message": str(error), **details}}


def error_body(error: HttpError) -> bytes:
    return msgspec.json.encode(_error(error))


class _Metadata(Fields):
    user_id: str | None = None


class _ToolChoice(Fields, kw_only=True):
    type: Literal["auto", "any", "none", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _Thinking(Fields, kw_only=True):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None  # only a target, by the specification
    display: str | None = None


class _Thread(Fields, kw_only=True):
    type: Literal["create", "continue"]
    previous_message_id: str | None = None


class _Format(Fields, kw_only=True):
    type: Literal["json_schema"]
    schema: Json


class _OutputConfig(Fields):
    effort: str | None = None
    format: _Format | None = None


def _tool(name: str, given: object) -> Json:
    kind_of(name, given, ["custom"], default="custom")
    fields = given_fields(name, given, (*_TOOL_FIELDS, *_HARMLESS_IN_A_TOOL))
    function = {_TOOL_FIELDS[key]: value for key, value in fields.items() if key in _TOOL_FIELDS}
    return {"type": "function", "function": function}


def _add_message(turns: Turns, name: str, given: object) -> None:
    """Results go before a user's text, and reasoning before an assistant's."""
    message = given_fields(name, given, ("role", "content", "cache_control"))
    role = checks.choice(f"{name}.role", message.get("role"), _BLOCKS)
    content = message.get("content")
    if not isinstance(content, list):
        turns.say(role, require_text(f"{name}.content", content))
        return
    blocks: dict[str, list[Json]] = {kind: [] for kinds in _BLOCKS.values() for kind in kinds}
    for index, each in enumerate(content):
        kind, block = kind_of(f"{name}.content[{index}]", each, _BLOCKS[role])
        blocks[kind].append(block)
    for block in blocks["tool_result"]:
        text = text_of(f"a tool_result of {name}", block.get("content") or "", ["text"])
        turns.result(block.get("tool_use_id"), f"Error: {text}" if block.get("is_error") else text)
    turns.reason(
        "\n".join(
            require_text(f"the thinking of {name}", each.get("thinking")) for each in blocks["thinking"]
        )
    )
    if blocks["text"] or not (blocks["tool_result"] or blocks["tool_use"]):
        turns.say(role, text_of(f"{name}.content", blocks["text"], ["text"]))
    for block in blocks["tool_use"]:
        turns.call(block.get("id"), block.get("name"), block.get("input"))


class _MessageBody(AnswerBody, kw_only=True):
    harmless = (AnswerBody.harmless | {"inference_geo", "speed", "workspace_id"}) - {"metadata"}

    messages: list[object]
    system: str | list[object] | None = None
    max_tokens: int | None = None
    stop_sequences: list[str] | None = None
    tools: list[object] = []  # noqa: RUF012
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None
    chat_template_kwargs: Json | None = None
    metadata: _Metadata | None = None
    thread: _Thread | None = None

    def __post_init__(self) -> None:
        if (
            self.thread and self.thread.type == "continue"
        ):  # at this code, Anthropic's client sends it all again
            raise HttpError(404, "intelgemm stores no thread", "thread", "thread_not_found")
        if self.metadata and self.metadata.user_id:
            self.user = self.metadata.user_id

    def _messages(self) -> list[Json]:
        turns = Turns(joins_users=True)
        if self.system:
            turns.say("system", text_of("system", self.system, ["text"]))
        for index, message in enumerate(self.messages):
            _add_message(turns, f"messages[{index}]", message)
        return turns.messages

    def _with_tools(self, options: Options) -> Options:
        choice = self.tool_choice or _ToolChoice(type="auto")
        return replace(
            options,
            tools=[_tool(f"tools[{index}]", each) for index, each in enumerate(self.tools)],
            tool_choice=_CHOICES.get(choice.type) or {"function": {"name": choice.name}},
            parallel_tool_calls=not choice.disable_parallel_tool_use,
        )

    def chat(self, prompter: Prompter) -> tuple[list[Json], Options]:
        """A last message of the assistant is continued."""
        messages = self._messages()
        last = messages[-1] if messages else {}
        output = self.output_config or _OutputConfig()
        thinks = self.thinking.type != "disabled" if self.thinking else None
        return messages, replace(
            self._with_tools(self.options()),
            max_tokens=1 if self.max_tokens == 0 else self.max_tokens,
            stop=self.stop_sequences or self.stop,
            schema=output.format.schema if output.format else None,
            chat_template_kwargs=prompter.thinking_variables(thinks, output.effort)
            | (self.chat_template_kwargs or {}),
            continue_final_message=last.get("role") == "assistant" and "tool_calls" not in last,
        )


def count_tokens(data: bytes, served: Served) -> Json:
    body = parsed(data, _MessageBody)
    served.require_model(body.model)
    return {"input_tokens": len(served.prompter.tokens_of_chat(*body.chat(served.prompter)))}


def _block(item: Item) -> Json:
    if item.kind == "reasoning":
        return {"type": "thinking", "thinking": item.text, "signature": ""}
    if item.kind == "text":
        return {"type": "text", "text": item.text}
    return {"type": "tool_use", "id": item.call_id, "name": item.name, "input": Raw(item.text or "{}")}


def _stop(ending: Ending) -> Json:
    if ending.stop_string and ending.reason == "stop":
        return {"stop_reason": "stop_sequence", "stop_sequence": ending.stop_string}
    return {"stop_reason": _STOP_REASONS[ending.reason], "stop_sequence": None}


def _counts(ending: Ending) -> Json:
    """Here the input's tokens leave out those from the cache."""
    usage = ending.usage
    tokens = {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.answer_tokens,
    }
    return {"usage": tokens, "timings": timings(usage)}


class Message:
    """An `Exchange`."""

    keep_alive = named_event({"type": "ping"})

    def __init__(self, data: bytes, served: Served, identity: Hashable) -> None:
        body = parsed(data, _MessageBody)
        served.require_model(body.model)
        prepared = served.prompter.prepare(*body.chat(served.prompter), body.scope(identity))
        if body.max_tokens == 0:  # it only fills the cache
            prepared = replace(prepared, request=replace(prepared.request, max_tokens=0))
        self.answers = [replace(prepared, streams_calls=body.stream)]
        self.streams = body.stream
        self._items = Items()
        identifier = f"msg_{secrets.token_hex(12)}"
        self._head: Json = {
            "id": identifier,
            "type": "message",
            "role": "assistant",
            "model": served.names[0],
        }

    def first_events(self) -> bytes:
        usage = {"input_tokens": len(self.answers[0].request.prompt), "output_tokens": 0}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return named_event({"type": "message_start", "message": self._head | empty})

    def event(self, index: int, piece: Piece) -> bytes:
        is_cut_off = piece.ending is not None and piece.ending.reason == "length"
        for call in piece.calls:
            if call.state == "broken" and not is_cut_off:  # clients would run it with what they have
                raise HttpError(500, f"the model began a call that cannot be read: one of {call.name}")
        return b"".join(named_event(self._event(step)) for step in self._items.steps(piece))

    def last_events(self) -> bytes:
        ending = self._items.ending
        assert ending
        delta = {"type": "message_delta", "delta": _stop(ending)} | _counts(ending)
        return named_event(delta) + named_event({"type": "message_stop"})

    def error_event(self, error: HttpError) -> bytes:
        return named_event(_error(error))

    def keep(self, index: int, piece: Piece) -> int:
        return self._items.keep(piece)

    def whole(self) -> bytes:
        ending = self._items.ending
        assert ending
        content = {"content": list(map(_block, self._items.all))}
        return msgspec.json.encode(self._head | content | _stop(ending) | _counts(ending))

    @staticmethod
    def _event(step: Step) -> Json:
        index = step.item.index
        if step.action == "opens":
            return {"type": "content_block_start", "index": index, "content_block": _block(step.item)}
        if step.action == "grows":
            kind, key = _DELTAS[step.item.kind]
            return {"type": "content_block_delta", "index": index, "delta": {"type": kind, key: step.text}}
        return {"type": "content_block_stop", "index": index}
