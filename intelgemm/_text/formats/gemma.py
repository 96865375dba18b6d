"""Gemma 4's reasoning and calls. Its arguments are like JSON, with bare keys and a token for quotes."""

import json
import re
from contextlib import suppress
from typing import Any

from intelgemm._base.checks import Json
from intelgemm._text.formats.calls import CallFormat, CallLayout
from intelgemm._text.formats.frames import GAP, SLOT, Frame
from intelgemm._text.formats.notations import Hide, Notation, after_white_space, json_at, to_json
from intelgemm._text.formats.reasoning import ReasoningFormat
from intelgemm._text.grammar import values
from intelgemm._text.grammar.lark import Lark
from intelgemm._text.marks import Marks
from intelgemm._text.schemas import Schema

_QUOTE = '<|"|>'
_OTHER_KEY = r"[^\s{}\[\],:\x22<>]([^\n{}\[\],:\x22<>]{0,126}[^\s{}\[\],:\x22<>])?"


def _written(value: Any, hide: Hide) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{hide(key)}:{_written(each, hide)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_written(each, hide) for each in value) + "]"
    return f"{_QUOTE}{hide(value)}{_QUOTE}" if isinstance(value, str) else to_json(value)


class _Parser:
    """Reads one value from marked text, and moves `position` past it."""

    def __init__(self, text: str, start: int, marks: Marks) -> None:
        self.position = start
        self._text = text
        self._marks = marks
        self._quote = marks.mark(_QUOTE)
        # A key may hold a colon, so it ends at the first one that a value follows.
        value = (
            rf"""\s*(?:{re.escape(self._quote)}|["{{\[]|(?:-?\d[\d.eE+-]*|true|false|null|None)\s*[,}}])"""
        )
        self._bare_key = re.compile(rf"([^\n{{}}]{{1,256}}?)\s*(?=:{value})")

    def _take(self, sign: str) -> bool:
        """Moves past the sign if it comes next. Returns whether it did."""
        self.position = after_white_space(self._text, self.position)
        is_there = self._text.startswith(sign, self.position)
        if is_there:
            self.position += len(sign)
        return is_there

    def _require(self, sign: str) -> None:
        if not self._take(sign):
            raise ValueError(f"{sign} is missing")

    def _rest_of_string(self) -> str:
        end = self._text.index(self._quote, self.position)
        string = self._marks.show(self._text[self.position : end])
        self.position = end + len(self._quote)
        return string

    def _key(self) -> str:
        if self._take(self._quote):
            return self._rest_of_string()
        if self._text.startswith('"', self.position):
            return str(self.value())
        found = self._bare_key.match(self._text, self.position)
        if not found:
            raise ValueError("a key is missing")
        self.position = found.end()
        return self._marks.show(found[1])

    def members_so_far(self) -> Json:
        members: Json = {}
        with suppress(ValueError):
            self._require("{")
            self._rest_of_object(members)
        return members

    def _rest_of_object(self, members: Json) -> Json:
        while not self._take("}"):
            if members:
                self._require(",")
            key = self._key()
            self._require(":")
            members[key] = self.value()
        return members

    def _rest_of_array(self) -> list[Any]:
        items: list[Any] = []
        while not self._take("]"):
            if items:
                self._require(",")
            items.append(self.value())
        return items

    def value(self) -> Any:
        if self._take(self._quote):
            return self._rest_of_string()
        if self._take("{"):
            return self._rest_of_object({})
        if self._take("["):
            return self._rest_of_array()
        if self._take("None"):  # as its template writes null
            return None
        value, self.position = json_at(self._text, self.position, self._marks)
        return value


class _Values(values.Values):
    def constants(self, values: list[Any]) -> str:
        strings = [json.dumps(value) for value in values if isinstance(value, str)]
        others = [_written(value, str) for value in values if not isinstance(value, str)]
        if None in values:
            others.append("None")
        choices = [self._quoted(" | ".join(strings))] if strings else []
        return self.lark.rule(*choices, *map(self.lark.literal, others))

    def _quoted(self, text: str) -> str:
        return f"{self.lark.literal(_QUOTE)} {self.lark.closed(text, _QUOTE)}"

    def string(self, alternative: Json) -> str:
        return self._quoted(values.string_terminal(alternative, in_json=False))

    def key(self, name: str) -> str:
        return self.lark.rule(json.dumps(name), self._quoted(json.dumps(name)))

    def other_key(self, names: list[str]) -> str:
        return values.other_bare_key(self.lark, names, _OTHER_KEY)


class _GemmaNotation(Notation):
    def literals(self) -> list[str]:
        return [_QUOTE]

    def write(self, arguments: Json, hide: Hide) -> str:
        return _written(arguments, hide)

    def read(self, text: str, start: int, marks: Marks, schema: Schema, tail: Frame) -> tuple[Any, int]:
        parser = _Parser(text, start, marks)
        return parser.value(), parser.position

    def preview(self, text: str, start: int, marks: Marks, schema: Schema, tail: Frame) -> Any:
        quote = marks.mark(_QUOTE)
        if text.count(quote, start) % 2:  # it ends in a string, and perhaps in a part of that one's quote
            text = text[: max(len(text) - len(quote), text.rindex(quote) + len(quote))] + quote
        return _Parser(text, start, marks).members_so_far()

    def grammar(self, lark: Lark, schema: Schema) -> str:
        return _Values(lark, schema).whole()


REASONING = ReasoningFormat(
    signs=("<channel|>",), opening="<|channel>thought", closing="<channel|>", padding="\n"
)

CALLS = CallFormat(
    name="Gemma 4",
    signs=("<|tool_call>",),
    opening=("<|tool_call>", GAP),
    layout=CallLayout(head=("call:", SLOT, GAP), notation=_GemmaNotation()),
    closing=(GAP, "<tool_call|>"),
    between_blocks=GAP,
)
