"""JSON Schemas: their limits, and what they allow at one place of a value."""

import json
from collections.abc import Iterator
from fractions import Fraction
from itertools import product
from typing import Any
from urllib.parse import unquote

from intelgemm._base import checks
from intelgemm._base.checks import Json

MAX_BYTES = 1 << 17
MAX_NESTING = 100  # of objects and arrays in any JSON that a request brings
MAX_DEPTH = 256  # of schemas within schemas, references included
_MAX_WORK = 500_000  # for expanding one schema's references, allOf and anyOf

# Bounds past these stand for none.
_FAR_NUMBER = 1e200
_FAR_LENGTH = 1 << 30

TYPES = "object", "array", "string", "number", "integer", "boolean", "null"
_LOWER_BOUNDS = "minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties"
_UPPER_BOUNDS = "maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties"
_OF_OBJECTS = "properties", "additionalProperties", "patternProperties", "required"
_OF_OTHERS = "type", "enum", "items", "prefixItems", "pattern", "format", "multipleOf"
_KEYWORDS = {*_LOWER_BOUNDS, *_UPPER_BOUNDS, *_OF_OBJECTS, *_OF_OTHERS}  # that an alternative keeps
_HOLDS_SCHEMAS_BY_NAME = "properties", "patternProperties", "$defs", "definitions", "dependentSchemas"
_HOLDS_DATA = "const", "enum", "default", "examples"


class UnenforceableError(ValueError):
    """No grammar of ours holds an answer to this schema."""


class IntricateError(UnenforceableError):
    """It has keywords that our grammars leave to the library's."""


