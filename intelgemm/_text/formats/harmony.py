"""gpt-oss's answers: several messages, each with a header that names its channel."""

from intelgemm._text.formats.calls import CallFormat, CallLayout
from intelgemm._text.formats.frames import GAP, SLOT, SPACE, Choice
from intelgemm._text.formats.notations import JSON
from intelgemm._text.formats.reasoning import ReasoningFormat

_ANALYSIS = "<|channel|>analysis<|message|>"
_REMARK = "<|channel|>commentary<|message|>"
_END = "<|end|>"
_NEXT = "<|start|>assistant"
_TYPE = Choice((SPACE, "json"), (GAP, "<|constrain|>", GAP, "json"), (SPACE, "code"), ())

REASONING = ReasoningFormat(
    signs=(_ANALYSIS,),
    opening=_ANALYSIS,
    closing=_END,
    next_message=_NEXT,
    answer_header=("<|channel|>final", Choice((), (GAP, "<|constrain|>", "json")), "<|message|>"),
    remark_header=_REMARK,
)

_RECIPIENT = Choice(
    (SPACE, "to=functions.", SLOT, GAP, Choice(("<|channel|>commentary",), ("<|channel|>analysis",))),
    ("<|channel|>commentary to=functions.", SLOT),
    ("<|channel|>analysis to=functions.", SLOT),
)

CALLS = CallFormat(
    name="gpt-oss",
    signs=("<|channel|>",),
    layout=CallLayout(head=(_RECIPIENT, _TYPE, "<|message|>", GAP), notation=JSON),
    weak_beginnings=("to=functions.",),
    remark=(_REMARK, _END + _NEXT),
)
