"""OpenAI's responses. Nothing is stored, so each request brings the whole conversation."""

import secrets
import time
from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import count
from typing import Literal

import msgspec

from intelgemm._base.checks import Json
from intelgemm._server.bodies import AnswerBody, Fields, parsed, unsupported
from intelgemm._server.dialect import COMMENT, Served, named_event, timings
from intelgemm._server.errors import HttpError
from intelgemm._server.items import Item, Items, Step
from intelgemm._server.openai.bodies import HARMLESS, JsonSchema, schema_for
from intelgemm._server.turns import Turns, kind_of, text_of
from intelgemm._text.fields import given_fields
from intelgemm._text.options import Options
from intelgemm._text.replies import Ending, Piece

_TEXTS = ["input_text", "output_text", "text"]
_ITEMS = ["message", "reasoning", "function_call", "function_call_output"]
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_STATUSES = {"open": "in_progress", "whole": "completed", "broken": "incomplete"}
_STATELESS = ", since it stores nothing. Send the whole conversation as the input"


class _Format(JsonSchema, kw_only=True):
    type: Literal["text", "json_object", "json_schema"]


class _Text(Fields):
    format: _Format | None = None
    verbosity: Literal["medium"] | None = None


class _Reasoning(Fields):
    effort: str | None = None
    # The reasoning itself is given, and never a summary.
    summary: object = None
    generate_summary: object = None
    context: Literal["auto"] | None = None


def _tool(name: str, given: object) -> Json:
    kind_of(name, given, ["function"])
    known = "type", "name", "description", "parameters", "strict", "defer_loading", "output_schema"
    fields = given_fields(name, given, known)
    return {"type": "function", "function": {key: fields[key] for key in fields if key in known[1:5]}}


class _ResponseBody(AnswerBody, kw_only=True):
    # `max_tool_calls` is for OpenAI's own tools. With `truncation`, too long a prompt is still refused.
    harmless = HARMLESS | {"stream_options", "client_metadata", "max_tool_calls", "truncation"}
    neutral = {**AnswerBody.neutral, "background": False, "top_logprobs": 0}  # noqa: RUF012

    input: str | list[object] = ""
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[Json] = []  # noqa: RUF012
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: _Text | None = None
    reasoning: _Reasoning | None = None
    chat_template_kwargs: Json | None = None
    include: list[str] = []  # noqa: RUF012
    previous_response_id: object = None
    conversation: object = None

    def __post_init__(self) -> None:
        for name in ("previous_response_id", "conversation"):
            if getattr(self, name):
                raise unsupported(name, _STATELESS)
        if "message.output_text.logprobs" in self.include:
            raise unsupported("include", " for log probabilities, which chat completions give")
        if not (self.input or self.instructions):
            raise HttpError(400, "input must be given", "input")

    def messages(self) -> list[Json]:
        turns = Turns()
        if self.instructions:
            turns.say("system", self.instructions)
        if isinstance(self.input, str):
            turns.say("user", self.input)
            return turns.messages
        for index, given in enumerate(self.input):
            name = f"input[{index}]"
            kind, item = kind_of(name, given, _ITEMS, default="message")
            if kind == "message":
                turns.say(item.get("role"), text_of(f"{name}.content", item.get("content"), _TEXTS))
            elif kind == "reasoning":
                parts = item.get("content") or item.get("summary") or ""
                turns.reason(text_of(f"{name}.content", parts, ["reasoning_text", "summary_text"]))
            elif kind == "function_call":
                turns.call(item.get("call_id"), item.get("name"), item.get("arguments"))
            else:
                turns.result(item.get("call_id"), text_of(f"{name}.output", item.get("output"), _TEXTS))
        return turns.messages

    def _tool_choice(self) -> str | Json:
        if isinstance(self.tool_choice, str):
            return self.tool_choice
        kind_of("tool_choice", self.tool_choice, ["function"])
        return {"function": {"name": self.tool_choice.get("name")}}

    def options(self) -> Options:
        wanted = self.text.format if self.text else None
        return replace(
            super().options(),
            max_tokens=self.max_output_tokens,
            schema=schema_for(wanted.type, wanted) if wanted else None,
            tools=[_tool(f"tools[{index}]", each) for index, each in enumerate(self.tools)],
            tool_choice=self._tool_choice(),
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort if self.reasoning else None,
            chat_template_kwargs=self.chat_template_kwargs,
        )


