"""llguidance's matcher, which follows tokens through a grammar and says which may come next."""

from collections.abc import Collection, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from intelgemm._base import checks
from intelgemm._text.marks import Marks

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_MAX_ITEMS_IN_A_ROW = 10_000  # an object with that many keys is past the limit on bytes
_MAX_ITEMS_FOR_A_TOKEN = 500_000  # about 25 ms, for which the other answers wait too
_BYTES_A_CHARACTER = 40  # that a compiled grammar takes, for each of its source
_SPECIAL = b"\xff"  # with which the library's spelling of a special token begins


class _Spellings(SimpleNamespace):
    """A tokenizer as llguidance reads one. It calls this only to force tokens, which we turn off."""

    def __call__(self, text: bytes) -> list[int]:
        return []


def vocabulary_of(spellings: Sequence[bytes], special: Collection[int]) -> "LLTokenizer":
    """The library's form of each token's bytes. `special` are the tokens that never stand for their text."""
    with checks.importing("text", "a schema"):
        import llguidance
    tokens = []
    # One more token is the library's end. `Guide` decides when the model's own may come.
    for token, data in enumerate([*spellings, b""]):
        is_text = data and _SPECIAL not in data and token not in special
        tokens.append(data if is_text else _SPECIAL + b"<%d>" % token)
    source = _Spellings(eos_token_id=len(spellings), bos_token_id=None, tokens=tokens, special_token_ids=[])
    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(source))


class Matcher:
    """A grammar, and how far an answer has come in it."""

    def __init__(self, native: "LLMatcher", vocabulary: "LLTokenizer", nbytes: int) -> None:
        self.nbytes = nbytes
        self._native = native
        self._vocabulary = vocabulary
        self._require_no_error()

    @classmethod
    def compile(cls, grammar: str, vocabulary: "LLTokenizer") -> "Matcher":
        """Compiles a grammar in Lark. Call it `on_a_deep_stack`."""
        import llguidance

        limits = llguidance.LLParserLimits(
            max_items_in_row=_MAX_ITEMS_IN_A_ROW, step_max_items=_MAX_ITEMS_FOR_A_TOKEN, verbose_errors=False
        )
        native = llguidance.LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
        return cls(native, vocabulary, _BYTES_A_CHARACTER * len(grammar))

    def _require_no_error(self) -> None:
        if self._native.is_error():
            cause = self._native.get_error().splitlines()[0]
            raise ValueError(f"the schema cannot be applied: {cause:.300}")

    def copy(self) -> "Matcher":
        return Matcher(self._native.deep_copy(), self._vocabulary, self.nbytes)

    @property
    def may_end(self) -> bool:
        return self._native.is_accepting()

    @property
    def must_end(self) -> bool:
        return self._native.is_stopped()

    def ruled_out(self, count: int) -> NDArray[np.bool_]:
        """For each of the first `count` tokens, whether it may not come next."""
        bits = np.frombuffer(self._native.compute_bitmask(), np.uint8)
        self._require_no_error()
        return np.unpackbits(~bits, count=count, bitorder="little").view(np.bool_)

    def take(self, token: int) -> None:
        self._native.consume_token(token)
        self._require_no_error()

    def take_text(self, marked: str, marks: Marks) -> bool:
        """Takes as much of the text as fits. Returns whether that was all of it."""
        tokens: list[int] = []
        for piece in marks.split(marked):
            tokens += [piece] if isinstance(piece, int) else self._vocabulary.greedy_tokenize(piece)
        return self._native.try_consume_tokens(tokens) == len(tokens)
