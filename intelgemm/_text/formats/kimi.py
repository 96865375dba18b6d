"""Kimi's calls. A call's id stands where its name would, so the id must hold the name."""

from intelgemm._text.formats.calls import CallFormat, CallLayout
from intelgemm._text.formats.frames import GAP, SLOT, Choice, Filler
from intelgemm._text.formats.notations import JSON


def _id_with_the_name(name: str, number: int, given: str) -> str:
    return f"functions.{name}:{number}"


_ID = Choice(("functions.",), ()), SLOT, Filler(":[0-9]{1,6}", written=":0")

KIMI = CallFormat(
    name="Kimi",
    signs=("<|tool_calls_section_begin|>",),
    opening=("<|tool_calls_section_begin|>", GAP),
    layout=CallLayout(
        head=("<|tool_call_begin|>", GAP, *_ID, GAP, "<|tool_call_argument_begin|>", GAP),
        notation=JSON,
        tail=(GAP, "<|tool_call_end|>"),
    ),
    separator=(GAP,),
    closing=(GAP, "<|tool_calls_section_end|>"),
    id_in_prompt=_id_with_the_name,
)
