"""Holds an answer to a JSON Schema, and its calls to their tools. llguidance says what may come next."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from intelgemm._base import checks
from intelgemm._base.objects import once
from intelgemm._graph.runner import Logits
from intelgemm._text import schemas
from intelgemm._text.formats import frames
from intelgemm._text.formats.calls import Call, CallFormat
from intelgemm._text.grammar import values
from intelgemm._text.grammar.lark import ANY_TEXT, Lark
from intelgemm._text.grammar.stack import on_a_deep_stack
from intelgemm._text.marks import Marks
from intelgemm._text.reader import Framing, Reader
from intelgemm._text.schemas import Schema, UnenforceableError
from intelgemm._text.tokenizer import Tokenizer

_MAX_ITEMS_IN_A_ROW = 10_000  # an object with that many keys is past the limit on bytes
_MAX_ITEMS_FOR_A_TOKEN = 500_000  # about 25 ms, for which the other answers wait too
_BYTES_A_CHARACTER = 40  # that a compiled grammar takes, for each of its source


@dataclass(frozen=True)
class Demands:
    """What a request asks of its answer."""

    schema: Schema | None = None
    strict_tools: frozenset[str] = frozenset()
    must_call: bool = False
    may_reason: bool = True

    @property
    def holds_all(self) -> bool:
        """Otherwise the model is free, until it begins a call."""
        return self.must_call or self.schema is not None


class _Vocabulary(SimpleNamespace):
    """As llguidance reads a tokenizer. It calls this only to force tokens, which we turn off."""

    def __call__(self, text: bytes) -> list[int]:
        return []


class Matcher:
    def __init__(self, native: Any, vocabulary: Any, nbytes: int) -> None:
        self.nbytes = nbytes
        self._native = native
        self._vocabulary = vocabulary
        self._require_no_error()

    def _require_no_error(self) -> None:
        if self._native.is_error():
            cause = self._native.get_error().splitlines()[0]
            raise ValueError(f"the schema cannot be applied: {cause:.300}")

    def copy(self) -> "Matcher":
        return Matcher(self._native.deep_copy(), self._vocabulary, self.nbytes)

    @property
    def may_end(self) -> bool:
        return bool(self._native.is_accepting())

    @property
    def must_end(self) -> bool:
        return bool(self._native.is_stopped())

    def ruled_out(self, count: int) -> np.ndarray[Any, np.dtype[np.bool_]]:
        bits = np.frombuffer(self._native.compute_bitmask(), np.uint8)
        self._require_no_error()
        return np.unpackbits(~bits, count=count, bitorder="little").view(np.bool_)

    def take(self, token: int) -> None:
        self._native.consume_token(token)
        self._require_no_error()

    def takes_text(self, marked: str, marks: Marks) -> bool:
        tokens: list[int] = []
        for piece in marks.split(marked):
            tokens += [piece] if isinstance(piece, int) else self._vocabulary.greedy_tokenize(piece)
        return bool(self._native.try_consume_tokens(tokens) == len(tokens))


@dataclass(frozen=True)
class Constraint:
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


class Grammars:
    """Compiles the grammars for one model."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, special: Collection[int]) -> None:
        """`special` are the tokens that never stand for their text."""
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._special = special

    @once
    def _vocabulary(self) -> Any:
        with checks.importing("text", "a schema"):
            import llguidance
        size = max(self._vocab_size, max(self._tokenizer.added, default=0) + 1)
        # One more token is the library's end. `Guide` decides when the model's own may come.
        spelled = [*map(self._tokenizer.bytes_of, range(size)), b""]
        unusable = (token for token, data in enumerate(spelled) if not data or b"\xff" in data)
        special = {*unusable, *(token for token in self._special if 0 <= token < size)}
        tokens = [b"\xff<%d>" % token if token in special else data for token, data in enumerate(spelled)]
        vocabulary = _Vocabulary(eos_token_id=size, bos_token_id=None, tokens=tokens, special_token_ids=[])
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(vocabulary))

    def compile(self, framing: Framing, demands: Demands) -> Constraint | None:
        if not (demands.holds_all or demands.strict_tools):
            return None
        _require_within_limit(framing, demands)
        reasoning, direct = framing.reasoning, None
        may_open = reasoning and demands.holds_all and demands.may_reason and not framing.starts_reasoning
        if reasoning and may_open and framing.marks.mark(reasoning.opening)[0] == reasoning.opening[0]:
            direct = self._matcher(framing, replace(demands, may_reason=False))
        return Constraint(demands, self._matcher(framing, demands), direct)

    def _matcher(self, framing: Framing, demands: Demands) -> Matcher:
        vocabulary = self._vocabulary
        import llguidance

        limits = llguidance.LLParserLimits(
            max_items_in_row=_MAX_ITEMS_IN_A_ROW, step_max_items=_MAX_ITEMS_FOR_A_TOKEN, verbose_errors=False
        )

        def compiled() -> Matcher:
            grammar = _grammar(framing, demands)
            native = llguidance.LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
            return Matcher(native, vocabulary, _BYTES_A_CHARACTER * len(grammar))

        return on_a_deep_stack(compiled)


def _may_fit(call: Call, framing: Framing) -> bool:
    schema = framing.tools[call.name]
    try:
        return any(schema.may_fit(call.arguments, each) for each in schema.alternatives(schema.root))
    except UnenforceableError:  # the library's own grammar has held it
        return True


