"""Messages, checked and typed. Users give them in OpenAI's form."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

from msgspec import Struct

from intelgemm._base import checks
from intelgemm._base.checks import Json
from intelgemm._text.fields import as_struct
from intelgemm._text.formats.reasoning import ReasoningFormat
from intelgemm._text.schemas import require_shallow
from intelgemm._text.tokenizer import require_text

# Clients and templates differ in their name for it.
REASONING_KEYS = "reasoning_content", "reasoning", "thinking"
_ROLES = "system", "developer", "user", "assistant", "tool"
_MAX_MESSAGES = 16384


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: Json


@dataclass(frozen=True)
class Message:
    role: str
    content: str
    name: str | None = None
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str | None = None  # that a tool's result answers


class _GivenFunction(Struct):
    name: str
    arguments: object = None  # an object, or its JSON
    parsed_arguments: object = None  # OpenAI's client adds it


class _GivenCall(Struct):
    function: object = None
    id: str = ""
    # These say nothing that the prompt needs.
    type: object = None
    index: object = None


class _GivenMessage(Struct):
    role: object = None  # msgspec's error for a Literal would not list the roles
    content: object = None  # a text, or a list of parts
    name: str | None = None
    tool_calls: tuple[object, ...] = ()
    tool_call_id: str | None = None
    # The first of these that is not empty counts.
    reasoning_content: object = None
    reasoning: object = None
    thinking: object = None
    # Clients and gateways add these, and they say nothing that the prompt needs.
    parsed: object = None
    cache_control: object = None
    provider_specific_fields: object = None


def _content(name: str, content: object) -> str:
    if not isinstance(content, list):
        return require_text(name, content)
    for part in content:
        kind = isinstance(part, dict) and part.get("type")
        checks.choice(f"the type of each part of {name}", kind, ["text"])
    return "\n".join(require_text(f"the text of {name}", part.get("text")) for part in content)


def _parsed(text: str) -> object:
    """A streamed call that broke off comes back with the conversation, and must not end that."""
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        if not text.startswith('{"'):
            raise
        return {"unfinished_json": text}


def _arguments(name: str, given: object) -> Json:
    """A copy of them, in plain JSON. Anything empty stands for none."""
    try:
        parsed = _parsed(given) if isinstance(given, str) and given else given
        arguments = parsed or {}
        require_shallow(name, arguments)
        checks.of_type(name, arguments, dict, "a JSON object")
        return dict(json.loads(json.dumps(arguments)))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{name} must be JSON: {error}") from None


def _call(name: str, given: object) -> ToolCall:
    call = as_struct(name, given, _GivenCall)
    function = as_struct(f"{name}.function", call.function, _GivenFunction)
    return ToolCall(call.id, function.name, _arguments(f"{name}.function.arguments", function.arguments))


def _message(name: str, given: object) -> Message:
    message = as_struct(name, given, _GivenMessage)
    role = checks.choice(f"{name}.role", message.role, _ROLES)
    content = "" if message.content is None and role == "assistant" else message.content
    reasoning = message.reasoning_content or message.reasoning or message.thinking or ""
    if message.tool_calls and role != "assistant":
        raise ValueError(f"{name} has tool_calls, which only the assistant makes")
    return Message(
        role=role,
        content=_content(f"{name}.content", content),
        name=message.name,
        reasoning=require_text(f"{name}.reasoning", reasoning),
        calls=tuple(_call(f"{name}.tool_calls[{at}]", call) for at, call in enumerate(message.tool_calls)),
        call_id=message.tool_call_id,
    )


def _with_reasoning_apart(message: Message, reasoning_format: ReasoningFormat) -> Message:
    """A client may send an answer back with its reasoning at the start of its content."""
    content = message.content.lstrip()
    is_framed = content.startswith(reasoning_format.opening) and reasoning_format.closing in content
    if message.role != "assistant" or message.reasoning or not is_framed:
        return message
    reasoning, _, rest = content.removeprefix(reasoning_format.opening).partition(reasoning_format.closing)
    return replace(message, content=rest.lstrip(), reasoning=reasoning)


def checked_messages(given: Sequence[object], reasoning_format: ReasoningFormat | None) -> list[Message]:
    if not given:
        raise ValueError("messages must hold at least one message")
    calls = (each.get("tool_calls") for each in given if isinstance(each, dict))
    count = len(given) + sum(len(each) for each in calls if isinstance(each, list | tuple))
    checks.integer("the number of messages and calls", count, 1, _MAX_MESSAGES)
    messages = [_message(f"messages[{index}]", each) for index, each in enumerate(given)]
    if reasoning_format is None:
        return messages
    return [_with_reasoning_apart(message, reasoning_format) for message in messages]
