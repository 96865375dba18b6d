"""MiniMax-M2's calls."""

from intelgemm._text.formats.calls import CallFormat, CallLayout
from intelgemm._text.formats.frames import NEWLINE, SLOT
from intelgemm._text.formats.notations import Pairs

MINIMAX = CallFormat(
    name="MiniMax",
    signs=("<minimax:tool_call>",),
    opening=("<minimax:tool_call>", NEWLINE),
    layout=CallLayout(
        head=('<invoke name="', SLOT, '">', NEWLINE),
        notation=Pairs(opening=('<parameter name="', SLOT, '">'), closing="</parameter>", separator=NEWLINE),
        tail=("</invoke>",),
    ),
    separator=(NEWLINE,),
    closing=(NEWLINE, "</minimax:tool_call>"),
)
