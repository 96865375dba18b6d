"""The ways to write a call's arguments: as JSON, or as pairs of a key and a value in tags."""

import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from intelgemm._base.checks import Json
from intelgemm._text import schemas
from intelgemm._text.formats import frames
from intelgemm._text.formats.frames import Frame
from intelgemm._text.grammar import values
from intelgemm._text.grammar.lark import ANY_TEXT, Lark
from intelgemm._text.marks import Marks
from intelgemm._text.schemas import Schema, UnenforceableError

Hide = Callable[[str], str]  # applied to all of a user's text, so that it cannot pass for a frame
_KEY = r'[^<>"\n]{1,128}'
# As a template's `string` filter writes them.
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}


class NotACallError(Exception):
    """No more text would make it a call. A plain ValueError only says that it is none so far."""


class Notation(ABC):
    @abstractmethod
    def write(self, arguments: Json, hide: Hide) -> str: ...

    @abstractmethod
    def read(self, text: str, start: int, marks: Marks, schema: Schema, tail: Frame) -> tuple[Any, int]:
        """From marked text: the arguments, and where they end. `tail` is what follows them."""

    @abstractmethod
    def preview(self, text: str, start: int, marks: Marks, schema: Schema, tail: Frame) -> Any:
        """The arguments so far, from text that goes on. Only their last value may still change."""

    @abstractmethod
    def grammar(self, lark: Lark, schema: Schema) -> str: ...

    def literals(self) -> list[str]:
        return []


def to_json(value: Any) -> str:
    """JSON with its letters unescaped. Only half of a surrogate pair stays an escape."""
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()