class Guide:
    """Follows one answer through its grammar."""

    def __init__(
        self, constraint: Constraint, framing: Framing, tokenizer: Tokenizer, stops: Collection[int]
    ) -> None:
        self.reader = Reader(framing, self._accepts)
        self._start = constraint.matcher
        self._framing = framing
        self._demands = constraint.demands
        self._stops = stops
        self._matcher: Matcher | None = None  # while it holds the answer
        self._direct = constraint.direct
        self._bytes_of = tokenizer.bytes_of
        self._added = tokenizer.added
        self._silent = tokenizer.silent
        self._quoted_tag: int | None = None
        self._lead = b""  # all that it has said, while it may yet open its reasoning
        self._last_block = 0  # at which it woke
        closing = (
            framing.marks.split(framing.marks.mark(framing.reasoning.closing)) if framing.reasoning else []
        )
        self._closing_token = closing[0] if len(closing) == 1 and isinstance(closing[0], int) else None

    @property
    def is_complete(self) -> bool:
        return self._matcher is not None and self._matcher.must_end

    @property
    def _reasons_freely(self) -> bool:
        """Where one token ends the reasoning, the grammar need not see the others."""
        return self.reader.is_reasoning and self._closing_token is not None

    def _wake_or_rest(self) -> None:
        if self._demands.holds_all:
            self._matcher = self._matcher or self._start.copy()
            return
        block = "" if self.reader.is_reasoning else self.reader.open_block
        if not block:
            self._matcher = None
        elif self._last_block != self.reader.blocks_begun:
            self._last_block = self.reader.blocks_begun
            matcher = self._start.copy()
            self._matcher = matcher if matcher.takes_text(block, self._framing.marks) else None

    def _go_direct_unless_it_opens_reasoning(self, direct: Matcher, likeliest: int) -> None:
        assert self._framing.reasoning
        opening = self._framing.reasoning.opening.encode()
        wanted = (self._lead + self._bytes_of(likeliest)).lstrip()
        if not self.reader.is_reasoning and (opening.startswith(wanted) or wanted.startswith(opening)):
            return
        self._direct = None
        matcher = direct.copy()
        if not self.reader.is_reasoning and matcher.takes_text(
            self._lead.decode(errors="replace"), self._framing.marks
        ):
            self._matcher = matcher

    def _may_quote(self, matcher: Matcher, token: int) -> bool:
        """A string may hold a tag such as <think>, for which the model takes the tag's own token."""
        is_printed = token not in self._silent or token in self._framing.marks.of_token
        if token not in self._added or not is_printed or token in self._stops:
            return False
        text, calls = self._bytes_of(token).decode(), self._framing.calls
        if calls and any(text in literal for literal in calls.layout.notation.literals()):
            return False  # the reader would take it for the end of the value
        return matcher.copy().takes_text(text, self._framing.marks)

    def restrict(self, logits: Logits) -> None:
        self._wake_or_rest()
        if self._direct:
            self._go_direct_unless_it_opens_reasoning(self._direct, int(logits.argmax()))
        if self._matcher is None:
            return
        stops = [stop for stop in self._stops if 0 <= stop < len(logits)]
        if self._reasons_freely:
            if not self.reader.has_calls_in_reasoning:
                logits[stops] = -np.inf
            return
        ruled_out, likeliest = self._matcher.ruled_out(len(logits)), int(logits.argmax())
        self._quoted_tag = (
            likeliest if ruled_out[likeliest] and self._may_quote(self._matcher, likeliest) else None
        )
        if self._quoted_tag is not None:
            ruled_out[likeliest] = False
        if self._matcher.may_end and stops:
            if ruled_out[likeliest]:  # it has finished, and would only be driven to go on
                ruled_out[:] = True
            ruled_out[stops] = False
        np.putmask(logits, ruled_out, -np.inf)
        if logits.max() == -np.inf:  # the model's own settings suppress all that is left
            logits[~ruled_out] = 0

    def take(self, token: int) -> None:
        """Before the reader gets its text."""
        is_skipped = token in self._stops or (self._reasons_freely and token != self._closing_token)
        if self._matcher and token == self._quoted_tag:
            self._matcher.takes_text(self._bytes_of(token).decode(), self._framing.marks)
        elif self._matcher and not is_skipped:
            self._matcher.take(token)
        self._quoted_tag = None
        if self._direct:
            self._lead += self._bytes_of(token)

    def _accepts(self, calls: list[Call]) -> bool:
        """A block that the grammar did not follow is checked afterwards, in its usual spelling."""
        marks, reasoning = self._framing.marks, self._framing.reasoning
        is_followed = self._demands.holds_all or self._last_block == self.reader.blocks_begun
        held = [call for call in calls if self._demands.must_call or call.name in self._demands.strict_tools]
        if self._matcher and is_followed and not self.reader.is_reasoning:
            # The grammar may have taken it for an answer in JSON, or cut its values elsewhere.
            return all(
                _may_fit(call, self._framing) for call in held if call.name in self._demands.strict_tools
            )
        before = ""
        if self._demands.holds_all and self._framing.starts_reasoning and reasoning:
            before = reasoning.closing + reasoning.next_message
        assert self._framing.calls
        texts = (marks.mark(before + self._framing.calls.write([call])) for call in held)
        return all(self._start.copy().takes_text(text, marks) for text in texts)
