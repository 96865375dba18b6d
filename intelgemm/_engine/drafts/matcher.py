"""Finds where a text's latest tokens have appeared in it before."""

from array import array

from intelgemm._engine.drafts.odds import Odds

LONGEST_MATCH = 64  # that is told apart from longer ones
_SHORTEST_MATCH = 2
_TOKEN_BYTES = array("i").itemsize


class Matcher:
    """Follows one growing text. Of its longest matches it takes the latest, and stays while that holds."""

    def __init__(self) -> None:
        self.length = 0  # of the match, or 0
        self.end = 0  # where the text went on after it
        # By the logarithm of the length. They start as SmolLM2-1.7B's in chat, and rise while a text copies.
        self.odds = Odds(slope=0.9, bias=-0.9)
        self._bytes = bytearray()  # searching bytes needs no index, and so next to no memory

    def follow(self, text: list[int]) -> None:
        """`text` must start with that of the call before."""
        new = text[len(self._bytes) // _TOKEN_BYTES :]
        self._bytes += array("i", new).tobytes()
        if self.length and text[self.end : self.end + len(new)] == new:
            self.length += len(new)
            self.end += len(new)
        else:
            self._search(text)

    def _search(self, text: list[int]) -> None:
        """Each round looks further back, for a longer match than the last."""
        self.length = 0
        end = self._latest_end(_SHORTEST_MATCH, before=len(text))
        while end:
            length = max(self.length + 1, _SHORTEST_MATCH)
            while length < min(end, LONGEST_MATCH) and text[end - 1 - length] == text[-1 - length]:
                length += 1
            self.length = length
            self.end = end
            end = self._latest_end(length + 1, before=end) if length < LONGEST_MATCH else 0

    def _latest_end(self, length: int, before: int) -> int:
        """The last position before this one that follows the text's latest `length` tokens, or 0."""
        ending = self._bytes[-length * _TOKEN_BYTES :]
        limit = (before - 1) * _TOKEN_BYTES
        while True:
            start = self._bytes.rfind(ending, 0, limit)
            if start < 0:
                return 0
            if start % _TOKEN_BYTES == 0:
                return start // _TOKEN_BYTES + length
            limit = start + len(ending) - 1  # those bytes began inside a token