def _part(item: Item) -> Json:
    if item.kind == "reasoning":
        return {"type": "reasoning_text", "text": item.text}
    return {"type": "output_text", "text": item.text, "annotations": [], "logprobs": []}


def _usage(ending: Ending) -> Json:
    usage = ending.usage
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.answer_tokens,
        "output_tokens_details": {"reasoning_tokens": ending.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.answer_tokens,
    }


class Response:
    """An `Exchange`."""

    keep_alive = COMMENT

    def __init__(self, data: bytes, served: Served, identity: Hashable) -> None:
        body = parsed(data, _ResponseBody)
        served.require_model(body.model)
        prepared = served.prompter.prepare(body.messages(), body.options(), body.scope(identity))
        self.answers = [replace(prepared, streams_calls=body.stream)]
        self.streams = body.stream
        self._items = Items()
        self._numbers = count()
        self._id = secrets.token_hex(12)
        self._head: Json = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": served.names[0],
            "instructions": body.instructions,
            "tools": body.tools,
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": body.parallel_tool_calls,
            "max_output_tokens": body.max_output_tokens,
            "temperature": prepared.request.sampling.temperature,
            "top_p": prepared.request.sampling.top_p,
            "metadata": {},
            "store": False,
            "error": None,
            "incomplete_details": None,
        }

    def first_events(self) -> bytes:
        response = self._response()
        return b"".join(self._event(name, response=response) for name in ("created", "in_progress"))

    def event(self, index: int, piece: Piece) -> bytes:
        return b"".join(event for step in self._items.steps(piece) for event in self._events(step))

    def last_events(self) -> bytes:
        response = self._response()
        return self._event(response["status"], response=response)

    def error_event(self, error: HttpError) -> bytes:
        cause = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        return self._event("failed", response=self._response() | {"status": "failed", "error": cause})

    def keep(self, index: int, piece: Piece) -> int:
        return self._items.keep(piece)

    def whole(self) -> bytes:
        return msgspec.json.encode(self._response())

    def _response(self) -> Json:
        """A broken call is left out, since its text follows it."""
        shown = [item for item in self._items.all if item.kind != "call" or item.state == "whole"]
        response = self._head | {
            "status": "in_progress",
            "output": list(map(self._item, shown)),
            "usage": None,
        }
        ending = self._items.ending
        if ending:
            response |= {"status": "completed", "usage": _usage(ending), "timings": timings(ending.usage)}
        if ending and ending.reason == "length":
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return response

    def _item_id(self, item: Item) -> str:
        return f"{_ID_PREFIXES[item.kind]}_{self._id}{item.index}"

    def _item(self, item: Item) -> Json:
        head = {"id": self._item_id(item), "status": _STATUSES[item.state]}
        if item.kind == "call":
            return head | {
                "type": "function_call",
                "call_id": item.call_id,
                "name": item.name,
                "arguments": item.text,
            }
        content = [_part(item)] if item.parts else []
        if item.kind == "reasoning":
            return head | {"type": "reasoning", "summary": [], "content": content}
        return head | {"type": "message", "role": "assistant", "content": content}

    def _event(self, event: str, /, **fields: object) -> bytes:
        return named_event({"type": f"response.{event}", "sequence_number": next(self._numbers), **fields})

    def _events(self, step: Step) -> Iterator[bytes]:
        item = step.item
        has_a_part = item.kind != "call"
        place: Json = {"item_id": self._item_id(item), "output_index": item.index}
        if has_a_part:
            place["content_index"] = 0
        more: Json = {"logprobs": []} if item.kind == "text" else {}
        if step.action == "opens":
            yield self._event("output_item.added", output_index=item.index, item=self._item(item))
            if has_a_part:
                yield self._event("content_part.added", **place, part=_part(item))
        elif step.action == "grows":
            yield self._event(f"{_EVENTS[item.kind]}.delta", **place, **more, delta=step.text)
        else:
            more |= {"text": item.text} if has_a_part else {"name": item.name, "arguments": item.text}
            yield self._event(f"{_EVENTS[item.kind]}.done", **place, **more)
            if has_a_part:
                yield self._event("content_part.done", **place, part=_part(item))
            yield self._event("output_item.done", output_index=item.index, item=self._item(item))
