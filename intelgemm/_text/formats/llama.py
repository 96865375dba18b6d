"""Llama 3's calls: an answer that begins with a JSON object."""

from intelgemm._text.formats.calls import CallFormat, ObjectLayout
from intelgemm._text.formats.frames import GAP, SPACE, Choice

LLAMA = CallFormat(
    name="Llama 3",
    signs=("ipython",),
    opening=(Choice((), ("<|python_tag|>", GAP)),),
    layout=ObjectLayout(arguments_key="parameters", needs_arguments=True),
    separator=(GAP, ";", SPACE),
    weak_beginnings=("{",),
)
