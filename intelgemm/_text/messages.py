"""Checks messages and tools in OpenAI's form, and gives them the form that templates expect."""

import json
import re
from functools import partial
from typing import Any

from intelgemm._base import checks
from intelgemm._base.checks import Json
from intelgemm._text.tokenizer import require_text

_ROLES = "system", "developer", "user", "assistant", "tool"
_REASONING = "reasoning_content", "reasoning", "thinking"  # templates differ in their names for it
_MAX_TOOLS = 128
_list = partial(checks.of_type, kind=list | tuple, words="a list")


def object_with(name: str, value: Any, *keys: str) -> Json:
    """What is null or an empty list is left out. Any other key is an error."""
    checks.of_type(name, value, dict, "an object")
    given = {key: each for key, each in value.items() if each is not None and (key in keys or each != [])}
    if unknown := [f"{key!s:.60}" for key in given if key not in keys]:
        raise ValueError(f"{name} has {checks.listed(unknown)}, which intelgemm does not apply")
    return given


def _content(name: str, content: Any) -> str:
    if not isinstance(content, list):
        return require_text(name, content)
    for part in content:
        kind = isinstance(part, dict) and part.get("type")
        checks.choice(f"the type of each part of {name}", kind, ["text"])
    return "\n".join(require_text(f"the text of {name}", part.get("text")) for part in content)


def _call(name: str, given: Any) -> Json:
    call = object_with(name, given, "id", "type", "function", "index")
    function = object_with(f"{name}.function", call.get("function"), "name", "arguments", "parsed_arguments")
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError as error:
        raise ValueError(f"{name}.function.arguments must be JSON: {error}") from None
    own = {"name": require_text(f"{name}.function.name", function.get("name")), "arguments": arguments}
    return call | {"type": "function", "function": own}


def _message(name: str, given: Any, template: str) -> Json:
    keys = "role", "content", "name", "tool_calls", "tool_call_id", "parsed", *_REASONING
    message = object_with(name, given, *keys)
    role = checks.choice(f"{name}.role", message.get("role"), _ROLES)
    message["role"] = "system" if role == "developer" and role not in template else role
    content = message.get("content", "" if role == "assistant" else None)
    message["content"] = _content(f"{name}.content", content)
    if calls := _list(f"{name}.tool_calls", message.pop("tool_calls", [])):
        message["tool_calls"] = [_call(f"{name}.tool_calls[{at}]", call) for at, call in enumerate(calls)]
    reasoning = next(filter(None, map(message.get, _REASONING)), "")
    if role == "assistant" and "</think>" in template and "</think>" in message["content"]:
        reasoning, _, rest = message["content"].removeprefix("<think>").partition("</think>")
        message["content"] = rest.lstrip()
    require_text(f"{name}.reasoning", reasoning)
    return message | dict.fromkeys(_REASONING if reasoning else (), reasoning)


def checked_messages(messages: Any, template: str) -> list[Json]:
    if not _list("messages", messages):
        raise ValueError("messages must hold at least one message")
    return [_message(f"messages[{index}]", each, template) for index, each in enumerate(messages)]


def schemas_of(tools: Any) -> dict[str, Json]:
    """The JSON Schema of each tool's arguments, by its name."""
    schemas = {}
    checks.integer("the number of tools", len(_list("tools", tools)), 0, _MAX_TOOLS)
    for index, tool in enumerate(tools):
        name = f"tools[{index}]"
        checks.choice(f"{name}.type", isinstance(tool, dict) and tool.get("type"), ["function"])
        function = object_with(name, tool, "type", "function").get("function")
        function = object_with(f"{name}.function", function, "name", "description", "parameters", "strict")
        own = require_text(f"{name}.function.name", function.get("name"))
        if not re.fullmatch(r"[\w.-]{1,128}", own, re.ASCII) or own in schemas:
            raise ValueError(f"{name} needs a name of its own, of letters, digits, _ and -, got {own!r:.60}")
        schema = function.get("parameters") or {"properties": {}, "additionalProperties": False}
        if not isinstance(schema, dict) or not isinstance(schema.get("properties", {}), dict):
            raise TypeError(f"{name}.function.parameters must be the JSON Schema of an object")
        schemas[own] = schema | {"type": "object"}
    return schemas
