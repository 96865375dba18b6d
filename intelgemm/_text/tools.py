"""Tools and the choice among them, checked and typed. Users give them in OpenAI's form."""

import json
import re
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct

from intelgemm._base import checks
from intelgemm._base.checks import Json
from intelgemm._text.fields import as_struct, given_fields
from intelgemm._text.schemas import Schema

_MAX_TOOLS = 128
_MAX_TOOL_BYTES = 1 << 20
_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)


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


class ToolChoice(NamedTuple):
    tools: list[Tool]  # that the answer may call
    must_call: bool


class _GivenFunction(Struct):
    name: str
    description: str = ""
    parameters: object = None
    strict: bool = False


def _tool(name: str, given: object) -> Tool:
    checks.choice(f"{name}.type", isinstance(given, dict) and given.get("type"), ["function"])
    given_function = given_fields(name, given, ("type", "function", "cache_control")).get("function")
    function = as_struct(f"{name}.function", given_function, _GivenFunction)
    if not _NAME.fullmatch(function.name):
        raise ValueError(f"{name} needs a name of letters, digits, _ and -, got {function.name!r:.60}")
    parameters = function.parameters or {"properties": {}, "additionalProperties": False}
    if not isinstance(parameters, dict) or not isinstance(parameters.get("properties", {}), dict):
        raise TypeError(f"{name}.function.parameters must be the JSON Schema of an object")
    # The prompt shows only the fields that were given, and in their order.
    shown = given_fields(name, given_function, _GivenFunction.__struct_fields__) | {"name": function.name}
    return Tool(shown, Schema(f"the schema of {name}", parameters | {"type": "object"}))


def checked_tools(given: object) -> list[Tool]:
    listed = checks.of_type("tools", given, list | tuple, "a list")
    checks.integer("the number of tools", len(listed), 0, _MAX_TOOLS)
    size = len(json.dumps(listed, default=str, skipkeys=True))
    checks.integer("the bytes of the tools, as JSON,", size, 0, _MAX_TOOL_BYTES)
    tools = [_tool(f"tools[{index}]", each) for index, each in enumerate(listed)]
    names = [tool.name for tool in tools]
    for index, name in enumerate(names):
        if name in names[:index]:
            raise ValueError(f"tools[{index}] needs a name of its own, got {name!r} again")
    return tools


def checked_choice(given: object, tools: list[Tool]) -> ToolChoice:
    """What `tool_choice` asks for: a mode, or one function by its name."""
    if given is None or isinstance(given, str):
        mode = checks.choice("tool_choice", "auto" if given is None else given, ["auto", "none", "required"])
        if mode == "required" and not tools:
            raise ValueError("tool_choice is 'required', but there are no tools")
        return ToolChoice([] if mode == "none" else tools, must_call=mode == "required")
    function = given_fields("tool_choice", given, ("type", "function")).get("function")
    name = given_fields("tool_choice.function", function, ("name",)).get("name")
    checks.choice("the name in tool_choice", name, [tool.name for tool in tools])
    return ToolChoice([tool for tool in tools if tool.name == name], must_call=True)
