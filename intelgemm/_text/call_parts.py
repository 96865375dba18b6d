"""Gives an answer's calls their ids, and cuts their arguments into parts that can be streamed."""

import json
from dataclasses import dataclass
from typing import Literal, NamedTuple

from intelgemm._base.checks import Json
from intelgemm._text.formats import known
from intelgemm._text.formats.calls import Call
from intelgemm._text.formats.notations import to_json
from intelgemm._text.framing import Framing
from intelgemm._text.reader import Parts, Reader

_LEAST_GROWTH = 1 + 1 / 128  # of a block between two looks, since each reads all of it


class CallPart(NamedTuple):
    """More of a call's arguments, as JSON. A call that is not streamed is one whole part.

    A call that began well may turn out `broken`, or be cut off. Its arguments then never become valid JSON.
    """

    id: str
    name: str
    arguments: str
    state: Literal["open", "whole", "broken"] = "whole"

    def in_openais_form(self) -> Json:
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


@dataclass
class _Begun:
    block_number: int
    id: str
    name: str
    sent: str = ""
    preview: str = ""  # whole JSON that starts with what was sent

    def leads_to(self, name: str, arguments: str) -> bool:
        return name == self.name and arguments.startswith(self.sent)

    def completed(self, call: Call) -> str | None:
        """JSON for the call's arguments that starts with what was sent, if there is any.

        A value may turn out to be another, as when its key is repeated. Then all members are sent again.
        """
        arguments = to_json(call.arguments)
        if self.leads_to(call.name, arguments):
            return arguments
        repeated = f"{self.preview[:-1]}, {arguments[1:]}"
        is_same = call.name == self.name and call.arguments and json.loads(repeated) == call.arguments
        return repeated if is_same else None

    def part(self, arguments: str, state: Literal["open", "whole", "broken"]) -> CallPart:
        return CallPart(self.id, self.name, arguments[len(self.sent) :], state)


def _whole(call: Call) -> CallPart:
    return CallPart(known.new_call_id(), call.name, to_json(call.arguments))


class CallCutter:
    """Follows a reader. If it `streams`, the first call of each block comes in parts."""

    def __init__(self, reader: Reader, framing: Framing, streams: bool) -> None:
        self._reader = reader
        self._framing = framing
        self._streams = streams and framing.calls is not None
        self._begun: _Begun | None = None
        self._last_look = 0, 0  # the number of a block, and its length then

    def parts(self, read: Parts) -> list[CallPart]:
        """What the reader's latest result adds."""
        if not self._streams:
            return list(map(_whole, read.calls))
        block = "" if self._reader.is_reasoning else self._reader.open_block
        calls = list(read.calls)
        parts = []
        begun = self._begun
        if begun and (not block or begun.block_number != self._reader.block_number):
            self._begun = None
            arguments = begun.completed(calls[0]) if read.first_block == begun.block_number else None
            if arguments:
                parts.append(begun.part(arguments, "whole"))
                del calls[0]
            else:
                parts.append(begun.part("", "broken"))
        return [*parts, *map(_whole, calls), *(self._more_of(block) if block else [])]

    def _more_of(self, block: str) -> list[CallPart]:
        assert self._framing.calls
        number = self._reader.block_number
        if number == self._last_look[0] and len(block) < self._last_look[1] * _LEAST_GROWTH:
            return []
        self._last_look = number, len(block)
        call = self._framing.calls.preview(block, self._framing.marks, self._framing.tools)
        preview = to_json(call.arguments) if call else ""
        certain = preview.rpartition('"')[0]  # a number after the last string may still get more digits
        if not (call and certain):
            return []
        begun = self._begun = self._begun or _Begun(number, known.new_call_id(), call.name)
        if certain == begun.sent or not begun.leads_to(call.name, certain):
            return []
        part = begun.part(certain, "open")
        begun.sent = certain
        begun.preview = preview
        return [part]
