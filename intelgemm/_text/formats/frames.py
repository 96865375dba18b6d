"""A *frame* is the fixed text of a format, as a tuple. It can be written, matched, or made a grammar."""

import re
from dataclasses import dataclass

from intelgemm._text.grammar.lark import Lark
from intelgemm._text.marks import Marks


@dataclass(frozen=True)
class Gap:
    """Any white space, or none."""

    written: str = ""


@dataclass(frozen=True)
class Filler:
    """Text that says nothing to us, such as a call's number."""

    pattern: str
    written: str


@dataclass(frozen=True)
class Slot:
    """A tool's name, or an argument's key."""


@dataclass(frozen=True, init=False)
class Choice:
    """Any of these frames. The first is written."""

    options: tuple["Frame", ...]

    def __init__(self, *options: "Frame") -> None:
        object.__setattr__(self, "options", options)


Frame = tuple[str | Gap | Filler | Slot | Choice, ...]
GAP = Gap()
SPACE = Gap(" ")
NEWLINE = Gap("\n")
SLOT = Slot()


def written(frame: Frame, slot: str = "") -> str:
    pieces = []
    for part in frame:
        if isinstance(part, Choice):
            pieces.append(written(part.options[0], slot))
        elif isinstance(part, Gap | Filler):
            pieces.append(part.written)
        else:
            pieces.append(slot if isinstance(part, Slot) else part)
    return "".join(pieces)


def pattern_of(frame: Frame, marks: Marks, slot: str = "") -> str:
    """A regular expression for marked text. `slot` is that of the slot."""
    pieces = []
    for part in frame:
        if isinstance(part, Choice):
            options = sorted(part.options, key=lambda option: not option)  # an empty one would always match
            pieces.append(f"(?:{'|'.join(pattern_of(option, marks, slot) for option in options)})")
        elif isinstance(part, Gap):
            pieces.append(r"\s*")
        elif isinstance(part, Filler):
            pieces.append(part.pattern)
        else:
            pieces.append(slot if isinstance(part, Slot) else re.escape(marks.mark(part)))
    return "".join(pieces)


def grammar_of(frame: Frame, lark: Lark, slot: str = "") -> str:
    """`slot` is the expression for the slot."""
    pieces = []
    for part in frame:
        if isinstance(part, Choice):
            pieces.append(lark.rule(*(grammar_of(option, lark, slot) for option in part.options)))
        elif isinstance(part, Gap):
            pieces.append(lark.gap)
        elif isinstance(part, Filler):
            pieces.append(lark.terminal(f"/{part.pattern}/"))
        else:
            pieces.append(slot if isinstance(part, Slot) else lark.literal(part))
    return " ".join(pieces)


def beginnings(frame: Frame) -> list[str]:
    """The first fixed text of each way to spell it."""
    for index, part in enumerate(frame):
        if isinstance(part, Choice):
            return [text for option in part.options for text in beginnings(option + frame[index + 1 :])]
        if isinstance(part, str):
            return [part]
    return []


def literals(frame: Frame) -> list[str]:
    """All its fixed texts."""
    found = []
    for part in frame:
        if isinstance(part, Choice):
            found += [text for option in part.options for text in literals(option)]
        elif isinstance(part, str):
            found.append(part)
    return found
