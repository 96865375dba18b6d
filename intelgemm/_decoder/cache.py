"""One sequence's keys and values."""

import threading
from typing import Any, NoReturn

from intelgemm import _core
from intelgemm._base import checks
from intelgemm._layers.team import Team, workers_of


class Cache:
    """The keys and values of the tokens that a decoder has seen. It comes from `Decoder.new_cache`."""

    def __init__(self, owner: object, team: Team, native: _core.Cache, tokens: list[int]) -> None:
        # Only `_tokens` says how much of the native cache counts. So a call that fails has changed nothing.
        self._owner, self._team, self._native, self._tokens = owner, team, native, tokens
        self._lock = threading.RLock()
        self._writes = 0  # the passes that have written into it
        self._checked_length = 0  # up to which there is known to be memory

    def __len__(self) -> int:
        return len(self._tokens)

    def truncate(self, length: int) -> None:
        """Forgets all but the first `length` tokens. The memory is kept for the next ones."""
        with self._lock:
            del self._tokens[checks.integer("length", length, 0, len(self)) :]

    def copy(self) -> "Cache":
        """A cache with the same tokens, which goes on independently."""
        with self._lock:
            _require_room(self._team, self._native.copy(0), len(self))
            return Cache(self._owner, self._team, self._native.copy(len(self)), self._tokens.copy())

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> "Cache":
        return self.copy()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a cache belongs to its decoder and cannot be pickled; store its tokens")

    def __repr__(self) -> str:
        return f"<intelgemm cache of {len(self)} tokens>"

    def _require_room(self, more: int) -> None:
        if (length := len(self._tokens) + more) > self._checked_length:
            _require_room(self._team, self._native, length)
            self._checked_length = length + -length % _core.BLOCK_KEYS


def _require_room(team: Team, native: _core.Cache, length: int) -> None:
    if size := native.missing_bytes(length):
        workers_of(team).require_room(size, f"the keys and values of {length} tokens")


def reuse_prefix(cache: Cache, tokens: list[int]) -> list[int]:
    """Keeps what the cache has in common with `tokens`. Returns the rest of them, which is at least one."""
    kept = min(len(cache), len(tokens) - 1)
    if cache._tokens[:kept] != tokens[:kept]:
        kept = next(index for index in range(kept) if cache._tokens[index] != tokens[index])
    cache.truncate(kept)
    return tokens[kept:]