def _finite(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(f"{text} is no number of JSON")
    return number


_DECODER = json.JSONDecoder(strict=False, parse_float=_finite, parse_constant=_finite)
_WHITE_SPACE = re.compile(r"\s*")


def after_white_space(text: str, start: int) -> int:
    found = _WHITE_SPACE.match(text, start)
    return found.end() if found else start


def json_at(text: str, start: int, marks: Marks) -> tuple[Any, int]:
    """The value, and where it ends."""
    start = after_white_space(text, start)
    _, end = _DECODER.raw_decode(text, start)
    return _DECODER.decode(marks.show(text[start:end])), end


class JsonNotation(Notation):
    def write(self, arguments: Json, hide: Hide) -> str:
        return hide(to_json(arguments))

    def read(self, text: str, start: int, marks: Marks, schema: Schema, tail: Frame) -> tuple[Any, int]:
        return json_at(text, start, marks)

    def preview(self, text: str, start: int, marks: Marks, schema: Schema, tail: Frame) -> Any:
        from jiter import from_json  # only the server asks, and its extra has this

        data = marks.show(text[start:]).encode()
        return from_json(data, partial_mode="trailing-strings", allow_inf_nan=False, cache_mode=False)

    def grammar(self, lark: Lark, schema: Schema) -> str:
        return values.json_value(lark, schema)


JSON = JsonNotation()


def _parsed(text: str) -> Any:
    return _PYTHON_CONSTANTS[text.strip()] if text.strip() in _PYTHON_CONSTANTS else _DECODER.decode(text)


def _typed(text: str, schema: Schema, key: str) -> Any:
    """The value of an argument's bare text. That is a string or JSON, and only the schema can say which."""
    try:
        value = _parsed(text)
    except ValueError:
        return text
    try:
        objects = schema.alternatives(schema.root)
        allowed = [each for one in objects for each in schema.alternatives(schemas.property_of(one, key))]
        value_fits = any(schema.may_fit(value, each) for each in allowed)
        text_fits = any(schema.may_fit(text, each) for each in allowed)
    except (AttributeError, TypeError, UnenforceableError):  # a tool that is not strict may have any schema
        allowed = [{"type": "string"}]
        value_fits = text_fits = True
    strings = [each for each in allowed if each["type"] == "string"]
    if not strings:
        return value
    if not value_fits:
        return text
    if not text_fits:
        return value
    # Both fit, so it stays text where parsing would lose something: quotes, or the 0 of version 3.10.
    if isinstance(value, str):
        return text
    takes_any_text = any(not each.keys() & {"pattern", "format"} for each in strings)
    if takes_any_text and type(value) in (int, float) and json.dumps(value) != text:
        return text
    return value


def _takes_only_strings(schema: Schema, key: str) -> bool:
    declared = schema.root.get("properties", {}).get(key) if isinstance(schema.root, dict) else None
    return isinstance(declared, dict) and declared.get("type") == "string"


class _OpenValue(NamedTuple):
    key: str
    marked: str
    is_a_string: bool


@dataclass(frozen=True)
class Pairs(Notation):
    """A string has no quotes and no escapes. Any other value is JSON."""

    opening: Frame  # with the key
    closing: str
    separator: frames.Gap  # after each pair
    padding: str = ""  # on both sides of a value
    string_opening: Frame | None = None  # where the format says which values are strings

    def literals(self) -> list[str]:
        return [*frames.literals(self.opening + (self.string_opening or ())), self.closing]

    def _opening_for(self, is_string: bool) -> Frame:
        return self.string_opening if is_string and self.string_opening else self.opening

    def write(self, arguments: Json, hide: Hide) -> str:
        pairs = []
        for key, value in arguments.items():
            is_string = isinstance(value, str)
            opening = frames.written(self._opening_for(is_string), hide(key))
            text = hide(value if is_string else to_json(value))
            pairs.append(f"{opening}{self.padding}{text}{self.padding}{self.closing}{self.separator.written}")
        return "".join(pairs)

    def read(self, text: str, start: int, marks: Marks, schema: Schema, tail: Frame) -> tuple[Any, int]:
        arguments, end = self._read_pairs(text, start, marks, schema, tail)
        if isinstance(end, _OpenValue):
            raise ValueError("a value has no end")
        return arguments, end

    def preview(self, text: str, start: int, marks: Marks, schema: Schema, tail: Frame) -> Any:
        arguments, end = self._read_pairs(text, start, marks, schema, tail)
        if not (isinstance(end, _OpenValue) and end.is_a_string):
            return arguments
        closing = marks.mark(self.closing)
        certain = end.marked.partition(closing)[0][: -len(self.padding + closing)]
        return arguments | {end.key: marks.show(certain).removeprefix(self.padding)}

    def _read_pairs(
        self, text: str, start: int, marks: Marks, schema: Schema, tail: Frame
    ) -> tuple[Json, int | _OpenValue]:
        """The whole pairs, and where they end or the value in which the text ends."""
        plain = re.compile(frames.pattern_of(self.opening, marks, f"({_KEY}?)"))
        of_string = re.compile(frames.pattern_of(self._opening_for(is_string=True), marks, f"({_KEY}?)"))
        next_key = marks.mark(frames.beginnings(self.opening)[0])
        # A value may hold its own closing tag, unless what follows that goes on with the call.
        following = f"{re.escape(next_key)}|{re.escape(marks.mark(frames.beginnings(tail)[0]))}"
        closing = re.compile(rf"{re.escape(marks.mark(self.closing))}(?=\s*(?:{following}))")
        arguments: Json = {}
        while True:
            position = after_white_space(text, start)
            opened = plain.match(text, position) or of_string.match(text, position)
            if not opened:
                return arguments, position
            key = marks.show(opened[1])
            closed = closing.search(text, opened.end())
            if not closed:
                is_a_string = (
                    opened.re is not plain if self.string_opening else _takes_only_strings(schema, key)
                )
                return arguments, _OpenValue(key, text[opened.end() :], is_a_string)
            marked = text[opened.end() : closed.start()]
            if next_key in marked:
                raise NotACallError
            value = marks.show(marked).removeprefix(self.padding).removesuffix(self.padding)
            if self.string_opening is None:
                arguments[key] = _typed(value, schema, key)
            else:
                arguments[key] = _parsed(value) if opened.re is plain else value
            start = closed.end()

    def grammar(self, lark: Lark, schema: Schema) -> str:
        grammar = values.Values(lark, schema)
        objects = [self._members(grammar, each) for each in grammar.alternatives(schema.root)]
        if not objects:
            raise UnenforceableError("no object fits it")
        grammar.finish()
        return f"{lark.rule(*objects)} {lark.gap}"

    def _members(self, grammar: values.Values, alternative: Json) -> str:
        lark = grammar.lark
        if "enum" in alternative:
            return lark.rule(*(lark.literal(self.write(each, str).rstrip()) for each in alternative["enum"]))
        required, optional, others = grammar.members_of(alternative)
        names = list(required | alternative.get("properties", {}))
        for name in names:
            if not re.fullmatch(_KEY, name):
                raise UnenforceableError(f"this model's calls cannot have the key {name!r:.60}")
        other_key = values.other_bare_key(lark, names, _KEY)
        return lark.any_order(
            required=[self._pair(grammar, json.dumps(key), each) for key, each in required.items()],
            optional=[self._pair(grammar, json.dumps(key), each) for key, each in optional.items()],
            repeated=[] if others is None else [self._pair(grammar, other_key, others)],
            separator=lark.gap,
            counts=values.member_counts(alternative, len(required), len(optional)),
        )

    def _pair(self, grammar: values.Values, key: str, schema: Any) -> str:
        lark = grammar.lark
        alternatives = grammar.alternatives(schema)
        if not alternatives:
            raise UnenforceableError(f"no value fits {key}")
        choices = []
        for alternative in alternatives:
            is_string = alternative["type"] == "string"
            opening = frames.grammar_of(self._opening_for(is_string), lark, key)
            if is_string and not alternative.keys() & {"enum", "pattern", "format", "minLength", "maxLength"}:
                choices.append(f"{opening} {self._closed(lark, ANY_TEXT, padding='')}")
                if self.string_opening is None:  # then every other value is such text too
                    return choices[-1]
            else:
                choices.append(f"{opening} {lark.literal(self.padding)} {self._value(grammar, alternative)}")
        return lark.rule(*choices)

    def _closed(self, lark: Lark, text: str, padding: str) -> str:
        return lark.closed(
            text, self.closing, padding=padding, next_opening=frames.beginnings(self.opening)[0]
        )

    def _value(self, grammar: values.Values, alternative: Json) -> str:
        lark = grammar.lark
        constants = grammar.constants_of(alternative)
        if constants:
            spellings = [value if isinstance(value, str) else to_json(value) for value in constants]
            spellings += [str(value) for value in constants if value is None or isinstance(value, bool)]
            return self._closed(lark, " | ".join(map(json.dumps, spellings)), self.padding)
        if alternative["type"] == "string":
            return self._closed(lark, values.string_terminal(alternative, in_json=False), self.padding)
        return f"{grammar.of_alternative(alternative)} {lark.literal(self.padding + self.closing)}"
