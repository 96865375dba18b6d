"""What to look for in an answer: the formats that it may use, and the texts that delimit their parts."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto

from intelgemm._text.formats import frames
from intelgemm._text.formats.calls import CallFormat, Tools
from intelgemm._text.formats.reasoning import ReasoningFormat
from intelgemm._text.marks import Marks


@dataclass(frozen=True)
class Framing:
    """The formats, tools and stop strings of one answer."""

    marks: Marks
    stops: tuple[str, ...] = ()
    reasoning: ReasoningFormat | None = None
    starts_reasoning: bool = False  # the prompt has opened it
    drops_a_space: bool = False  # which the tokenizer puts before a first word
    calls: CallFormat | None = None
    tools: Tools = field(default_factory=dict)
    is_parallel: bool = True  # or else the answer ends with its first call
    has_schema: bool = False  # then its text is JSON, in which nothing is a delimiter


class Meaning(Enum):
    """What a delimiter does."""

    STOP = auto()
    REASONING_OPENS = auto()
    REASONING_CLOSES = auto()
    BLOCK_OPENS = auto()
    HEADER_OPENS = auto()
    SILENT = auto()


Table = dict[str, Meaning]  # by a delimiter's marked text


@dataclass(frozen=True)
class Delimiters:
    """The delimiters that count in each part of an answer."""

    at_answer_start: Table
    at_message_start: Table
    in_text: Table
    in_reasoning: Table


def delimiters_of(framing: Framing) -> Delimiters:
    def table(meaning: Meaning, texts: Iterable[str]) -> Table:
        return dict.fromkeys(map(framing.marks.mark, texts), meaning)

    blocks: Table = {}
    weak_blocks: Table = {}
    if framing.calls:
        beginnings = framing.calls.beginnings()
        weak = framing.calls.weak_beginnings
        blocks = table(Meaning.BLOCK_OPENS, (text for text in beginnings if text not in weak))
        weak_blocks = table(Meaning.BLOCK_OPENS, (text for text in beginnings if text in weak))

    opening: Table = {}
    closing: Table = {}
    needless_closing: Table = {}  # a model may close what nobody opened
    between_messages: Table = {}
    reasoning = framing.reasoning
    if reasoning:
        opening = table(Meaning.REASONING_OPENS, [reasoning.opening])
        closing = table(Meaning.REASONING_CLOSES, [reasoning.closing])
        needless_closing = table(Meaning.SILENT, [reasoning.closing])
    if reasoning and reasoning.next_message:
        header = table(Meaning.HEADER_OPENS, frames.beginnings(reasoning.answer_header)[:1])
        between_messages = table(Meaning.SILENT, reasoning.silent_frames) | opening | header

    spelled_stops = dict.fromkeys(framing.stops, Meaning.STOP)
    in_text = blocks | between_messages | spelled_stops | table(Meaning.STOP, framing.stops)
    at_message_start = blocks | between_messages | weak_blocks
    return Delimiters(
        at_answer_start=at_message_start | opening | needless_closing,
        at_message_start=at_message_start,
        in_text={} if framing.has_schema else in_text,
        in_reasoning=blocks | closing,
    )
