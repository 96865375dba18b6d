"""Splits a model's text, as it comes, into its reasoning, its answer and its tool calls."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

from intelgemm._text.formats import frames
from intelgemm._text.formats.calls import Block, Call, CallFormat, Tools
from intelgemm._text.formats.notations import NotACallError
from intelgemm._text.formats.reasoning import ReasoningFormat
from intelgemm._text.markdown import ends_in_code
from intelgemm._text.marks import ANY_MARK, Marks

_MAY_END_A_CALL = re.compile(f"[}}>\\]{ANY_MARK}]")


@dataclass(frozen=True)
class Framing:
    """What to look for in an answer."""

    marks: Marks
    stops: tuple[str, ...] = ()
    reasoning: ReasoningFormat | None = None
    starts_reasoning: bool = False  # the prompt has opened it
    drops_a_space: bool = False  # which the tokenizer puts before a first word
    calls: CallFormat | None = None
    tools: Tools = field(default_factory=dict)
    is_parallel: bool = True  # or else the answer ends with its first call
    has_schema: bool = False  # then its text is JSON, in which nothing is a sign


@dataclass
class Parts:
    text: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)


class _Sign(Enum):
    STOP = auto()
    REASONING_OPENS = auto()
    REASONING_CLOSES = auto()
    BLOCK_OPENS = auto()
    HEADER_OPENS = auto()
    SILENT = auto()


class Reader:
    """It holds back what may be the start of a sign. Its results do not depend on how the text is cut."""

    def __init__(self, framing: Framing, accepts: Callable[[list[Call]], bool] = lambda calls: True) -> None:
        """`accepts` says whether calls fit their tools. Those that do not are text."""
        self.is_reasoning = framing.starts_reasoning
        self.is_stopped = False
        self.call_count = 0
        self.blocks_begun = 0
        self._framing = framing
        self._marks = framing.marks
        self._accepts = accepts
        self._held = ""  # marked text
        self._open: _Sign | None = None  # the block or header with which it begins
        self._new = Parts()
        self._said: list[str] = []
        self._message_start = 0  # in `_said`, where an answer is several messages
        self._is_at_start = bool(framing.reasoning or framing.calls or framing.has_schema)  # of a message
        self._strips = framing.starts_reasoning or framing.has_schema  # the white space at the start
        self._drops_a_space = framing.drops_a_space
        self._may_reason = not framing.starts_reasoning
        self._is_last = self._is_cut = False
        self._in_reasoning = self._signs_in_reasoning()
        self._in_text = self._signs_in_text()

    def feed(self, marked: str) -> Parts:
        if self._drops_a_space and marked:
            marked = marked.removeprefix(" ")
            self._drops_a_space = False
        self._held += marked
        if self._open is not _Sign.BLOCK_OPENS or _MAY_END_A_CALL.search(marked):
            self._advance()
        return self._take_new()

    def end(self, marked: str, is_cut: bool) -> Parts:
        """`is_cut` says that the model had not finished."""
        self._held += marked
        self._is_last, self._is_cut = True, is_cut
        self._advance()
        return self._take_new()

    @property
    def open_block(self) -> str:
        """The marked text of the block that is being written, if it is more than a weak beginning."""
        calls = self._framing.calls
        if self._open is not _Sign.BLOCK_OPENS or not calls:
            return ""
        is_weak = self._held.startswith(tuple(map(self._marks.mark, calls.weak_beginnings)))
        return (
            self._held
            if not is_weak or calls.names_a_tool(self._held, self._marks, self._framing.tools)
            else ""
        )

    @property
    def has_calls_in_reasoning(self) -> bool:
        """They count if the model ends without closing it."""
        block = self._read_block(is_whole=False) if self._open is _Sign.BLOCK_OPENS else None
        return bool(block and block.is_closed and self._accepts(block.calls))

    def _take_new(self) -> Parts:
        new, self._new = self._new, Parts()
        return new

    def _block_signs(self, weak: bool) -> dict[str, _Sign]:
        calls = self._framing.calls
        beginnings = (
            [text for text in calls.beginnings() if (text in calls.weak_beginnings) == weak] if calls else []
        )
        return dict.fromkeys(map(self._marks.mark, beginnings), _Sign.BLOCK_OPENS)

    def _signs_in_reasoning(self) -> dict[str, _Sign]:
        reasoning = self._framing.reasoning
        closing = {self._marks.mark(reasoning.closing): _Sign.REASONING_CLOSES} if reasoning else {}
        return self._block_signs(weak=False) | closing

    def _signs_in_text(self) -> dict[str, _Sign]:
        signs, reasoning = self._block_signs(weak=False), self._framing.reasoning
        if reasoning and reasoning.next_message:
            signs |= dict.fromkeys(map(self._marks.mark, reasoning.silent_frames), _Sign.SILENT)
            signs[self._marks.mark(reasoning.opening)] = _Sign.REASONING_OPENS
            signs[self._marks.mark(frames.beginnings(reasoning.answer_header)[0])] = _Sign.HEADER_OPENS
        return signs

    def _signs_at_start(self) -> dict[str, _Sign]:
        signs, reasoning = self._in_text | self._block_signs(weak=True), self._framing.reasoning
        if reasoning and self._may_reason:
            signs[self._marks.mark(reasoning.opening)] = _Sign.REASONING_OPENS
            signs[self._marks.mark(reasoning.closing)] = _Sign.SILENT  # it may close what nobody opened
        return signs

    def _signs(self) -> dict[str, _Sign]:
        if self.is_reasoning and self._framing.reasoning:
            opening = self._marks.mark(self._framing.reasoning.opening)
            is_opened_again = self._strips and opening.startswith(self._held.lstrip()[: len(opening)])
            return (
                self._in_reasoning | {opening: _Sign.REASONING_OPENS}
                if is_opened_again
                else self._in_reasoning
            )
        if self._framing.has_schema:
            return {}
        stops = self._framing.stops
        return self._in_text | dict.fromkeys((*stops, *map(self._marks.mark, stops)), _Sign.STOP)

    def _advance(self) -> None:
        """Each of the steps returns whether it got further."""
        has_moved = True
        while has_moved and self._held and not self.is_stopped:
            if self._open is _Sign.BLOCK_OPENS:
                has_moved = self._step_in_block()
            elif self._open is _Sign.HEADER_OPENS:
                has_moved = self._step_in_header()
            elif self._is_at_start and not self.is_reasoning:
                has_moved = self._step_at_start()
            else:
                has_moved = self._step_to_next_sign()

    def _may_grow_into_one(self, text: str, signs: dict[str, _Sign]) -> bool:
        return not self._is_last and any(len(sign) > len(text) and sign.startswith(text) for sign in signs)

    def _step_at_start(self) -> bool:
        """White space before a frame is no text."""
        rest, signs = self._held.lstrip(), self._signs_at_start()
        if not self._is_last and (not rest or self._may_grow_into_one(rest, signs)):
            return False
        sign = max((sign for sign in signs if rest.startswith(sign)), key=len, default="")
        if sign or self._strips or (self.call_count and not rest):
            self._held = rest
        if sign:
            self._enter(sign, signs[sign])
        else:
            self._is_at_start = self._may_reason = False
        return True

    def _step_to_next_sign(self) -> bool:
        signs, held = self._signs(), self._held
        found = [(held.find(sign), -len(sign), sign) for sign in signs if sign in held]
        position, _, sign = min(found, default=(len(held), 0, ""))
        earliest = max(len(held) - max(map(len, signs), default=0), 0)
        for start in range(earliest, min(position + 1, len(held))):
            if self._may_grow_into_one(held[start:], signs):
                self._release(start)
                return False
        self._release(position)
        if sign:
            self._enter(sign, signs[sign])
        return bool(sign)

    def _enter(self, text: str, sign: _Sign) -> None:
        """The held text begins with the sign."""
        if sign is _Sign.BLOCK_OPENS and self._would_be_a_quotation():
            self._give_up(len(text))
        elif sign in (_Sign.BLOCK_OPENS, _Sign.HEADER_OPENS):
            self._open = sign
            self.blocks_begun += sign is _Sign.BLOCK_OPENS
        else:
            self._held = self._held[len(text) :]
            self.is_stopped = sign is _Sign.STOP
            self.is_reasoning = sign is _Sign.REASONING_OPENS
            self._may_reason = False
            self._is_at_start = True
            self._strips = self.is_reasoning or not self._said
            self._message_start = len(self._said)

    def _would_be_a_quotation(self) -> bool:
        return not self.is_reasoning and ends_in_code("".join(self._said[self._message_start :]))

    def _release(self, count: int) -> None:
        text = self._marks.show(self._held[:count])
        self._held = self._held[count:]
        if self._strips:
            text = text.lstrip()
        if not text:
            return
        self._strips = False
        if self.is_reasoning:
            self._new.reasoning += text
        else:
            self._new.text += text
            self._said.append(text)

    def _give_up(self, count: int) -> None:
        """What began like a frame is none."""
        self._open = None
        self._is_at_start = self._may_reason = False
        self._release(count)

    def _step_in_header(self) -> bool:
        assert self._framing.reasoning
        closing = self._marks.mark(frames.literals(self._framing.reasoning.answer_header)[-1])
        _, found, rest = self._held.partition(closing)
        if found:
            self._open = None
            self._held = rest
        elif self._is_last:
            self._give_up(1)
        return bool(found) or self._is_last

    def _read_block(self, is_whole: bool) -> Block | None:
        """None if it is sure that there is none."""
        assert self._framing.calls
        try:
            return self._framing.calls.read(self._held, self._marks, self._framing.tools, is_whole)
        except NotACallError:
            return None

    def _is_only_considered(self) -> bool:
        """A call within reasoning is one only if the model ends without closing the reasoning."""
        assert self._framing.reasoning
        return self._is_cut or self._marks.mark(self._framing.reasoning.closing) in self._held

    def _step_in_block(self) -> bool:
        if self.is_reasoning and self._is_only_considered():
            self._give_up(1)
            return True
        if self.is_reasoning and not self._is_last:
            return False
        block = self._read_block(is_whole=self._is_last and not self._is_cut)
        is_enough = block and (block.is_closed or (block.calls and not self._framing.is_parallel))
        if block and not (is_enough or self._is_last):
            return False
        if block and block.calls and self._accepts(block.calls):
            self._take_block(block)
        else:
            # A call that was cut off may quote another in its arguments.
            self._give_up(len(self._held) if block and self._is_cut and self.open_block else 1)
        return True

    def _take_block(self, block: Block) -> None:
        calls = block.calls if self._framing.is_parallel else block.calls[:1]
        self._new.calls += calls
        self.call_count += len(calls)
        self._held = self._held[block.end :]
        self._open = None
        self.is_reasoning = self._may_reason = False
        self.is_stopped = not self._framing.is_parallel
        self._is_at_start = True
        self._strips = not self._said
