"""One answer as a list of items, each reasoning, text or a call, and as the steps that build it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from intelgemm._server.dialect import OBJECT_BYTES
from intelgemm._text.call_parts import CallPart
from intelgemm._text.replies import Ending, Piece


@dataclass
class Item:
    kind: Literal["reasoning", "text", "call"]
    index: int
    call_id: str = ""
    name: str = ""
    parts: list[str] = field(default_factory=list)
    state: Literal["open", "whole", "broken"] = "open"  # text that was cut off is broken too

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.parts)


class Step(NamedTuple):
    action: Literal["opens", "grows", "closes"]
    item: Item
    text: str = ""


class Items:
    """At most one item is open, and that is the last."""

    def __init__(self) -> None:
        self.all: list[Item] = []
        self.ending: Ending | None = None

    def steps(self, piece: Piece) -> Iterator[Step]:
        """Adds the piece. Each step is yielded just after it has changed its item."""
        calls = list(piece.calls)
        if calls and self.all and calls[0].id == self.all[-1].call_id:
            yield from self._add_call(calls.pop(0))
        if piece.reasoning:
            yield from self._add(Item("reasoning", len(self.all)), piece.reasoning)
        if piece.text:
            yield from self._add(Item("text", len(self.all)), piece.text)
        for call in calls:
            yield from self._add_call(call)
        if piece.ending:
            self.ending = piece.ending
            yield from self._close("broken" if piece.ending.reason == "length" else "whole")

    def keep(self, piece: Piece) -> int:
        """Adds the piece, and returns about how many bytes that takes."""
        return sum(len(step.text) + OBJECT_BYTES for step in self.steps(piece))

    def _add_call(self, call: CallPart) -> Iterator[Step]:
        yield from self._add(Item("call", len(self.all), call.id, call.name), call.arguments)
        if call.state != "open":
            yield from self._close(call.state)

    def _add(self, new: Item, text: str) -> Iterator[Step]:
        """The text goes to the open item, if that is like the new one."""
        last = self.all[-1] if self.all else None
        if not (last and last.state == "open" and (last.kind, last.call_id) == (new.kind, new.call_id)):
            yield from self._close("whole")
            self.all.append(new)
            yield Step("opens", new)
        if text:
            self.all[-1].parts.append(text)
            yield Step("grows", self.all[-1], text)

    def _close(self, state: Literal["whole", "broken"]) -> Iterator[Step]:
        if self.all and self.all[-1].state == "open":
            self.all[-1].state = state
            yield Step("closes", self.all[-1])
