"""The grammar of the JSON values that fit a schema, with keys in any order and any usual white space."""

import json
import math
import re
from typing import Any

from intelgemm._base import checks
from intelgemm._base.checks import Json
from intelgemm._text import schemas
from intelgemm._text.grammar import numbers, patterns
from intelgemm._text.grammar.lark import WHITE_SPACE, Lark, escaped
from intelgemm._text.schemas import IntricateError, Schema, UnenforceableError

_INTEGER = "-?(0|[1-9][0-9]*)"
_NUMBER = _INTEGER + r"(\.[0-9]+)?([eE][+-]?[0-9]{1,2}|[eE]-[0-9]{3})?"  # a larger exponent may overflow
_BOUNDS = "minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"
_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DATE = rf"(\d{{4}}-({_DAY})|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?"
_ZONE = r"([zZ]|[+-]([01]\d|2[0-3]):[0-5]\d)"
_BARE_FORMATS = {
    "date": _DATE,
    "time": _TIME + _ZONE,
    "date-time": f"{_DATE}[tT]{_TIME}{_ZONE}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
# Any other format, such as pydantic's `path`, only describes its string.
_FORMATS = (*_BARE_FORMATS, "duration", "email", "hostname", "ipv4", "ipv6", "uri")
_MAX_RULES = 10_000
_MAX_PATTERN = 4096
_COMPACT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_FLEXIBLE = {
    "item_separator": ",",
    "key_separator": ":",
    "whitespace_pattern": WHITE_SPACE,
    "whitespace_flexible": True,
    "json_allow_general_unicode_escapes": True,
}


def _rounded_inwards(keyword: str, bound: Any) -> Any:
    """The library holds a bound as a float."""
    if type(bound) is not int or abs(bound) >= 1 << 1000 or float(bound) == bound:
        return bound
    is_lower = keyword in ("minimum", "exclusiveMinimum")
    is_inside = float(bound) > bound if is_lower else float(bound) < bound
    return int(float(bound) if is_inside else math.nextafter(bound, math.inf if is_lower else -math.inf))


def _for_the_library(schema: Json | bool, options: Json) -> str:
    """An expression for llguidance's own grammar of the schema."""
    if isinstance(schema, bool):
        schema = {} if schema else {"not": {}}
    copy = json.loads(json.dumps(schema))
    for each in schemas.within(copy):
        if len(str(each.get("pattern", ""))) > _MAX_PATTERN:
            raise UnenforceableError(f"a pattern may have up to {_MAX_PATTERN} characters")
        each.pop("$id", None)  # references are resolved against the whole document
        if each.get("format") not in _FORMATS:
            each.pop("format", None)
        for keyword in _BOUNDS:
            if keyword in each:
                each[keyword] = _rounded_inwards(keyword, each[keyword])
    return f"%json {json.dumps(copy | {'x-guidance': _COMPACT | options})}"


def _cause(message: str) -> str:
    """The cause in an error of the library's, without the listing of the grammar that follows it."""
    cause = re.split(r"\n\s*\d+ \|", message, maxsplit=1)[0].rpartition("JSON schema: ")[2]
    return " ".join(cause.partition("Enable '")[0].split())[:300]  # its own options are not the user's


def require_enforceable(schema: Schema) -> None:
    """The library knows JSON Schema's every keyword, and refuses those that no grammar can express."""
    with checks.importing("text", "a schema"):
        import llguidance
    schema.require_limited_depth()
    grammar = f"start: {_for_the_library(schema.root, {})}"
    is_error, messages = llguidance.LLMatcher.validate_grammar_with_warnings(grammar)
    if is_error:
        raise UnenforceableError(_cause(messages[0]))


def json_value(lark: Lark, schema: Schema) -> str:
    """The few schemas that `Values` cannot follow get the library's grammar, with keys in order."""
    try:
        return Values(lark, schema).whole()
    except IntricateError:
        # The library would round a long constant to a float, and so force another value.
        if isinstance(schema.root, dict) and any(map(_has_a_long_integer, schemas.within(schema.root))):
            raise
        return lark.rule(_for_the_library(schema.root, _FLEXIBLE))


def _has_a_long_integer(schema: Json) -> bool:
    values = [schema.get("const"), *schema.get("enum", ())]
    return any(type(value) is int and abs(value) > 1 << 53 for value in values)


def string_terminal(alternative: Json, in_json: bool) -> str:
    """What stands between a string's quotes."""
    least = int(alternative.get("minLength", 0))
    most = alternative.get("maxLength")
    lengths = f"/{patterns.any_character(in_json)}{{{least},{'' if most is None else int(most)}}}/"
    wanted = [alternative["pattern"]] if "pattern" in alternative else []
    if alternative.get("format") in _BARE_FORMATS:
        wanted.append(f"^{_BARE_FORMATS[alternative['format']]}$")
    return " & ".join([*(f"/{patterns.whole_string(each, in_json)}/" for each in wanted), lengths])


def _json_spellings(value: Any) -> str:
    spellings = [json.dumps(value, ensure_ascii=is_ascii) for is_ascii in (False, True)]
    spellings.append(json.dumps(value, ensure_ascii=False, separators=(",", ":")))
    valid = (each.encode(errors="backslashreplace").decode() for each in spellings)
    return " | ".join(map(json.dumps, dict.fromkeys(valid)))


class Values:
    """Writes the rules for a schema's values.

    A notation that differs from JSON overrides `constants`, `string`, `key` and `other_key`.
    """

    def __init__(self, lark: Lark, schema: Schema) -> None:
        self.lark = lark
        self.schema = schema
        self._names: dict[int, str] = {}
        self._unwritten: list[tuple[str, list[Json]]] = []  # a list, since recursion would run out of stack
        self._written: list[tuple[str, str]] = []

    def whole(self) -> str:
        name = self.value(self.schema.root)
        self.finish()
        return name

    def finish(self) -> None:
        """Writes the rules of all the values that were asked for."""
        while self._unwritten:
            name, alternatives = self._unwritten.pop()
            self._written.append((name, " | ".join(map(self.of_alternative, alternatives))))
        for name, body in self._written:
            self.lark.define(name, body)

    def alternatives(self, schema: Any) -> list[Json]:
        """Those that some value fits, with only such values in their enums."""
        possible = []
        for each in self.schema.alternatives(schema):
            if "enum" in each:
                if "pattern" in each and each["type"] == "string":
                    raise IntricateError("an enum with a pattern is not supported here")
                listed = each.pop("enum")
                each["enum"] = [value for value in listed if self.schema.may_fit(value, each)]
            if each.get("enum") != []:
                possible.append(each)
        return possible

    def value(self, schema: Any) -> str:
        key = id(schema)  # the schema keeps every part that it has looked at alive
        if key not in self._names:
            alternatives = self.alternatives(schema)
            if not alternatives:
                raise UnenforceableError("it requires a value that nothing fits")
            if len(self._names) > _MAX_RULES:
                raise IntricateError(f"it has more than {_MAX_RULES} parts")
            self._names[key] = self.lark.new_name()
            self._unwritten.append((self._names[key], alternatives))
        return self._names[key]

    def of_alternative(self, alternative: Json) -> str:
        constants = self.constants_of(alternative)
        if constants:
            return self.constants(constants)
        writers = {"object": self._object, "array": self._array, "string": self.string}
        return writers.get(alternative["type"], self._number)(alternative)

    @staticmethod
    def constants_of(alternative: Json) -> list[Any]:
        """Its values, if they can be listed."""
        by_type: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
        return list(alternative.get("enum", by_type.get(alternative["type"], [])))

    def constants(self, values: list[Any]) -> str:
        return self.lark.terminal(*map(_json_spellings, values))

    def string(self, alternative: Json) -> str:
        has_a_format = alternative.get("format") in _FORMATS
        only_the_library_knows_it = has_a_format and alternative["format"] not in _BARE_FORMATS
        if not only_the_library_knows_it and ("pattern" in alternative or not has_a_format):
            try:
                return self.lark.terminal(f'"\\"" ({string_terminal(alternative, in_json=True)}) "\\""')
            except UnenforceableError:
                pass  # the library reads more kinds of pattern
        keywords = "type", "pattern", "format", "minLength", "maxLength"
        return self._by_the_library(alternative, keywords, {"json_allowed_escapes": 'nrbtf\\"'})

    def key(self, name: str) -> str:
        return self.lark.terminal(_json_spellings(name))

    def other_key(self, names: list[str]) -> str:
        """An escape must not spell one of the names."""
        character = patterns.any_character(in_json=True)
        excluded = "|".join(patterns.whole_string(f"^{_as_pattern(name)}$", in_json=True) for name in names)
        text = f"/{character}*/ & ~/{excluded}/" if names else f"/{character}*/"
        return self.lark.terminal(f'"\\"" ({text}) "\\""')

    def _by_the_library(self, alternative: Json, keywords: tuple[str, ...], options: Json) -> str:
        leaf = {keyword: alternative[keyword] for keyword in keywords if keyword in alternative}
        return self.lark.rule(_for_the_library(leaf, options))

    def _number(self, alternative: Json) -> str:
        keywords = (*_BOUNDS, "multipleOf")
        if not alternative.keys() & keywords:
            return self.lark.terminal(f"/{_INTEGER if alternative['type'] == 'integer' else _NUMBER}/")
        plain = self._by_the_library(alternative, ("type", *keywords), {})
        if alternative["type"] == "integer" or "multipleOf" in alternative:
            return plain
        low = max(alternative.get(keyword, -math.inf) for keyword in ("minimum", "exclusiveMinimum"))
        high = min(alternative.get(keyword, math.inf) for keyword in ("maximum", "exclusiveMaximum"))
        scientific = numbers.with_an_exponent(low, high)
        return self.lark.rule(plain, self.lark.terminal(f"/{scientific}/")) if scientific else plain

    def members_of(self, alternative: Json) -> tuple[dict[str, Any], dict[str, Any], Any]:
        """The schemas of an object's required and optional properties, and that of any others or None."""
        if "patternProperties" in alternative:
            raise IntricateError("patternProperties is not supported here")
        required = {key: schemas.property_of(alternative, key) for key in alternative.get("required", ())}
        listed = alternative.get("properties", {}).items()
        optional = {key: each for key, each in listed if key not in required and self.alternatives(each)}
        others = alternative.get("additionalProperties", True)
        return required, optional, others if self.alternatives(others) else None

    def _object(self, alternative: Json) -> str:
        gap = self.lark.gap

        def member(key: str, schema: Any) -> str:
            return f'{key} {gap} ":" {gap} {self.value(schema)}'

        required, optional, others = self.members_of(alternative)
        names = list(required | alternative.get("properties", {}))
        members = self.lark.any_order(
            required=[member(self.key(name), each) for name, each in required.items()],
            optional=[member(self.key(name), each) for name, each in optional.items()],
            repeated=[] if others is None else [member(self.other_key(names), others)],
            separator=f'{gap} "," {gap}',
            counts=member_counts(alternative, len(required), len(optional)),
        )
        return f'"{{" {gap} {members} {gap} "}}"'

    def _array(self, alternative: Json) -> str:
        firsts = alternative.get("prefixItems", [])
        others = alternative.get("items", True)
        least = int(alternative.get("minItems", 0))
        most = alternative.get("maxItems", math.inf)
        if not self.alternatives(others):
            most = min(most, len(firsts))
        if least > most:
            raise UnenforceableError("an array's minItems is more than it can have")
        gap = self.lark.gap
        comma = f'{gap} "," {gap}'
        firsts = firsts or [others]  # the first item has no comma, so it is always written apart
        firsts = firsts[: int(min(most, len(firsts)))]
        items = ""
        if most > len(firsts):
            counts = f"{max(least - len(firsts), 0)},{'' if most == math.inf else int(most) - len(firsts)}"
            items = f"({comma} {self.value(others)}){{{counts}}}"
        for index, schema in reversed(list(enumerate(firsts))):
            items = f"{comma if index else ''} {self.value(schema)} {items}"
            items = self.lark.rule(items) if index < least else self.lark.rule(items, "")
        return f'"[" {gap} {items} {gap} "]"'


def member_counts(alternative: Json, required: int, optional: int) -> tuple[int, int | None]:
    """The fewest and the most. Beside named properties, `Lark.any_order` can only tell none from some."""
    least = int(alternative.get("minProperties", 0))
    most = alternative.get("maxProperties")
    if (required or optional) and (least > max(required, 1) or most is not None):
        raise IntricateError("minProperties or maxProperties beside properties is not supported here")
    return least, None if most is None else int(most)


def _as_pattern(text: str) -> str:
    return "".join(f"\\{sign}" if sign in "\\^$.|?*+()[]{}" else sign for sign in text)


def other_bare_key(lark: Lark, names: list[str], pattern: str) -> str:
    """For a notation whose keys have no quotes."""
    excluded = "|".join(map(escaped, names))
    return lark.terminal(f"/{pattern}/ & ~/{excluded}/" if names else f"/{pattern}/")
