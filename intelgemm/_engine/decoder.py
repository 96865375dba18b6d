"""A whole language model, which decodes a token in one dispatch."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NoReturn, overload

import numpy as np
from numpy.typing import NDArray

from intelgemm._base import checks
from intelgemm._base.objects import making_many_objects
from intelgemm._base.progress import ProgressBar, no_bar
from intelgemm._base.progress import progress as progress_bar
from intelgemm._engine.drafting import Drafting
from intelgemm._engine.drafts import kinds
from intelgemm._engine.drafts.networks import NetworkDrafter
from intelgemm._engine.engine import Engine
from intelgemm._engine.job import Job
from intelgemm._engine.requests import Failed, Request, Sampling, Token, checked_sampling
from intelgemm._files.checkpoint import Checkpoint
from intelgemm._files.overrides import Overrides
from intelgemm._files.sources import Source
from intelgemm._graph.cache import Cache, snapshot, tokens_of
from intelgemm._graph.network import Network
from intelgemm._graph.runner import Logits, Runner
from intelgemm._layers import arrays
from intelgemm._layers.layer import Packed
from intelgemm._layers.options import LayerOptions
from intelgemm._layers.team import Team
from intelgemm._models import drafters
from intelgemm._models.generation import TokenRules, token_rules
from intelgemm._models.loading import declaration_of, load_network
from intelgemm._models.opening import open_for_decoder
from intelgemm._weights.recipe import FAST

Tokens = Sequence[int] | NDArray[Any]
DrafterChoice = Source | Literal[False] | None


class Decoder(Packed):
    """A language model. It comes from `Decoder.load`, and is called as `net(tokens, cache)`.

    Its logits have the same bits for every kernel family, team, batch and way of cutting a prompt.
    """

    _runner: Runner
    _drafting: Drafting
    _rules: TokenRules | str  # or why they cannot be read, which stops only `generate`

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
        context: int | None = None,
        settings: Mapping[str, Any] | None = None,
        drafter: DrafterChoice = None,
        progress: bool = False,
    ) -> "Decoder":
        """Loads a file, a folder or a Hub id. With `progress`, it shows a bar on standard error.

        `bits` of 4 to 6 without a `group_size` runs a sample of tokens, and rounds the weights to suit it.
        `context` is the most tokens. `settings` override those of the model's files, and None drops one.
        `drafter` guesses tokens for `generate`. By default it is the model's own, if any; False loads none.
        An architecture, a setting or a tensor that the decoder cannot apply raises ValueError.
        """
        options = LayerOptions.of(team, activations, bits, group_size)
        bar = progress_bar if checks.flag("progress", progress) else no_bar
        checkpoint = open_for_decoder(source, revision, gguf_file, Overrides.of(settings, context))
        return decoder_of(checkpoint, options, bar, drafter=drafter)

    @property
    def vocab_size(self) -> int:
        return self._runner.network.vocab_size

    @property
    def context(self) -> int:
        """The most tokens that a cache can hold."""
        return self._runner.network.context

    @property
    def nbytes(self) -> int:
        """The memory that the packed weights and the embedding hold, with those of any drafter."""
        return sum(runner.network.nbytes for runner in (self._runner, *self._drafting.runners))

    def new_cache(self) -> Cache:
        """An empty cache for one sequence. It grows as it is used."""
        return self._runner.new_cache()

    def __call__(self, tokens: Tokens, cache: Cache, *, all_logits: bool = False) -> Logits:
        """Appends the tokens to the cache. Returns the last one's logits, or [len(tokens), vocab_size]."""
        checks.flag("all_logits", all_logits)
        checked = self._checked("tokens", tokens)
        wanted = len(checked) if all_logits else 1
        logits = self._runner.run([checked], [self._checked_cache("cache", cache)], [wanted])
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
        caches = [self._checked_cache(f"caches[{index}]", cache) for index, cache in enumerate(caches)]
        if len(set(map(id, caches))) < len(caches):
            raise ValueError("caches must all differ, and one cache is given twice; use cache.copy()")
        lists = [self._checked(f"tokens[{index}]", each) for index, each in enumerate(tokens)]
        wanted = [len(each) if all_logits else 1 for each in lists]
        logits = self._runner.run(lists, caches, wanted, is_batch=True)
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
        draft: int | None = None,
        cache: Cache | None = None,
    ) -> Iterator[int]:
        """Yields the tokens that follow, up to and including one that the model's generation config stops at.

        Args:
            temperature: 0 takes the likeliest token. Above 0, tokens are drawn, as `seed` decides.
            top_k, top_p: draw only from the k likeliest, and from the fewest that have probability p.
            repetition_penalty: above 1, makes each token of the text so far less likely.
            draft: how many tokens to guess ahead and check in one pass. That changes only the speed. By
                default the number is chosen at each step.
            cache: go on from this one. It ends up with all the tokens but the last that was yielded.
        """
        prompt = self._checked("tokens", tokens)
        cache = self.new_cache() if cache is None else self._checked_cache("cache", cache)
        count = checks.integer("max_new_tokens", max_new_tokens, 0, 1 << 60)
        self._runner.require_context(len(cache), len(prompt))
        room = self.context + 1 - len(cache) - len(prompt)  # the last token is never run
        if room < count:
            raise ValueError(f"max_new_tokens is {count}, but the context of {self.context} leaves {room}")
        sampling = checked_sampling(
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
            repetition_penalty=repetition_penalty,
            draft=draft,
        )
        if isinstance(self._rules, str):
            raise ValueError(self._rules)
        return _generate(engine_of(self, self._rules), prompt, cache, count, sampling)

    def _checked_cache(self, name: str, cache: object) -> Cache:
        if not isinstance(cache, Cache):
            raise TypeError(f"{name} must come from new_cache(), got {type(cache).__name__}")
        if not self._runner.owns(cache):
            raise ValueError(f"{name} belongs to another model; use this decoder's new_cache()")
        return cache

    def _checked(self, name: str, tokens: Any) -> list[int]:
        if isinstance(tokens, (list, tuple, range)) or bool(getattr(tokens, "shape", ())):  # before any copy
            self._runner.require_context(0, len(tokens))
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
            if not 0 <= token < self._runner.network.vocab_size:
                raise ValueError(f"{name} must be from 0 to {self.vocab_size - 1}, got the token {token}")
        return values

    def __repr__(self) -> str:
        sizes = f"vocab_size={self.vocab_size} context={self.context}"
        widened = self._runner.network.widened
        if widened:
            sizes += f", with 16-bit attention in {widened} of its layers, whose heads are too uneven for 8"
        return f"<intelgemm.Decoder of {self.nbytes / 1e6:.0f} MB, {sizes}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a decoder cannot be pickled; load its checkpoint again")


