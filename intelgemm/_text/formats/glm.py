"""GLM's calls. GLM-4.6 puts their tags on lines of their own, and later models do not."""

from intelgemm._text.formats.calls import CallFormat, CallLayout
from intelgemm._text.formats.frames import GAP, SLOT
from intelgemm._text.formats.notations import Pairs

GLM = CallFormat(
    name="GLM",
    signs=("<arg_key>",),
    opening=("<tool_call>", GAP),
    layout=CallLayout(
        head=(SLOT, GAP),
        notation=Pairs(
            opening=("<arg_key>", SLOT, "</arg_key>", GAP, "<arg_value>"),
            closing="</arg_value>",
            separator=GAP,
        ),
        tail=("</tool_call>",),
    ),
    between_blocks=GAP,
)
