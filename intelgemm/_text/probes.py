"""Made-up chats for trying a template. Each text in a *probe* is a word that nothing else has."""

import json
import re
from dataclasses import replace

from intelgemm._base.checks import Json
from intelgemm._text import schemas
from intelgemm._text.messages import Message, ToolCall
from intelgemm._text.tools import Tool

PROBE_WORD = re.compile(r"probe[a-z0-9]+?word")
PROBE_KEY = "probekey"  # of a probe call's one argument


def probe_word(label: object) -> str:
    return f"probe{label}word"


def probe_call(label: object) -> ToolCall:
    return ToolCall(
        id=f"probe{label:0>4}",
        name=probe_word(f"name{label}"),
        arguments={PROBE_KEY: probe_word(f"value{label}")},
    )


def probe_round(*labels: int, content: str = "", reasoning: str = "") -> list[Message]:
    """A question, a call for each label, and their results."""
    calls = tuple(map(probe_call, labels))
    results = [Message("tool", probe_word(f"result{at}"), call_id=call.id) for at, call in enumerate(calls)]
    return [
        Message("user", probe_word("user")),
        Message("assistant", content, reasoning=reasoning, calls=calls),
        *results,
    ]


def probe_message(index: int, message: Message) -> Message:
    """A probe with the same parts as the message."""
    calls = [replace(probe_call(f"{index}x{at}"), id=call.id) for at, call in enumerate(message.calls)]
    return replace(
        message,
        content=probe_word(index) if message.content.strip() else "",
        reasoning="reasoning" if message.reasoning else "",
        calls=tuple(calls),
    )


def probe_tool(index: int, tool: Tool) -> Tool:
    """A copy of the tool, with a word in each place that a template may leave out."""
    function = json.loads(json.dumps(tool.function)) | {"name": probe_word(f"tool{index}")}
    if function.get("description"):
        function["description"] = probe_word(f"about{index}")
    parameters = function.get("parameters") or {}
    for place, each in enumerate(parameters.get("properties", {}).values()):
        if isinstance(each, dict):
            each["description"] = probe_word(f"about{index}x{place}")
    for place, inner in enumerate(list(schemas.within(parameters))):
        _add_words(inner, f"{index}x{place}", is_root=inner is parameters)
    return Tool(function, tool.schema)


def _add_words(schema: Json, label: str, is_root: bool) -> None:
    word = probe_word(f"detail{label}")
    if isinstance(schema.get("enum"), list):
        schema["enum"].append(word)
    elif "const" in schema:
        schema["const"] = word
    elif not is_root and schema.get("description") and "properties" not in schema:
        schema["description"] = word
    if isinstance(schema.get("properties"), dict) and schema["properties"]:
        schema["properties"][probe_word(f"key{label}")] = {"type": "string"}
