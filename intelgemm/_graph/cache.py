"""What a decoder remembers of one sequence."""

import os
import threading
from typing import Any, NamedTuple, NoReturn

import numpy as np

from intelgemm import _core
from intelgemm._base import checks
from intelgemm._layers.dtypes import Array


class _HiddenStates(NamedTuple):
    """The model's hidden states for some of the last tokens, which a drafter has yet to read."""

    first: int  # position
    rows: Array  # never changed, so copies of a cache share them

    def between(self, first: int, end: int) -> "_HiddenStates":
        start = max(first, self.first)
        return _HiddenStates(start, self.rows[start - self.first : max(end - self.first, 0)])


_NO_HIDDEN_STATES = _HiddenStates(0, np.empty((0, 0), np.float32))


class Cache:
    """The keys and values of the tokens that a decoder has seen. It comes from `Decoder.new_cache`."""

    def __init__(self, owner: object, native: _core.Cache, tokens: list[int]) -> None:
        # Only `_tokens` says how long the sequence is. So a call that fails has changed nothing. The native
        # cache may hold fewer of them, and the next call then runs the others again.
        self._tokens = tokens
        self._native = native
        self._owner = owner
        # These two are a drafter's, and go with the cache through copies and cuts.
        self._companion: Cache | None = None
        self._hidden = _NO_HIDDEN_STATES
        self._guard = threading.RLock()
        self._process = os.getpid()

    @property
    def _lock(self) -> "threading.RLock":
        if self._process != os.getpid():  # whoever held it at the fork is not in this process
            if not self._guard.acquire(blocking=False):
                raise ValueError("another thread was changing this cache when the process forked")
            self._guard.release()
            self._process = os.getpid()
        return self._guard

    def __len__(self) -> int:
        return len(self._tokens)

    @property
    def nbytes(self) -> int:
        """The memory that it keeps alive, with what it shares with its copies."""
        with self._lock:
            return self._native.bytes() + (0 if self._companion is None else self._companion.nbytes)

    def truncate(self, length: int) -> None:
        """Forgets all but the first `length` tokens."""
        with self._lock:
            length = checks.integer("length", length, 0, len(self))
            self._native.truncate(length)
            del self._tokens[length:]
            self._hidden = self._hidden.between(0, length)
            if self._companion is not None:
                self._companion.truncate(min(length, len(self._companion)))

    def copy(self) -> "Cache":
        """A cache with the same tokens, which goes on independently. They share what both have seen."""
        with self._lock:
            twin = Cache(self._owner, _core.Cache(self._native), self._tokens.copy())
            twin._companion = None if self._companion is None else self._companion.copy()
            twin._hidden = self._hidden
        twin.truncate(len(twin))
        return twin

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> "Cache":
        return self.copy()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a cache belongs to its decoder and cannot be pickled; store its tokens")

    def __repr__(self) -> str:
        return f"<intelgemm cache of {len(self)} tokens>"


def common_length(cache: Cache, tokens: list[int]) -> int:
    """How many tokens the two start with alike. Comparing slices is much faster than a loop."""
    length = 0
    step = 512
    while step:
        some = cache._tokens[length : length + step]
        if len(some) == step and some == tokens[length : length + step]:
            length += step
        else:
            step //= 8
    return length


def tokens_of(cache: Cache) -> list[int]:
    """The cache's own list, which the caller must not change."""
    return cache._tokens


def withdraw(cache: Cache, count: int) -> None:
    """Takes back the last tokens, which were guesses. Their keys and values stay until the next call."""
    del cache._tokens[len(cache) - count :]


def confirm(cache: Cache, *tokens: int) -> None:
    """Puts back the first of the tokens that were withdrawn."""
    cache._tokens += tokens


def snapshot(cache: Cache, length: int) -> None:
    """Keeps a length resumable, until two further snapshots have been taken."""
    with cache._lock:
        cache._native.snapshot(length)


def resumable_length(cache: Cache, length: int) -> int:
    """The greatest length, up to `length`, to which it can go back without running tokens again."""
    with cache._lock:
        return cache._native.resumable(length)


def prefix_of(cache: Cache, length: int) -> Cache:
    """A copy with the first tokens, and with no snapshots."""
    twin = cache.copy()
    twin._native.snapshot(0)  # it keeps the last two, so these push out the others
    twin._native.snapshot(length)
    twin.truncate(length)
    return twin


def bytes_beside(cache: Cache, other: Cache) -> int:
    """The memory that it keeps alive, without what `other` does too."""
    size = cache._native.bytes_beside(other._native)
    if cache._companion is None:
        return size
    if other._companion is None:
        return size + cache._companion.nbytes
    return size + bytes_beside(cache._companion, other._companion)


def lock_of(cache: Cache) -> "threading.RLock":
    """It guards the companion too."""
    return cache._lock


def companion_of(cache: Cache) -> Cache | None:
    """A drafter's cache for the same text. It may lag behind, or run a few guesses ahead."""
    return cache._companion


def set_companion(cache: Cache, companion: Cache | None) -> None:
    cache._companion = companion


def add_hidden_states(cache: Cache, rows: Array) -> None:
    """Keeps those of its last tokens, after any earlier ones that lead up to them."""
    first = len(cache) - len(rows)
    earlier = cache._hidden.between(0, first)
    if len(earlier.rows) and earlier.first + len(earlier.rows) == first:
        cache._hidden = _HiddenStates(earlier.first, np.concatenate([earlier.rows, rows]))
    else:
        cache._hidden = _HiddenStates(first, rows.copy())


def hidden_states_of(cache: Cache, first: int, end: int, width: int) -> Array:
    """Tokens that ran outside the engine have left none. They get zeros, which only makes guesses worse."""
    kept = cache._hidden.between(first, end)
    rows = np.zeros((max(end - first, 0), width), np.float32)
    if len(kept.rows):
        rows[kept.first - first :][: len(kept.rows)] = kept.rows
    return rows


def drop_hidden_states_before(cache: Cache, position: int) -> None:
    kept = cache._hidden.between(position, len(cache))
    cache._hidden = kept._replace(rows=kept.rows.copy())
