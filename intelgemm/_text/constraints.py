"""Compiles what a request demands of its answer to a grammar: a schema, or calls that fit their tools."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from intelgemm._base.objects import once
from intelgemm._text import schemas
from intelgemm._text.formats import frames
from intelgemm._text.formats.calls import CallFormat
from intelgemm._text.framing import Framing
from intelgemm._text.grammar import values
from intelgemm._text.grammar.lark import ANY_TEXT, Lark
from intelgemm._text.grammar.matcher import Matcher, vocabulary_of
from intelgemm._text.grammar.stack import on_a_deep_stack
from intelgemm._text.schemas import Schema, UnenforceableError
from intelgemm._text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLTokenizer


@dataclass(frozen=True)
class Demands:
    """What a request asks of its answer."""

    schema: Schema | None = None
    strict_tools: frozenset[str] = frozenset()
    must_call: bool = False
    may_reason: bool = True

    @property
    def holds_all(self) -> bool:
        """Whether the whole answer is held. Otherwise the model is free, until it begins a call."""
        return self.must_call or self.schema is not None


@dataclass(frozen=True)
class Constraint:
    """Compiled demands. Several answers may share them, so each works on copies of the matchers."""

    demands: Demands
    matcher: Matcher
    # Where reasoning opens with plain letters, a model that was only kept from other text might stumble into
    # them. So it goes on with this grammar, which has no reasoning, as soon as it wants something else.
    direct: Matcher | None

    @property
    def nbytes(self) -> int:
        return self.matcher.nbytes + (self.direct.nbytes if self.direct else 0)


def _call_grammar(lark: Lark, calls: CallFormat, name: str, schema: Schema, is_strict: bool) -> str:
    """A tool that is not strict is held to its schema only as far as that can be done."""
    try:
        values.require_enforceable(schema)
        return calls.call_grammar(lark, name, schema)
    except UnenforceableError as error:
        if is_strict:
            raise ValueError(f"the schema of the strict tool {name} cannot be applied: {error}") from None
        return calls.call_grammar(lark, name, Schema(name, {"type": "object"}))


def _block_grammar(lark: Lark, framing: Framing, demands: Demands) -> str:
    assert framing.calls
    any_object = Schema("any object", {"type": "object"})
    calls = []
    for name, schema in framing.tools.items():
        is_strict = name in demands.strict_tools
        held_to = schema if is_strict or demands.must_call else any_object
        calls.append(_call_grammar(lark, framing.calls, name, held_to, is_strict))
    return framing.calls.block_grammar(lark, calls, framing.is_parallel)


def _schema_grammar(lark: Lark, schema: Schema) -> str:
    try:
        values.require_enforceable(schema)
        return values.json_value(lark, schema)
    except UnenforceableError as error:
        raise ValueError(f"the schema cannot be applied: {error}") from None


def _grammar(framing: Framing, demands: Demands) -> str:
    lark = Lark(framing.marks)
    if not demands.holds_all:  # the token that closes a block may go on with any text
        return lark.text(f"{_block_grammar(lark, framing, demands)} {ANY_TEXT}")
    answers = []
    if framing.calls:
        block = _block_grammar(lark, framing, demands)
        answers.append(f"{block} ({lark.gap} {block})* {lark.gap}" if framing.is_parallel else block)
    if demands.schema and not demands.must_call:
        header = frames.grammar_of(framing.reasoning.answer_header, lark) if framing.reasoning else ""
        answers.append(f"{header} {_schema_grammar(lark, demands.schema)}")
    reasoning = ""
    if framing.reasoning and demands.may_reason:
        reasoning = framing.reasoning.grammar(lark, framing.starts_reasoning)
    return lark.text(f"{reasoning} {lark.gap} {lark.rule(*answers)}")


def _require_within_limit(framing: Framing, demands: Demands) -> None:
    held = [each for name, each in framing.tools.items() if demands.must_call or name in demands.strict_tools]
    size = sum(len(each.text) for each in [*held, demands.schema] if each)
    if size > schemas.MAX_BYTES:
        raise ValueError(f"the schema has {size} bytes, and the limit is {schemas.MAX_BYTES}")


def _may_open_reasoning_in_letters(framing: Framing, demands: Demands) -> bool:
    if not framing.reasoning or framing.starts_reasoning or not demands.may_reason:
        return False
    opening = framing.reasoning.opening
    return framing.marks.mark(opening)[0] == opening[0]


class Grammars:
    """Compiles the grammars for one model."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, special: Collection[int]) -> None:
        """`special` are the tokens that never stand for their text."""
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._special = special

    @once
    def _vocabulary(self) -> "LLTokenizer":
        size = max(self._vocab_size, max(self._tokenizer.added, default=0) + 1)
        return vocabulary_of([self._tokenizer.bytes_of(token) for token in range(size)], self._special)

    def compile(self, framing: Framing, demands: Demands) -> Constraint | None:
        """Returns None if nothing is demanded."""
        if not (demands.holds_all or demands.strict_tools):
            return None
        _require_within_limit(framing, demands)
        direct = None
        if demands.holds_all and _may_open_reasoning_in_letters(framing, demands):
            direct = self._matcher(framing, replace(demands, may_reason=False))
        return Constraint(demands, self._matcher(framing, demands), direct)

    def _matcher(self, framing: Framing, demands: Demands) -> Matcher:
        vocabulary = self._vocabulary
        return on_a_deep_stack(lambda: Matcher.compile(_grammar(framing, demands), vocabulary))
