"""Runs a loaded network on caches. It takes checked tokens, and changes no cache unless it succeeds."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from intelgemm import _core
from intelgemm._base import checks
from intelgemm._graph.cache import Cache, resumable_length
from intelgemm._graph.network import Network
from intelgemm._layers.dtypes import Array
from intelgemm._layers.team import Team, workers_of

Logits = NDArray[np.float32]
_RLock: Any = type(threading.RLock())
BLOCK = 64  # tokens by which a cache grows
_PAST_ANY_WINDOW = 1 << 22


class Runner:
    def __init__(self, network: Network, team: Team) -> None:
        self.network = network
        self.team = team
        self.passes = 0
        self.step_ns: NDArray[np.int64] | None = None  # if set, passes add the time of each of the parts
        self.profile: _core.Profile | None = None  # if set, it gets the stages of the latest pass
        self._identity = object()  # its caches hold this, and so do not keep its weights alive
        self._empty = network.native.new_cache()

    def new_cache(self) -> Cache:
        return Cache(self._identity, self.network.native.new_cache(), [])

    def made_up_cache(self, length: int) -> Cache:
        """A cache of made-up keys, for timing. A long prompt would take minutes."""
        native = self.network.native.new_cache()
        self.require_room(native.missing_bytes(length, length))
        native.fill(length)
        return Cache(self._identity, native, [0] * length)

    def owns(self, cache: Cache) -> bool:
        return cache._owner is self._identity

    def most_cache_bytes(self, blocks: int, at_once: int) -> int:
        """The most that a cache holds on its way to so many blocks, with up to `at_once` tokens a pass."""
        return self._empty.most_bytes(blocks * BLOCK, at_once)

    @property
    def forgets(self) -> bool:
        """Whether a window or a recurrent state drops what going back would need."""
        blocks = _PAST_ANY_WINDOW // BLOCK
        return self._empty.most_bytes(_PAST_ANY_WINDOW, 1) < blocks * self._empty.most_bytes(BLOCK, 1)

    def require_context(self, cached: int, more: int) -> None:
        context = self.network.context
        if cached + more > context:
            counts = f"{cached + more}: {cached} in the cache and {more} new" if cached else more
            raise ValueError(f"the model's context is {context} tokens, and this would make {counts}")

    def require_room(self, size: int) -> None:
        workers_of(self.team).require_room(size, "the keys, values and logits of these tokens")

    def run(
        self,
        lists: list[list[int]],
        caches: list[Cache],
        wanted: list[int],
        is_batch: bool = False,
        exchange: _core.Exchange | None = None,
    ) -> Logits:
        """Appends each list of tokens to its cache, and returns the logits of its last `wanted` ones.

        In a batch, an error says whose tokens failed. This calls few functions: the weights have pushed
        Python out of the caches, so each line is slow.
        """
        locks = [cache._lock for cache in sorted(caches, key=id)]
        lengths = []
        natives = []
        pending = []
        # The locks are taken in one call of C, and released in another, so Ctrl-C cannot fall between two.
        held: list[threading.RLock] = []
        releasing = map(_RLock.release, held)
        try:
            held.extend(filter(_RLock.acquire, locks))
            for index, cache in enumerate(caches):
                length = len(cache._tokens)
                self.require_context(length, len(lists[index]))
                lengths.append(length)
                natives.append(cache._native)
                remembered = cache._native.truncate(length)  # a window or a state may have lost some
                pending.append(cache._tokens[remembered:] + lists[index])
            logits, failed = self.network.native.run(
                natives, pending, wanted, self.require_room, self.step_ns, self.profile, exchange
            )
            if failed:
                raise _not_finite(failed if is_batch else [])
            for index, cache in enumerate(caches):
                cache._tokens += lists[index]
            self.passes += 1
            return logits
        except BaseException:
            for length, cache in zip(lengths, caches, strict=False):
                cache.truncate(length)
            raise
        finally:
            list(releasing)

    def run_with(
        self,
        lists: list[list[int]],
        caches: list[Cache],
        wanted: list[int],
        *,
        inputs: Mapping[str, Array] | None = None,
        outputs: Sequence[str] = (),
    ) -> tuple[Logits, dict[str, Array]]:
        """As `run`, with some of the network's named inputs and outputs.

        Each has a row for every token of the lists, in their order. The result's second part has the outputs.
        """
        exchange = self.network.exchange(sum(map(len, lists)), inputs or {}, outputs)
        with ExitStack() as locks:
            for cache in sorted(caches, key=id):
                locks.enter_context(cache._lock)
            behind = [cache for cache in caches if resumable_length(cache, len(cache)) < len(cache)]
            if behind:  # their tokens that run again have no rows in the arrays
                self.run([[] for _ in behind], behind, [0] * len(behind))
            logits = self.run(lists, caches, wanted, exchange=exchange.native)
            if inputs:
                for cache, tokens in zip(caches, lists, strict=True):
                    cache._tokens[len(cache) - len(tokens) :] = [_core.GIVEN_ROW] * len(tokens)
        return logits, exchange.outputs


def _not_finite(sequences: list[int]) -> ValueError:
    whose = f" of {checks.listed(f'tokens[{index}]' for index in sequences)}" if sequences else ""
    return ValueError(f"the logits{whose} are NaN or infinite: a weight is, or a value overflowed")
