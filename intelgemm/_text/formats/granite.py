"""Granite 3's calls, as a JSON list. Granite 4 has the format of hermes.py."""

from intelgemm._text.formats.calls import CallFormat, ObjectLayout
from intelgemm._text.formats.frames import GAP, SPACE

GRANITE_3 = CallFormat(
    name="Granite 3",
    signs=("<|tool_call|>",),
    opening=("<|tool_call|>", GAP, "[", GAP),
    layout=ObjectLayout(),
    separator=(GAP, ",", SPACE),
    closing=(GAP, "]"),
)
