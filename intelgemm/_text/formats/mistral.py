"""Mistral's reasoning, and its two formats of calls."""

import re
from secrets import token_hex

from intelgemm._text.formats.calls import CallFormat, CallLayout, ObjectLayout
from intelgemm._text.formats.frames import GAP, SLOT, SPACE, Choice, Filler
from intelgemm._text.formats.notations import JSON
from intelgemm._text.formats.reasoning import ReasoningFormat

_ID = "[A-Za-z0-9]{9}"  # its templates take no other


def random_id() -> str:
    """A new id that its templates take."""
    return token_hex(5)[:9]


def _id_of_nine(name: str, number: int, given: str) -> str:
    return given if re.fullmatch(_ID, given) else f"call{number:05}"


REASONING = ReasoningFormat(signs=("[/THINK]",), opening="[THINK]", closing="[/THINK]")

CALLS = CallFormat(
    name="Mistral",
    signs=("[ARGS]",),
    opening=("[TOOL_CALLS]", GAP),
    layout=CallLayout(head=(SLOT, Choice((), ("[CALL_ID]", Filler(_ID, ""))), "[ARGS]", GAP), notation=JSON),
    between_blocks=GAP,
    id_in_prompt=_id_of_nine,
)

LISTED_CALLS = CallFormat(
    name="Mistral Nemo",
    signs=("[TOOL_CALLS]",),
    opening=("[TOOL_CALLS]", GAP, "[", GAP),
    layout=ObjectLayout(),
    separator=(GAP, ",", SPACE),
    closing=(GAP, "]"),
    id_in_prompt=_id_of_nine,
)
