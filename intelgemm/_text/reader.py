"""Splits a model's text, as it comes, into its reasoning, its answer and its tool calls.

The text is *marked*, as marks.py says, so that a tag's token differs from the same letters. A *block* here is
a frame with one or more calls.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

from intelgemm._text.formats import frames
from intelgemm._text.formats.calls import Block, Call
from intelgemm._text.formats.notations import NotACallError
from intelgemm._text.framing import Framing, Meaning, Table, delimiters_of
from intelgemm._text.markdown import ends_in_code
from intelgemm._text.marks import ANY_MARK

_MAY_END_A_CALL = re.compile(f"[}}>\\]{ANY_MARK}]")


@dataclass
class Parts:
    text: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    first_block: int | None = None  # the number of the block that gave the first of the calls


class _Phase(Enum):
    """Where the model is in its answer. That decides which delimiters count."""

    ANSWER_START = auto()  # it has said nothing, and may open its reasoning
    MESSAGE_START = auto()  # it has said nothing since its reasoning, a call or a silent frame
    TEXT = auto()
    REASONING = auto()
    STOPPED = auto()


class _Input(Enum):
    """Whether more text will come."""

    OPEN = auto()
    FINISHED = auto()
    CUT_OFF = auto()  # the model had not finished


def _first_phase(framing: Framing) -> _Phase:
    if framing.starts_reasoning:
        return _Phase.REASONING
    if framing.reasoning or framing.calls or framing.has_schema:
        return _Phase.ANSWER_START
    return _Phase.TEXT


class _Output:
    """Collects what a reader has released."""

    def __init__(self, strips: bool) -> None:
        self.strips = strips  # white space is dropped, until something else comes
        self._new = Parts()
        self._said: list[str] = []  # all the text, without the reasoning
        self._message_start = 0  # in `_said`

    @property
    def has_text(self) -> bool:
        return bool(self._said)

    def begin_message(self) -> None:
        self._message_start = len(self._said)

    def message(self) -> str:
        """The text since the last message began."""
        return "".join(self._said[self._message_start :])

    def add(self, text: str, is_reasoning: bool) -> None:
        if self.strips:
            text = text.lstrip()
        if not text:
            return
        self.strips = False
        if is_reasoning:
            self._new.reasoning += text
        else:
            self._new.text += text
            self._said.append(text)

    def add_calls(self, calls: list[Call], block_number: int) -> None:
        self._new.first_block = self._new.first_block or block_number
        self._new.calls += calls

    def take_new(self) -> Parts:
        new = self._new
        self._new = Parts()
        return new


class Reader:
    """Reads one answer. Its results do not depend on how the text is cut.

    For that it *holds* back text that may be the start of a delimiter, and all of an open block or header.
    """

    def __init__(self, framing: Framing, accepts: Callable[[list[Call]], bool] = lambda calls: True) -> None:
        """`accepts` says whether calls fit their tools. Those that do not are text."""
        self.call_count = 0
        self.stop_string: str | None = None  # the one that it has met
        self.block_number = 0  # of the latest block that began, from 1
        self._framing = framing
        self._marks = framing.marks
        self._accepts = accepts
        self._delimiters = delimiters_of(framing)
        self._phase = _first_phase(framing)
        self._input = _Input.OPEN
        self._held = ""  # marked text
        self._open: Meaning | None = None  # the block or header with which the held text begins
        self._drops_a_space = framing.drops_a_space
        self._output = _Output(strips=framing.starts_reasoning or framing.has_schema)

    def feed(self, marked: str) -> Parts:
        """Takes more text. Returns what has become certain."""
        if self._drops_a_space and marked:
            marked = marked.removeprefix(" ")
            self._drops_a_space = False
        self._held += marked
        if self._open is not Meaning.BLOCK_OPENS or _MAY_END_A_CALL.search(marked):
            self._advance()
        return self._output.take_new()

    def end(self, marked: str, is_cut: bool) -> Parts:
        """Takes the last text, and returns the rest. `is_cut` says that the model had not finished."""
        self._held += marked
        self._input = _Input.CUT_OFF if is_cut else _Input.FINISHED
        self._advance()
        return self._output.take_new()

    @property
    def is_reasoning(self) -> bool:
        return self._phase is _Phase.REASONING

    @property
    def is_stopped(self) -> bool:
        """Whether it has met a stop string, or the one call that is allowed."""
        return self._phase is _Phase.STOPPED

    @property
    def open_block(self) -> str:
        """The marked text of the block that is being written, unless ordinary text often begins that way."""
        calls = self._framing.calls
        if self._open is not Meaning.BLOCK_OPENS or not calls:
            return ""
        is_weak = self._held.startswith(tuple(map(self._marks.mark, calls.weak_beginnings)))
        if is_weak and not calls.names_a_tool(self._held, self._marks, self._framing.tools):
            return ""
        return self._held

    @property
    def has_calls_in_reasoning(self) -> bool:
        """Whether it holds calls, which would count if the model ended without closing its reasoning."""
        if self._open is not Meaning.BLOCK_OPENS:
            return False
        block = self._read_block(is_whole=False)
        return block is not None and block.is_closed and self._accepts(block.calls)

    def _advance(self) -> None:
        """Reads the held text as far as it can. Each of the steps returns whether it got further."""
        has_moved = True
        while has_moved and self._held and self._phase is not _Phase.STOPPED:
            if self._open is Meaning.BLOCK_OPENS:
                has_moved = self._step_in_block()
            elif self._open is Meaning.HEADER_OPENS:
                has_moved = self._step_in_header()
            elif self._phase is _Phase.TEXT:
                has_moved = self._step_to_next(self._delimiters.in_text)
            elif self._phase is _Phase.REASONING:
                has_moved = self._step_to_next(self._delimiters_in_reasoning())
            elif self._phase is _Phase.ANSWER_START:
                has_moved = self._step_at_start(self._delimiters.at_answer_start)
            else:
                has_moved = self._step_at_start(self._delimiters.at_message_start)

    def _delimiters_in_reasoning(self) -> Table:
        """A model may begin by opening its reasoning once more."""
        delimiters = self._delimiters.in_reasoning
        if self._output.strips and self._framing.reasoning:
            opening = self._marks.mark(self._framing.reasoning.opening)
            if opening.startswith(self._held.lstrip()[: len(opening)]):
                return delimiters | {opening: Meaning.REASONING_OPENS}
        return delimiters

    def _may_grow_into_one(self, text: str, delimiters: Table) -> bool:
        if self._input is not _Input.OPEN:
            return False
        return any(len(each) > len(text) and each.startswith(text) for each in delimiters)

    def _step_at_start(self, delimiters: Table) -> bool:
        """White space before a frame is no text, and neither is that after the last call."""
        rest = self._held.lstrip()
        if self._input is _Input.OPEN and (not rest or self._may_grow_into_one(rest, delimiters)):
            return False
        delimiter = max((each for each in delimiters if rest.startswith(each)), key=len, default="")
        if delimiter or self._output.strips or (self.call_count and not rest):
            self._held = rest
        if delimiter:
            self._enter(delimiter, delimiters[delimiter])
        else:
            self._phase = _Phase.TEXT
        return True

    def _step_to_next(self, delimiters: Table) -> bool:
        """Releases the text before the first delimiter. Of two at one place, the longer counts."""
        held = self._held
        found = [(held.find(each), -len(each), each) for each in delimiters if each in held]
        position, _, delimiter = min(found, default=(len(held), 0, ""))
        earliest = max(len(held) - max(map(len, delimiters), default=0), 0)
        for start in range(earliest, min(position + 1, len(held))):
            if self._may_grow_into_one(held[start:], delimiters):
                self._release(start)
                return False
        self._release(position)
        if delimiter:
            self._enter(delimiter, delimiters[delimiter])
        return bool(delimiter)

    def _enter(self, delimiter: str, meaning: Meaning) -> None:
        """Acts on the delimiter with which the held text begins."""
        if meaning is Meaning.BLOCK_OPENS and self._would_be_a_quotation():
            self._give_up(len(delimiter))
        elif meaning is Meaning.BLOCK_OPENS:
            self._open = meaning
            self.block_number += 1
        elif meaning is Meaning.HEADER_OPENS:
            self._open = meaning
        elif meaning is Meaning.STOP:
            self.stop_string = self._marks.show(delimiter)
            self._phase = _Phase.STOPPED
        else:
            self._held = self._held.removeprefix(delimiter)
            self._phase = _Phase.REASONING if meaning is Meaning.REASONING_OPENS else _Phase.MESSAGE_START
            self._output.strips = self.is_reasoning or not self._output.has_text
            self._output.begin_message()

    def _would_be_a_quotation(self) -> bool:
        return not self.is_reasoning and ends_in_code(self._output.message())

    def _release(self, count: int) -> None:
        self._output.add(self._marks.show(self._held[:count]), self.is_reasoning)
        self._held = self._held[count:]

    def _give_up(self, count: int) -> None:
        """Releases so many characters of what began like a frame, and is none."""
        self._open = None
        if not self.is_reasoning:
            self._phase = _Phase.TEXT
        self._release(count)

    def _step_in_header(self) -> bool:
        assert self._framing.reasoning
        closing = self._marks.mark(frames.literals(self._framing.reasoning.answer_header)[-1])
        _, found, rest = self._held.partition(closing)
        if found:
            self._open = None
            self._held = rest
            return True
        if self._input is _Input.OPEN:
            return False
        self._give_up(1)
        return True

    def _read_block(self, is_whole: bool) -> Block | None:
        """The open block, or None if it is sure to be none."""
        assert self._framing.calls
        try:
            return self._framing.calls.read(self._held, self._marks, self._framing.tools, is_whole)
        except NotACallError:
            return None

    def _is_only_considered(self) -> bool:
        """A call within reasoning is one only if the model ends without closing the reasoning."""
        assert self._framing.reasoning
        closing = self._marks.mark(self._framing.reasoning.closing)
        return self._input is _Input.CUT_OFF or closing in self._held

    def _waits_for_more_of(self, block: Block) -> bool:
        has_its_one_call = bool(block.calls) and not self._framing.is_parallel
        return self._input is _Input.OPEN and not block.is_closed and not has_its_one_call

    def _step_in_block(self) -> bool:
        if self.is_reasoning and self._is_only_considered():
            self._give_up(1)
            return True
        if self.is_reasoning and self._input is _Input.OPEN:
            return False
        block = self._read_block(is_whole=self._input is _Input.FINISHED)
        if block is None:
            self._give_up(1)
        elif self._waits_for_more_of(block):
            return False
        elif block.calls and self._accepts(block.calls):
            self._take_block(block)
        elif self._input is _Input.CUT_OFF and self.open_block:
            self._give_up(len(self._held))  # its arguments may quote another call
        else:
            self._give_up(1)
        return True

    def _take_block(self, block: Block) -> None:
        calls = block.calls if self._framing.is_parallel else block.calls[:1]
        self._output.add_calls(calls, self.block_number)
        self._output.strips = not self._output.has_text
        self.call_count += len(calls)
        self._held = self._held[block.end :]
        self._open = None
        self._phase = _Phase.MESSAGE_START if self._framing.is_parallel else _Phase.STOPPED
