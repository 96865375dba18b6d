"""A whole language model, which decodes a token in one dispatch."""

import threading
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NoReturn, overload

import numpy as np
from numpy.typing import NDArray

from intelgemm import _core
from intelgemm._base import checks
from intelgemm._base.progress import ProgressBar, no_bar
from intelgemm._base.progress import progress as progress_bar
from intelgemm._checkpoints.checkpoint import Checkpoint, Options
from intelgemm._checkpoints.load import Source, open_checkpoint
from intelgemm._decoder.cache import Cache
from intelgemm._decoder.declaration import Network
from intelgemm._decoder.generation import Drafter, Sampling, stop_tokens
from intelgemm._decoder.loading import load_network
from intelgemm._decoder.tensors import FAST
from intelgemm._layers import arrays
from intelgemm._layers.layer import Packed
from intelgemm._layers.team import Team, workers_of

Logits = NDArray[np.float32]
_Lists = list[list[int]]
_RLock: Any = type(threading.RLock())
Tokens = Sequence[int] | NDArray[Any]


class Decoder(Packed):
    """A language model. It comes from `Decoder.load`, and is called as `net(tokens, cache)`.

    Its logits have the same bits for every kernel family, team, batch and way of cutting a prompt.
    """

    _network: Network
    _stop_tokens: frozenset[int]
    _identity: object  # its caches hold this, and so do not keep its weights alive
    _calls = 0
    _step_ns: NDArray[np.int64] | None = None  # if set, passes add the time of each of the network's parts
    _profile: _core.Profile | None = None  # if set, it gets the stages of the latest pass

    def __init__(self, *arguments: Any, **options: Any) -> None:
        raise TypeError("a decoder comes from Decoder.load(source)")

    @classmethod
    def load(
        cls,
        source: Source,
        *,
        team: Team | None = None,
        activations: str = FAST,
        bits: int | None = None,
        group_size: int | None = None,
        revision: str | None = None,
        gguf_file: str | None = None,
        progress: bool = False,
    ) -> "Decoder":
        """Loads a file, a folder or a Hub id. With `progress`, it shows a bar on standard error.

        An architecture, a setting or a tensor that the decoder cannot apply raises ValueError.
        """
        options = Options.of(team, activations, bits, group_size)
        bar = progress_bar if checks.flag("progress", progress) else no_bar
        return decoder_of(open_checkpoint(source, revision, gguf_file), options, bar)

    @property
    def vocab_size(self) -> int:
        return self._network.vocab_size

    @property
    def context(self) -> int:
        """The most tokens that a cache can hold."""
        return self._network.context

    @property
    def nbytes(self) -> int:
        """The memory that the packed weights and the embedding hold."""
        return self._network.nbytes

    def new_cache(self) -> Cache:
        """An empty cache for one sequence. It grows as it is used."""
        return Cache(self._identity, self._network.native.new_cache(), [])

    def __call__(self, tokens: Tokens, cache: Cache, *, all_logits: bool = False) -> Logits:
        """Appends the tokens to the cache. Returns the last one's logits, or [len(tokens), vocab_size]."""
        checks.flag("all_logits", all_logits)
        own = self._checked("tokens", tokens)
        logits = self._run([own], [self._own("cache", cache)], [len(own) if all_logits else 1])
        return logits if all_logits else logits[0]

    @overload
    def step(
        self, tokens: Sequence[Tokens], caches: Sequence[Cache], *, all_logits: Literal[False] = ...
    ) -> Logits: ...

    @overload
    def step(
        self, tokens: Sequence[Tokens], caches: Sequence[Cache], *, all_logits: Literal[True]
    ) -> list[Logits]: ...

    def step(
        self, tokens: Sequence[Tokens], caches: Sequence[Cache], *, all_logits: bool = False
    ) -> Logits | list[Logits]:
        """Appends each list of tokens to its cache, in one pass over the weights.

        Returns the logits of each one's last token, as [len(caches), vocab_size]. With `all_logits` it
        returns a list, with an array [len(its tokens), vocab_size] for each sequence.
        """
        checks.flag("all_logits", all_logits)
        if not isinstance(caches, list | tuple) or not hasattr(tokens, "__len__"):
            raise TypeError("step takes a list of lists of tokens, and a list of caches")
        if len(tokens) != len(caches):
            raise ValueError(f"tokens must have a list for each of {len(caches)} caches, got {len(tokens)}")
        caches = [self._own(f"caches[{index}]", cache) for index, cache in enumerate(caches)]
        if len(set(map(id, caches))) < len(caches):
            raise ValueError("caches must all differ, and one cache is given twice; use cache.copy()")
        lists = [self._checked(f"tokens[{index}]", each) for index, each in enumerate(tokens)]
        wanted = [len(each) if all_logits else 1 for each in lists]
        logits = self._run(lists, caches, wanted, is_batch=True)
        return np.split(logits, np.cumsum(list(map(len, lists))))[:-1] if all_logits else logits

    def generate(
        self,
        tokens: Tokens,
        *,
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        repetition_penalty: float = 1.0,
        draft: int = 0,
        cache: Cache | None = None,
    ) -> Iterator[int]:
        """Yields the tokens that follow, up to and including one that the model's generation config stops at.

        Args:
            temperature: 0 takes the likeliest token. Above 0, tokens are drawn, as `seed` decides.
            top_k, top_p: draw only from the k likeliest, and from the fewest that have probability p.
            repetition_penalty: above 1, makes each token of the text so far less likely.
            draft: at temperature 0, guess up to this many tokens from the text so far, and check them in
                one pass. The tokens are the same, and come sooner if the text repeats itself.
            cache: go on from this one. It ends up with all the tokens but the last that was yielded.
        """
        prompt = self._checked("tokens", tokens)
        cache = self.new_cache() if cache is None else self._own("cache", cache)
        count = checks.integer("max_new_tokens", max_new_tokens, 0, 1 << 60)
        self._require_context(len(cache), len(prompt))
        if (room := self.context + 1 - len(cache) - len(prompt)) < count:
            raise ValueError(f"max_new_tokens is {count}, but the context of {self.context} leaves {room}")
        sampling = Sampling(temperature, top_k, top_p, seed, repetition_penalty, draft)
        return self._generate(prompt, cache, count, sampling)

    def _generate(self, pending: list[int], cache: Cache, count: int, sampling: Sampling) -> Iterator[int]:
        start, drafter, guesses, draft = len(cache), Drafter(), list[int](), sampling.draft
        sampler = self._network.native.new_sampler(sampling)
        sampler.note(cache._tokens + pending if sampling.repetition_penalty != 1 else [])
        drafter.note(cache._tokens + pending if draft else [])
        with cache._lock:
            cache._native.snapshot(start)  # for undoing it all after an error
        try:
            while count > 0:
                rows = self._run([pending + guesses], [cache], [1 + len(guesses)])
                del cache._tokens[len(cache) - len(guesses) :]
                for logits, guess in zip(rows, [*guesses, None], strict=True):
                    token, length, count = sampler.choose(logits), len(cache), count - 1
                    last = cache._tokens[-1:]
                    yield token
                    if token in self._stop_tokens:
                        return
                    if (len(cache), cache._tokens[-1:]) != (length, last):
                        start = len(cache)
                        raise ValueError("the cache was changed while generate was using it")
                    drafter.note([token] if draft else [])
                    if token != guess or cache._native.length() <= length:  # truncating drops the guesses
                        break
                    cache._tokens.append(token)  # its keys and values are there already
                pending = [token]
                guesses = drafter.guess(min(draft, count - 1)) if draft and count > 1 else []
        except (Exception, KeyboardInterrupt):
            cache.truncate(min(start, len(cache)))
            raise

    def _own(self, name: str, cache: Any) -> Cache:
        if not isinstance(cache, Cache):
            raise TypeError(f"{name} must come from new_cache(), got {type(cache).__name__}")
        if cache._owner is not self._identity:
            raise ValueError(f"{name} belongs to another model; use this decoder's new_cache()")
        return cache

    def _checked(self, name: str, tokens: Any) -> list[int]:
        if isinstance(tokens, (list, tuple, range)) or bool(getattr(tokens, "shape", ())):  # before any copy
            self._require_context(0, len(tokens))
        if type(tokens) is list and set(map(type, tokens)) == {int}:
            values = tokens.copy()
        else:
            array = arrays.as_array(name, tokens)
            if array.size and array.dtype.kind not in "iu":
                raise TypeError(f"{name} must be integers, got {array.dtype}")
            if array.ndim != 1:
                raise ValueError(f"{name} must be one sequence's tokens, got shape {list(array.shape)}")
            values = array.tolist()
        if not values:
            raise ValueError(f"{name} must hold at least one token, got none")
        for token in (min(values), max(values)):
            if not 0 <= token < self._network.vocab_size:
                raise ValueError(f"{name} must be from 0 to {self.vocab_size - 1}, got the token {token}")
        return values

    def _require_context(self, cached: int, more: int) -> None:
        if cached + more > self._network.context:
            counts = f"{cached + more}: {cached} in the cache and {more} new" if cached else more
            raise ValueError(f"the model's context is {self.context} tokens, and this would make {counts}")

    def _require_room(self, size: int) -> None:
        workers_of(self._team).require_room(size, "the keys, values and logits of these tokens")

    def _run(self, lists: _Lists, caches: list[Cache], wanted: list[int], is_batch: bool = False) -> Logits:
        """Returns the logits of each sequence's last `wanted` tokens. In a batch, an error says whose.

        It is kept plain: the weights have pushed Python out of the caches, so each line is slow.
        """
        locks, held = [cache._lock for cache in sorted(caches, key=id)], list[Any]()
        lengths, natives, pending = [], [], []
        # The locks are taken in one call of C, and released in another, so Ctrl-C cannot fall between two.
        releasing = map(_RLock.release, held)
        try:
            held.extend(filter(_RLock.acquire, locks))
            for index, cache in enumerate(caches):
                tokens, length = lists[index], len(cache._tokens)
                self._require_context(length, len(tokens))
                lengths.append(length)
                natives.append(cache._native)
                pending.append(cache._tokens[cache._native.truncate(length) :] + tokens)
            run = self._network.native.run
            logits, failed = run(natives, pending, wanted, self._require_room, self._step_ns, self._profile)
            if failed:
                whose = f" of {checks.listed([f'tokens[{index}]' for index in failed])}" * is_batch
                raise ValueError(f"the logits{whose} are NaN or infinite: a weight is, or a value overflowed")
            for index, cache in enumerate(caches):
                cache._tokens += lists[index]
            self._calls += 1
            return logits
        except BaseException:
            for length, cache in zip(lengths, caches, strict=False):
                cache.truncate(length)
            raise
        finally:
            list(releasing)

    def __repr__(self) -> str:
        sizes = f"vocab_size={self.vocab_size} context={self.context}"
        if widened := self._network.widened:
            sizes += f", with 16-bit attention in {widened} of its layers, whose heads are too uneven for 8"
        return f"<intelgemm.Decoder of {self.nbytes / 1e6:.0f} MB, {sizes}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a decoder cannot be pickled; load its checkpoint again")


def decoder_of(checkpoint: Checkpoint, options: Options, bar: ProgressBar = no_bar) -> Decoder:
    stops = stop_tokens(checkpoint)
    return decoder_around(load_network(checkpoint, options, bar), options, stops)


def decoder_around(network: Network, options: Options, stops: frozenset[int] = frozenset()) -> Decoder:
    decoder = Decoder.__new__(Decoder)
    decoder._team, decoder._activations = options.team, options.activations
    decoder._matrices = network.matrices
    decoder._network, decoder._stop_tokens, decoder._identity = network, stops, object()
    return decoder
