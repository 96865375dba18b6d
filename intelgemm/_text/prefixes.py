"""The caches of finished requests, from which later ones start."""

from collections.abc import Iterable

from intelgemm._decoder.cache import Cache, common_length

_MAX_CACHES = 128


class Prefixes:
    def __init__(self) -> None:
        self._kept: dict[Cache, int] = {}  # with its bytes; the one that was used last comes last
        self.nbytes = 0  # a block that several share counts for each

    def _drop(self, cache: Cache) -> None:
        self.nbytes -= self._kept.pop(cache)

    def keep(self, cache: Cache) -> None:
        for other in list(self._kept):
            if common_length(other, cache._tokens) == len(other):
                self._drop(other)
        self._kept[cache] = cache.nbytes
        self.nbytes += self._kept[cache]

    def shrink(self, nbytes: int) -> None:
        while self._kept and (self.nbytes > nbytes or len(self._kept) > _MAX_CACHES):
            self._drop(next(iter(self._kept)))

    def longest(self, tokens: list[int], running: Iterable[Cache]) -> Cache | None:
        """A new cache with as many of the tokens as any has, short of the last."""
        lengths = {cache: common_length(cache, tokens) for cache in [*self._kept, *running]}
        best = max(reversed(lengths), key=lengths.__getitem__, default=None)
        if best is None or not lengths[best]:
            return None
        if best in self._kept and 2 * lengths[best] >= len(best):  # and not just for a shared system message
            self._kept[best] = self._kept.pop(best)
        cache = best.copy()
        cache.truncate(min(lengths[best], len(tokens) - 1))
        # What a window or a recurrent state has dropped is read again as a prompt is, in pieces.
        cache.truncate(cache._native.length())
        return cache
