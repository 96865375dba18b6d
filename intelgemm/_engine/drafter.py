"""Guesses at an answer's next tokens, which one pass then checks together."""

from array import array

_MATCH_LENGTHS = (3, 2)
_TOKEN_BYTES = array("i").itemsize


class TextDrafter:
    """Guesses that the text goes on as it did the last time that its latest few tokens appeared."""

    def __init__(self) -> None:
        self._text = bytearray()  # searching bytes needs no index, and so next to no memory

    def _position_after(self, length: int) -> int | None:
        """Where the text went on, the last time that it had its latest `length` tokens."""
        ending = self._text[-length * _TOKEN_BYTES :]
        end = len(self._text) - _TOKEN_BYTES
        while True:
            start = self._text.rfind(ending, 0, end)
            if start < 0:
                return None
            if start % _TOKEN_BYTES == 0:
                return start // _TOKEN_BYTES + length
            end = start + len(ending) - 1  # those bytes began inside a token

    def guess(self, text: list[int], most: int) -> list[int]:
        """Up to `most` tokens that may follow. `text` must start with that of the call before."""
        self._text += array("i", text[len(self._text) // _TOKEN_BYTES :]).tobytes()
        for length in _MATCH_LENGTHS:
            start = self._position_after(length)
            if start is not None:
                return (text[start : start + most] * most)[:most]  # a loop goes round again
        return []
