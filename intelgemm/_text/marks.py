"""Tells a tag that a model wrote as its own token from the same letters spelled out.

In *marked* text, each such token is one lone surrogate, which no spelled text has.
"""

import re
from collections.abc import Mapping

_FIRST_MARK = 0xD800
_MAX_MARKS = 0x3C0  # the surrogates after these hide a message's signs
ANY_MARK = "\ud800-\udbbf"  # for a class of characters


class Marks:
    def __init__(self, tokens: Mapping[str, int]) -> None:
        """`tokens` are ids by their text."""
        longest_first = sorted(tokens, key=len, reverse=True)[:_MAX_MARKS]
        self._of_text = {text: chr(_FIRST_MARK + index) for index, text in enumerate(longest_first)}
        self._tags = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._showing = {ord(mark): text for text, mark in self._of_text.items()}
        self._tokens = {mark: tokens[text] for text, mark in self._of_text.items()}
        self.of_token = {token: mark for mark, token in self._tokens.items()}

    def mark(self, frame: str) -> str:
        """A format's fixed text, as the model writes it."""
        return self._tags.sub(lambda found: self._of_text[found[0]], frame)

    def show(self, marked: str) -> str:
        return marked.translate(self._showing)

    def split(self, marked: str) -> list[str | int]:
        """Cuts it into runs of text, and tokens."""
        pieces = re.split(f"([{ANY_MARK}])", marked)
        return [self._tokens.get(piece, piece) for piece in pieces if piece]