def require_shallow(name: str, value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        objects = (each.values() for each in level if isinstance(each, dict))
        lists = (each for each in level if isinstance(each, list | tuple))
        level = [inner for container in (*objects, *lists) for inner in container]
        if not level:
            return
    raise ValueError(f"{name} is nested too deeply: the limit is {MAX_NESTING} levels")


def children(schema: Json) -> Iterator[Json]:
    """The schemas directly within it. Those of an unknown keyword count too: a reference may name them."""
    for keyword, value in schema.items():
        if keyword in _HOLDS_DATA:
            continue
        if keyword in _HOLDS_SCHEMAS_BY_NAME and isinstance(value, dict):
            value = list(value.values())
        candidates = value if isinstance(value, list) else [value]
        yield from (each for each in candidates if isinstance(each, dict))


def within(schema: Json) -> Iterator[Json]:
    """Itself, and the schemas at any depth in it."""
    unvisited = [schema]
    while unvisited:
        each = unvisited.pop()
        unvisited += children(each)
        yield each


def _normalize(schema: Json) -> None:
    """Respells what older drafts, OpenAPI, pydantic and zod write in ways of their own."""
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema["items"]
        schema["items"] = schema.pop("additionalItems", True)
    if schema.get("nullable") is True and isinstance(schema.get("type"), str):
        schema["type"] = [schema["type"], "null"]
    if schema.get("not") in ({}, True):
        del schema["not"]
        schema["allOf"] = [False]
    for keyword, says_nothing in (("uniqueItems", False), ("propertyNames", {"type": "string"})):
        if schema.get(keyword) == says_nothing:
            del schema[keyword]
    _drop_far_bounds(schema)
    _respell_discriminator(schema)


def _drop_far_bounds(schema: Json) -> None:
    for keyword, far in (("maximum", _FAR_NUMBER), ("maxLength", _FAR_LENGTH), ("maxItems", _FAR_LENGTH)):
        if isinstance(schema.get(keyword), int | float) and schema[keyword] > far:
            del schema[keyword]
    if isinstance(schema.get("minimum"), int | float) and schema["minimum"] < -_FAR_NUMBER:
        del schema["minimum"]


def _respell_discriminator(schema: Json) -> None:
    """Its property tells the branches of oneOf apart, so that is required even if it has a default."""
    discriminator = schema.get("discriminator")
    tag = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
    required = schema.get("required", [])
    if isinstance(tag, str) and "oneOf" in schema and isinstance(required, list):
        schema["required"] = [*required, tag]
        schema["anyOf"] = schema.pop("oneOf")


def type_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    kinds = {dict: "object", list: "array", str: "string", int: "integer", bool: "boolean"}
    return kinds.get(type(value), "null")


def _is_among(value: Any, options: list[Any]) -> bool:
    """Python takes True for 1."""
    return any(value == option and type_of(value) == type_of(option) for option in options)


def _types(schema: Json) -> set[str]:
    given = schema.get("type", TYPES)
    types = {given} if isinstance(given, str) else set(given)
    return types | {"integer"} if "number" in types else types


def _distinct_types(schema: Json) -> list[str]:
    """Its types, where that of numbers takes in the integers."""
    types = _types(schema)
    if "number" in types:
        types.remove("integer")
    return [kind for kind in TYPES if kind in types]


def property_of(alternative: Json, key: str) -> Any:
    return alternative.get("properties", {}).get(key, alternative.get("additionalProperties", True))


def _both(one: Any, other: Any) -> Any:
    if one is other or other is True:
        return one
    return other if one is True else {"allOf": [one, other]}


def _merged_keyword(keyword: str, one: Json, other: Json) -> Any:
    first = one[keyword]
    second = other[keyword]
    if keyword == "type":
        return sorted(_types(one) & _types(other))
    if keyword == "enum":
        allowed = {json.dumps(value, sort_keys=True) for value in second}
        return [value for value in first if json.dumps(value, sort_keys=True) in allowed]
    if keyword == "required":
        return list(dict.fromkeys([*first, *second]))
    if keyword in _LOWER_BOUNDS:
        return max(first, second)
    if keyword in _UPPER_BOUNDS:
        return min(first, second)
    if keyword in ("items", "additionalProperties"):
        return _both(first, second)
    if first == second:
        return first
    raise IntricateError(f"it combines two values of {keyword}")


def _merged(one: Json, other: Json) -> Json:
    """What fits both."""
    if not one or not other:
        return one or other
    merged = one | other
    if "prefixItems" in merged and all(each.keys() & {"items", "prefixItems"} for each in (one, other)):
        raise IntricateError("it combines prefixItems with other items")
    for keyword in (one.keys() & other.keys()) - {"properties"}:
        merged[keyword] = _merged_keyword(keyword, one, other)
    if "properties" in merged:
        keys = one.get("properties", {}) | other.get("properties", {})
        merged["properties"] = {key: _both(property_of(one, key), property_of(other, key)) for key in keys}
    return merged


def _size(plain: Json) -> int:
    return 1 + sum(len(plain.get(keyword, ())) for keyword in ("properties", "enum", "required"))


def _number_fits(value: float, alternative: Json) -> bool:
    step = alternative.get("multipleOf")
    above = alternative.get("exclusiveMinimum")
    below = alternative.get("exclusiveMaximum")
    is_within = alternative.get("minimum", value) <= value <= alternative.get("maximum", value)
    is_a_multiple = not step or Fraction(str(value)) % Fraction(str(step)) == 0
    if not (is_within and is_a_multiple):
        return False
    return (above is None or above < value) and (below is None or value < below)


def _fits_outwardly(value: Any, alternative: Json) -> bool:
    """Whether it fits, if patterns and the values within it are left aside."""
    kind = type_of(value)
    if kind not in _types(alternative) or not _is_among(value, alternative.get("enum", [value])):
        return False
    if kind in ("number", "integer"):
        return _number_fits(value, alternative)
    if kind == "string":
        return bool(alternative.get("minLength", 0) <= len(value) <= alternative.get("maxLength", len(value)))
    if kind == "array":
        return bool(alternative.get("minItems", 0) <= len(value) <= alternative.get("maxItems", len(value)))
    if kind == "object":
        return bool(value.keys() >= set(alternative.get("required", ())))
    return True


def _inner_values(value: Any, alternative: Json) -> list[tuple[Any, Any]]:
    """Its items or members, each with its schema. Those under prefixItems or a pattern are left out."""
    kind = type_of(value)
    if kind == "array" and "prefixItems" not in alternative:
        return [(item, alternative.get("items", True)) for item in value]
    if kind != "object":
        return []
    keys = value.keys()
    if "patternProperties" in alternative:
        keys = keys & alternative.get("properties", {})
    return [(value[key], property_of(alternative, key)) for key in keys]


class Schema:
    """A whole document, against which references are resolved."""

    def __init__(self, name: str, given: Any) -> None:
        checks.of_type(name, given, dict | bool, "a JSON Schema")
        require_shallow(name, given)
        try:
            self.text = json.dumps(given, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} is not JSON: {error}") from None
        self.name = name
        self.root: Json | bool = json.loads(self.text)
        if isinstance(self.root, dict):
            for each in within(self.root):
                _normalize(each)
        self._work = 0
        # What `_plain` gave for each part, by its id. The part is kept too, so that no other gets that id.
        self._known: dict[int, tuple[Json, list[Json]]] = {}

    def target_of(self, reference: Any) -> Any:
        if not isinstance(reference, str) or reference.partition("/")[0] != "#":
            raise UnenforceableError(f"$ref must start with #/ or be #, got {reference!r:.80}")
        target: Any = self.root
        try:
            for step in unquote(reference).split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
        except (LookupError, TypeError, ValueError):
            raise UnenforceableError(f"$ref {reference!r:.80} names nothing") from None
        return target

    def require_limited_depth(self) -> None:
        """Compiling a schema takes stack for each level, and running out of it would end the process."""
        if isinstance(self.root, dict) and self._most_depth(self.root) > MAX_DEPTH:
            raise ValueError(
                f"{self.name} is too deep: a schema's limit is {MAX_DEPTH} levels, with references"
            )

    def _most_depth(self, root: Json) -> int:
        """A path may go through every schema that leads to a loop of references, so all those count."""
        parents: dict[int, list[int]] = {id(root): []}
        open_edges: dict[int, int] = {}
        unvisited = [root]
        while unvisited:
            schema = unvisited.pop()
            target = self.target_of(schema["$ref"]) if "$ref" in schema else None
            inner = [*children(schema), *([target] if isinstance(target, dict) else [])]
            open_edges[id(schema)] = len(inner)
            for each in inner:
                if id(each) not in parents:
                    unvisited.append(each)
                parents.setdefault(id(each), []).append(id(schema))
        levels = 0
        leaves = [node for node, count in open_edges.items() if not count]
        while leaves:
            levels += 1
            above = []
            for parent in (parent for leaf in leaves for parent in parents[leaf]):
                open_edges[parent] -= 1
                if not open_edges[parent]:
                    above.append(parent)
            leaves = above
        return levels + sum(map(bool, open_edges.values()))

    def alternatives(self, schema: Any) -> list[Json]:
        """A value fits if it fits one of them. Each has one `type`, and no $ref, allOf or anyOf."""
        try:
            return [each | {"type": kind} for each in self._plain(schema) for kind in _distinct_types(each)]
        except RecursionError:
            raise UnenforceableError("it refers to itself with no object or array between") from None
        except (AttributeError, TypeError) as error:
            raise UnenforceableError(f"a keyword has a value of the wrong type: {error}") from None

    def _plain(self, schema: Any) -> list[Json]:
        """Its alternatives, which may still have several types."""
        if isinstance(schema, bool):
            return [{}] if schema else []
        if id(schema) in self._known:
            return self._known[id(schema)][1]
        plain, *factors = self._factors(schema)
        for factor in factors:
            self._work += len(plain) * sum(map(_size, factor)) + len(factor) * sum(map(_size, plain))
            if self._work > _MAX_WORK:
                raise UnenforceableError("its references, allOf and anyOf expand too far")
            plain = [_merged(one, other) for one, other in product(plain, factor)]
        self._known[id(schema)] = schema, plain
        return plain

    def _factors(self, schema: Json) -> list[list[Json]]:
        """Lists of alternatives. A value fits the schema if it fits one of each list."""
        factors = [[{keyword: value for keyword, value in schema.items() if keyword in _KEYWORDS}]]
        if "const" in schema:
            factors.append([{"enum": [schema["const"]]}])
        if "$ref" in schema:
            factors.append(self._plain(self.target_of(schema["$ref"])))
        for each in schema.get("allOf", ()):
            factors.append(self._plain(each))
        # A grammar is made only if the branches of oneOf exclude each other, so it is as anyOf.
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                branches = {id(plain): plain for each in schema[keyword] for plain in self._plain(each)}
                factors.append(list(branches.values()))
        return factors

    def may_fit(self, value: Any, alternative: Json, depth: int = 3) -> bool:
        """Whether it fits well enough to tell which type it has. It looks at no pattern, and only so deep."""
        if not _fits_outwardly(value, alternative):
            return False
        return depth == 0 or all(
            any(self.may_fit(item, each, depth - 1) for each in self.alternatives(schema))
            for item, schema in _inner_values(value, alternative)
        )
