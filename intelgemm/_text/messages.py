"""Messages and tools, checked and typed. Users give them in OpenAI's form."""

import json
import re
from dataclasses import dataclass
from typing import Any

from intelgemm._base import checks
from intelgemm._base.checks import Json
from intelgemm._text.formats.reasoning import ReasoningFormat
from intelgemm._text.schemas import Schema, require_shallow
from intelgemm._text.tokenizer import require_text

MAX_MESSAGES = 16384
REASONING_KEYS = (
    "reasoning_content",
    "reasoning",
    "thinking",
)  # clients and templates differ in their name for it
_ROLES = "system", "developer", "user", "assistant", "tool"
_MAX_TOOLS, _MAX_TOOL_BYTES = 128, 1 << 20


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


@dataclass(frozen=True)
class Tool:
    function: Json  # as it was given, for the prompt
    schema: Schema

    @property
    def name(self) -> str:
        return str(self.function["name"])

    @property
    def is_strict(self) -> bool:
        return bool(self.function.get("strict"))


def object_with(name: str, value: Any, *keys: str) -> Json:
    """What is null or an empty list is left out. Any other key is an error."""
    checks.of_type(name, value, dict, "an object")
    given = {key: each for key, each in value.items() if each is not None and (key in keys or each != [])}
    if unknown := [f"{key!s:.60}" for key in given if key not in keys]:
        raise ValueError(f"{name} has {checks.listed(unknown)}, which intelgemm does not apply")
    return given


def _list(name: str, value: Any) -> list[Any]:
    return list(checks.of_type(name, value, list | tuple, "a list"))


def _optional_text(name: str, value: Any) -> str | None:
    return None if value is None else require_text(name, value)


def _content(name: str, content: Any) -> str:
    if not isinstance(content, list):
        return require_text(name, content)
    for part in content:
        kind = isinstance(part, dict) and part.get("type")
        checks.choice(f"the type of each part of {name}", kind, ["text"])
    return "\n".join(require_text(f"the text of {name}", part.get("text")) for part in content)


def _arguments(name: str, given: Any) -> Json:
    try:
        arguments = (json.loads(given) if isinstance(given, str) and given else given) or {}
        require_shallow(name, arguments)
        checks.of_type(name, arguments, dict, "a JSON object")
        return dict(json.loads(json.dumps(arguments)))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{name} must be JSON: {error}") from None


def _call(name: str, given: Any) -> ToolCall:
    call = object_with(name, given, "id", "type", "function", "index")
    function = object_with(f"{name}.function", call.get("function"), "name", "arguments", "parsed_arguments")
    return ToolCall(
        id=require_text(f"{name}.id", call.get("id", "")),
        name=require_text(f"{name}.function.name", function.get("name")),
        arguments=_arguments(f"{name}.function.arguments", function.get("arguments")),
    )


def _message(name: str, given: Any, reasoning_format: ReasoningFormat | None) -> Message:
    keys = "role", "content", "name", "tool_calls", "tool_call_id", "parsed", *REASONING_KEYS
    message = object_with(name, given, *keys)
    role = require_text(f"{name}.role", checks.choice(f"{name}.role", message.get("role"), _ROLES))
    content = _content(f"{name}.content", message.get("content", "" if role == "assistant" else None))
    reasoning = require_text(f"{name}.reasoning", next(filter(None, map(message.get, REASONING_KEYS)), ""))
    calls = _list(f"{name}.tool_calls", message.get("tool_calls", []))
    if calls and role != "assistant":
        raise ValueError(f"{name} has tool_calls, which only the assistant makes")
    if role == "assistant" and reasoning_format and not reasoning:
        opening, closing = reasoning_format.opening, reasoning_format.closing
        if content.lstrip().startswith(opening) and closing in content:
            reasoning, _, rest = content.lstrip().removeprefix(opening).partition(closing)
            content = rest.lstrip()
    return Message(
        role=role,
        content=content,
        name=_optional_text(f"{name}.name", message.get("name")),
        reasoning=reasoning,
        calls=tuple(_call(f"{name}.tool_calls[{index}]", call) for index, call in enumerate(calls)),
        call_id=_optional_text(f"{name}.tool_call_id", message.get("tool_call_id")),
    )


def checked_messages(given: Any, reasoning_format: ReasoningFormat | None) -> list[Message]:
    listed = _list("messages", given)
    if not listed:
        raise ValueError("messages must hold at least one message")
    calls = (each.get("tool_calls") for each in listed if isinstance(each, dict))
    count = len(listed) + sum(len(each) for each in calls if isinstance(each, list | tuple))
    checks.integer("the number of messages and calls", count, 1, MAX_MESSAGES)
    return [_message(f"messages[{index}]", each, reasoning_format) for index, each in enumerate(listed)]


def _tool(name: str, given: Any) -> Tool:
    checks.choice(f"{name}.type", isinstance(given, dict) and given.get("type"), ["function"])
    function = object_with(name, given, "type", "function").get("function")
    function = object_with(f"{name}.function", function, "name", "description", "parameters", "strict")
    function["name"] = require_text(f"{name}.function.name", function.get("name"))
    if not re.fullmatch(r"[\w.-]{1,128}", function["name"], re.ASCII):
        raise ValueError(f"{name} needs a name of letters, digits, _ and -, got {function['name']!r:.60}")
    require_text(f"{name}.function.description", function.get("description", ""))
    checks.flag(f"{name}.function.strict", function.get("strict", False))
    parameters = function.get("parameters") or {"properties": {}, "additionalProperties": False}
    if not isinstance(parameters, dict) or not isinstance(parameters.get("properties", {}), dict):
        raise TypeError(f"{name}.function.parameters must be the JSON Schema of an object")
    return Tool(function, Schema(f"the schema of {name}", parameters | {"type": "object"}))


def checked_tools(given: Any) -> list[Tool]:
    listed = _list("tools", given)
    checks.integer("the number of tools", len(listed), 0, _MAX_TOOLS)
    size = len(json.dumps(listed, default=str, skipkeys=True))
    checks.integer("the bytes of the tools, as JSON,", size, 0, _MAX_TOOL_BYTES)
    tools = [_tool(f"tools[{index}]", each) for index, each in enumerate(listed)]
    names = [tool.name for tool in tools]
    for index, name in enumerate(names):
        if name in names[:index]:
            raise ValueError(f"tools[{index}] needs a name of its own, got {name!r} again")
    return tools