def _generate(
    engine: Engine, prompt: list[int], cache: Cache, count: int, sampling: Sampling
) -> Iterator[int]:
    if not count:
        return
    job = Job(Request(tokens_of(cache) + prompt, count, sampling))
    start = len(cache)
    job.cache = cache
    job.cached_tokens = start
    engine.add(job)
    snapshot(cache, start)  # for undoing it all after an error
    try:
        while not engine.is_idle:
            for _, event in engine.step():
                if isinstance(event, Failed):
                    raise event.error
                if not isinstance(event, Token):
                    return
                state = len(cache), tokens_of(cache)[-1:]
                yield event.token
                if (len(cache), tokens_of(cache)[-1:]) != state:
                    start = len(cache)
                    raise ValueError("the cache was changed while generate was using it")
    except (Exception, KeyboardInterrupt):
        cache.truncate(min(start, len(cache)))
        raise


def runner_of(decoder: Decoder) -> Runner:
    return decoder._runner


def engine_of(decoder: Decoder, rules: TokenRules, cache_bytes: int | None = None) -> Engine:
    return Engine(decoder._runner, decoder._drafting, rules, cache_bytes)


def drafting_of(decoder: Decoder) -> Drafting:
    return decoder._drafting


def _load_networks(
    checkpoint: Checkpoint, options: LayerOptions, bar: ProgressBar, choice: DrafterChoice
) -> tuple[Network, NetworkDrafter | None]:
    declaration = declaration_of(checkpoint)
    if choice is None or choice is False:
        network = load_network(declaration, checkpoint, options, bar)
        found = drafters.own(checkpoint, declaration, options) if choice is None else None
        guessing = drafters.load_if_it_fits(found, network, options, bar) if found else None
    else:
        checks.of_type("drafter", choice, str | os.PathLike, "a file, a folder, a Hub id or False")
        found = drafters.named(choice, checkpoint, declaration, options)
        network = load_network(declaration, checkpoint, options, bar)
        guessing = found.load(network, options, bar)
    if not (found and guessing):
        return network, None
    return network, kinds.CLASSES[found.kind](Runner(guessing, options.team))


def decoder_of(
    checkpoint: Checkpoint,
    options: LayerOptions,
    bar: ProgressBar = no_bar,
    rules: TokenRules | None = None,
    drafter: DrafterChoice = False,
) -> Decoder:
    """Loads a checkpoint. `rules` are its own, if the caller has read them already."""
    with making_many_objects():
        network, loaded_drafter = _load_networks(checkpoint, options, bar, drafter)
    try:
        rules = rules or token_rules(checkpoint, network.vocab_size)
    except ValueError as error:
        return decoder_around(network, options, str(error), loaded_drafter)
    return decoder_around(network, options, rules, loaded_drafter)


def decoder_around(
    network: Network, options: LayerOptions, rules: TokenRules | str, drafter: NetworkDrafter | None = None
) -> Decoder:
    decoder = Decoder.__new__(Decoder)
    decoder._team = options.team
    decoder._activations = options.activations
    decoder._matrices = network.matrices + (drafter.runner.network.matrices if drafter else [])
    decoder._runner = Runner(network, options.team)
    decoder._drafting = Drafting(decoder._runner, drafter)
    decoder._rules = rules
    return decoder
