"""Holds one answer to its constraint, by ruling out tokens before each is chosen."""

from collections.abc import Collection

import numpy as np

from intelgemm._graph.runner import Logits
from intelgemm._text.constraints import Constraint
from intelgemm._text.formats.calls import Call
from intelgemm._text.framing import Framing
from intelgemm._text.grammar.matcher import Matcher
from intelgemm._text.reader import Reader
from intelgemm._text.schemas import UnenforceableError
from intelgemm._text.tokenizer import Tokenizer


def _may_fit(call: Call, framing: Framing) -> bool:
    schema = framing.tools[call.name]
    try:
        return any(schema.may_fit(call.arguments, each) for each in schema.alternatives(schema.root))
    except UnenforceableError:  # the library's own grammar has held it
        return True


def _closing_token(framing: Framing) -> int | None:
    """The token that closes the reasoning, if one does that alone."""
    if not framing.reasoning:
        return None
    pieces = framing.marks.split(framing.marks.mark(framing.reasoning.closing))
    return pieces[0] if len(pieces) == 1 and isinstance(pieces[0], int) else None


class Guide:
    """Follows one answer through its grammar. For each token, call `restrict`, `take`, and then the reader.

    A schema or a required call holds the whole answer. Strict tools alone hold only its blocks of calls: each
    block that the reader finds gets a fresh matcher, and the text between them is free.
    """

    def __init__(
        self, constraint: Constraint, framing: Framing, tokenizer: Tokenizer, stops: Collection[int]
    ) -> None:
        self.reader = Reader(framing, self._accepts)
        self._constraint = constraint
        self._demands = constraint.demands
        self._framing = framing
        self._tokenizer = tokenizer
        self._stops = stops
        self._closing_token = _closing_token(framing)
        self._matcher: Matcher | None = None  # None while the model is free
        self._matched_block: int | None = None  # the reader's number for the last block that got a matcher
        self._quoted_tag: int | None = None  # a tag's token that may come next, and then counts as letters
        self._direct = constraint.direct  # until it is clear whether the model opens its reasoning
        self._lead = b""  # all that it has said until then

    @property
    def is_complete(self) -> bool:
        return self._matcher is not None and self._matcher.must_end

    def restrict(self, logits: Logits) -> None:
        """Sets the logits of the tokens that may not come next to -inf."""
        if not self._demands.holds_all:
            self._follow_open_block()
        elif self._matcher is None:
            self._matcher = self._constraint.matcher.copy()
        if self._direct:
            self._go_direct_unless_it_opens_reasoning(self._direct, int(logits.argmax()))
        if self._matcher is None:
            return
        stops = [stop for stop in self._stops if 0 <= stop < len(logits)]
        if not self._reasons_freely:
            self._apply_grammar(self._matcher, logits, stops)
        elif not self.reader.has_calls_in_reasoning:
            logits[stops] = -np.inf

    def take(self, token: int) -> None:
        """Follows the token that was chosen."""
        is_skipped = token in self._stops or (self._reasons_freely and token != self._closing_token)
        if self._matcher and token == self._quoted_tag:
            self._matcher.take_text(self._tokenizer.bytes_of(token).decode(), self._framing.marks)
        elif self._matcher and not is_skipped:
            self._matcher.take(token)
        self._quoted_tag = None
        if self._direct:
            self._lead += self._tokenizer.bytes_of(token)

    @property
    def _reasons_freely(self) -> bool:
        """Where one token ends the reasoning, the grammar need not see the others."""
        return self.reader.is_reasoning and self._closing_token is not None

    def _follow_open_block(self) -> None:
        """Starts a matcher at each new block, and drops it at the block's end.

        A block that is already outside the grammar when it is found stays free.
        """
        block = "" if self.reader.is_reasoning else self.reader.open_block
        if not block:
            self._matcher = None
        elif self._matched_block != self.reader.block_number:
            self._matched_block = self.reader.block_number
            matcher = self._constraint.matcher.copy()
            fits = matcher.take_text(block, self._framing.marks)
            self._matcher = matcher if fits else None

    def _go_direct_unless_it_opens_reasoning(self, direct: Matcher, likeliest: int) -> None:
        assert self._framing.reasoning
        if self.reader.is_reasoning:
            self._direct = None
            return
        opening = self._framing.reasoning.opening.encode()
        wanted = (self._lead + self._tokenizer.bytes_of(likeliest)).lstrip()
        if opening.startswith(wanted) or wanted.startswith(opening):
            return
        self._direct = None
        matcher = direct.copy()
        if matcher.take_text(self._lead.decode(errors="replace"), self._framing.marks):
            self._matcher = matcher

    def _apply_grammar(self, matcher: Matcher, logits: Logits, stops: list[int]) -> None:
        ruled_out = matcher.ruled_out(len(logits))
        likeliest = int(logits.argmax())
        if ruled_out[likeliest] and self._may_quote(matcher, likeliest):
            self._quoted_tag = likeliest
            ruled_out[likeliest] = False
        if matcher.may_end and stops:
            if ruled_out[likeliest]:  # it has finished, and would only be driven to go on
                ruled_out[:] = True
            ruled_out[stops] = False
        np.putmask(logits, ruled_out, -np.inf)
        if logits.max() == -np.inf:  # the model's own settings suppress all that is left
            logits[~ruled_out] = 0

    def _may_quote(self, matcher: Matcher, token: int) -> bool:
        """A string may hold a tag such as <think>, for which the model takes the tag's own token."""
        is_printed = token not in self._tokenizer.silent or token in self._framing.marks.of_token
        if token not in self._tokenizer.added or not is_printed or token in self._stops:
            return False
        text = self._tokenizer.bytes_of(token).decode()
        calls = self._framing.calls
        if calls and any(text in literal for literal in calls.layout.notation.literals()):
            return False  # the reader would take it for the end of the value
        return matcher.copy().take_text(text, self._framing.marks)

    def _accepts(self, calls: list[Call]) -> bool:
        """Whether the calls of the reader's latest block are as the request demands."""
        strict = [call for call in calls if call.name in self._demands.strict_tools]
        is_matched = self._demands.holds_all or self._matched_block == self.reader.block_number
        if self._matcher and is_matched and not self.reader.is_reasoning:
            # The grammar may have taken it for an answer in JSON, or cut its values elsewhere.
            return all(_may_fit(call, self._framing) for call in strict)
        return all(map(self._fits_the_grammar, calls if self._demands.must_call else strict))

    def _fits_the_grammar(self, call: Call) -> bool:
        """Checks a call that no matcher has followed, in its usual spelling."""
        framing = self._framing
        assert framing.calls
        text = framing.calls.write([call])
        if self._demands.holds_all and framing.starts_reasoning and framing.reasoning:
            text = framing.reasoning.closing + framing.reasoning.next_message + text
        return self._constraint.matcher.copy().take_text(framing.marks.mark(text), framing.marks)
