"""A JSON object in tags, as Qwen 2.5 and 3, Granite 4 and SmolLM3 write a call."""

from collections.abc import Container

from intelgemm._text.formats.calls import CallFormat, ObjectLayout
from intelgemm._text.formats.frames import NEWLINE

HERMES = CallFormat(
    name="Hermes",
    signs=("<tool_call>",),
    opening=("<tool_call>", NEWLINE),
    layout=ObjectLayout(),
    closing=(NEWLINE, "</tool_call>"),
)


def has_its_tokens(added_tokens: Container[str]) -> bool:
    return "<tool_call>" in added_tokens and "</tool_call>" in added_tokens
