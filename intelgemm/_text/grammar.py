"""Holds an answer to a JSON Schema, or to a tool call. llguidance says which tokens may come next."""

import json
import re
from collections.abc import Collection
from typing import Any

import numpy as np

from intelgemm._base import checks
from intelgemm._base.checks import Json
from intelgemm._base.objects import once
from intelgemm._layers.dtypes import Array
from intelgemm._text.formats import Calls, is_bare_string
from intelgemm._text.tokenizer import Tokenizer

MAX_SCHEMA_BYTES = 1 << 17
# With free white space, a model that is unsure may write nothing else.
_COMPACT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Constraint:
    """Of one answer."""

    def __init__(self, matcher: Any, vocabulary: Any, is_lazy: bool) -> None:
        """A lazy one applies only if the model begins a tool call by itself."""
        self._matcher, self._vocabulary, self.is_lazy = matcher, vocabulary, is_lazy

    def wake(self, text: str) -> bool:
        """Takes the start of a call. Returns whether it fits."""
        tokens, self.is_lazy = self._vocabulary.tokenize_str(text, parse_special=True), False
        return bool(self._matcher.try_consume_tokens(tokens) == len(tokens))

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._vocabulary, self.is_lazy)

    def mask(self, logits: Array) -> None:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self.require_no_error()
        np.putmask(logits, np.unpackbits(~bits, count=len(logits), bitorder="little").view(bool), -np.inf)

    def take(self, token: int) -> bool:
        """Whether the answer is now whole, and cannot go on."""
        self._matcher.consume_token(token)
        self.require_no_error()
        return bool(self._matcher.is_stopped())

    def require_no_error(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().splitlines()[0]
            raise ValueError(f"the schema cannot be applied: {cause:.300}")


def _json(schema: Any) -> str:
    checks.of_type("a schema", schema, dict | bool, "a JSON object")
    schema = {True: {}, False: {"not": {}}}[schema] if isinstance(schema, bool) else schema
    return f"%json {json.dumps(schema | {'x-guidance': _COMPACT})}"


class Grammars:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, stops: Collection[int]) -> None:
        self._tokenizer, self._vocab_size, self._stops = tokenizer, vocab_size, sorted(stops)

    @once
    def _vocabulary(self) -> Any:
        with checks.importing("text", "a schema"):
            import llguidance
        size = max(self._vocab_size, max(self._tokenizer.added, default=0) + 1)
        return llguidance.LLTokenizer(self._tokenizer.json, size, self._stops or None)

    @once
    def _special(self) -> dict[str, int]:
        """The tokens that a grammar must name by their ids."""
        tokens = filter(self._vocabulary.is_special_token, self._tokenizer.added)
        return {self._tokenizer.bytes_of(token).decode(): token for token in tokens}

    def _literal(self, text: str) -> str:
        names = sorted((name for name in self._special if name and name in text), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, names)) or '(?!)'})", text)
        own = ((at % 2, part) for at, part in enumerate(parts) if part)
        return " ".join(f"<[{self._special[part]}]>" if odd else json.dumps(part) for odd, part in own)

    def _constraint(self, start: str, schemas: list[str], is_lazy: bool = False) -> Constraint:
        """`start` refers to the schemas as json0, json1 and so on."""
        vocabulary = self._vocabulary
        import llguidance

        if (size := sum(map(len, schemas))) > MAX_SCHEMA_BYTES:
            raise ValueError(f"the schema has {size} bytes, and the limit is {MAX_SCHEMA_BYTES}")
        rules = [f"start: {start}", *(f"json{index}: {schema}" for index, schema in enumerate(schemas))]
        matcher = llguidance.LLMatcher(vocabulary, "\n".join(rules), log_level=0)
        constraint = Constraint(matcher, vocabulary, is_lazy)
        constraint.require_no_error()
        return constraint

    def for_schema(self, schema: Any, opening: str) -> Constraint:
        return self._constraint(f"{self._literal(opening)} json0", [_json(schema)])

    def for_one_call(self, calls: Calls, tools: dict[str, Json], is_lazy: bool) -> Constraint:
        schemas = list[str]()

        def value(schema: Any) -> str:
            schemas.append(_json(schema))
            return f"json{len(schemas) - 1}"

        def arguments(schema: Json) -> str:
            if not calls.pair:
                return value(schema)
            (before, between, after), required, rules = calls.pair, schema.get("required", []), []
            shared = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
            for key, own in (dict.fromkeys(required, True) | schema.get("properties", {})).items():
                is_bare = is_bare_string(own)
                inner = "/[^<]*/" if is_bare else value(own | shared if isinstance(own, dict) else own)
                head = self._literal(before + key + between.replace("true", "true" if is_bare else "false"))
                # A bare string takes any line's end itself.
                tail = self._literal(after.lstrip() if is_bare else after)
                rules.append(f"({head} {inner} {tail}){'' if key in required else '?'}")
            return " ".join(rules)

        choices = [f"{self._literal(name + calls.between)} {arguments(own)}" for name, own in tools.items()]
        call = f"{self._literal(calls.before)} ({' | '.join(choices)}) {self._literal(calls.after)}"
        return self._constraint(call, schemas, is_lazy)
