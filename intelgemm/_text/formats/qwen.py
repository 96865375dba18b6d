"""The calls of Qwen3-Coder and Qwen3.5."""

from intelgemm._text.formats.calls import CallFormat, CallLayout
from intelgemm._text.formats.frames import NEWLINE, SLOT, Choice
from intelgemm._text.formats.notations import Pairs

QWEN = CallFormat(
    name="Qwen",
    signs=("<parameter=",),
    opening=(Choice(("<tool_call>", NEWLINE), ()),),  # Qwen3-Coder sometimes leaves it out
    layout=CallLayout(
        head=("<function=", SLOT, ">", NEWLINE),
        notation=Pairs(
            opening=("<parameter=", SLOT, ">"), closing="</parameter>", separator=NEWLINE, padding="\n"
        ),
        tail=("</function>",),
    ),
    closing=(NEWLINE, "</tool_call>"),
    weak_beginnings=("<function=",),
)
