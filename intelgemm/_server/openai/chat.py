"""Chat completions."""

from collections.abc import Hashable
from dataclasses import replace

import msgspec
from msgspec import Raw

from intelgemm._base.checks import Json
from intelgemm._server.bodies import parsed, require_an_open_turn
from intelgemm._server.dialect import Served
from intelgemm._server.openai.bodies import CompletionBody
from intelgemm._server.openai.exchange import Choice, Completion
from intelgemm._text.call_parts import CallPart
from intelgemm._text.options import Options
from intelgemm._text.replies import Logprob

_LEAST_LOGPROB = -9999.0


class ChatBody(CompletionBody, kw_only=True):
    messages: list[Json]
    max_completion_tokens: int | None = None
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: Json | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool = True

    def options(self) -> Options:
        require_an_open_turn(self.add_generation_prompt, self.continue_final_message)
        return replace(
            super().options(),
            max_tokens=self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning_effort,
            chat_template_kwargs=self.chat_template_kwargs,
            continue_final_message=self.continue_final_message,
        )


def _logprob_entry(logprob: Logprob) -> Json:
    return {
        "token": logprob.text,
        "logprob": max(logprob.logprob, _LEAST_LOGPROB),
        "bytes": list(logprob.bytes),
    }


def _reasoning_fields(choice: Choice[Raw]) -> Json:
    """Clients differ in their name for it."""
    reasoning = "".join(choice.reasonings)
    return {"reasoning": reasoning, "reasoning_content": reasoning} if reasoning else {}


def _message(choice: Choice[Raw]) -> Json:
    text = "".join(choice.texts)
    message = _reasoning_fields(choice) | {"role": "assistant", "content": text, "refusal": None}
    if choice.calls:
        message |= {"content": text or None, "tool_calls": [call.in_openais_form() for call in choice.calls]}
    return message


def _call_delta(call: CallPart, begun: list[str]) -> Json:
    """Only a call's first part names it. That adds its id to those that have `begun`."""
    if call.id in begun:
        return {"index": begun.index(call.id), "function": {"arguments": call.arguments}}
    begun.append(call.id)
    return {"index": len(begun) - 1} | call.in_openais_form()


class ChatCompletion(Completion[Raw]):
    _id_prefix = "chatcmpl"
    _whole_object = "chat.completion"
    _chunk_object = "chat.completion.chunk"

    def __init__(self, data: bytes, served: Served, identity: Hashable) -> None:
        body = parsed(data, ChatBody)
        super().__init__(body, [body.messages], body.options(), served, identity)
        self._call_ids: dict[int, list[str]] = {}  # for each answer whose stream has begun

    def _encoded_logprob(self, index: int, logprob: Logprob) -> tuple[Raw, int]:
        top = [_logprob_entry(each) for each in logprob.top]
        encoded = msgspec.json.encode(_logprob_entry(logprob) | {"top_logprobs": top})
        return Raw(encoded), len(encoded)

    def _logprobs(self, encoded: list[Raw]) -> Json:
        return {"content": encoded, "refusal": None}

    def _content(self, index: int, choice: Choice[Raw]) -> Json:
        return {"delta": self._next_delta(index, choice)} if self.streams else {"message": _message(choice)}

    def _next_delta(self, index: int, choice: Choice[Raw]) -> Json:
        delta = _reasoning_fields(choice)
        if index not in self._call_ids:
            self._call_ids[index] = []
            delta |= {"role": "assistant", "content": ""}
        if choice.texts:
            delta["content"] = "".join(choice.texts)
        if choice.calls:
            delta["tool_calls"] = [_call_delta(call, self._call_ids[index]) for call in choice.calls]
        return delta
