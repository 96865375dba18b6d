"""Runs a drafter's network for several guesses in one call. cpp/decoder/guessing.h has the loop."""

from collections.abc import Sequence
from typing import NamedTuple

from intelgemm import _core
from intelgemm._graph.cache import Cache
from intelgemm._graph.runner import Runner
from intelgemm._graph.steps import HIDDEN_STATES, NEXT_HIDDEN_STATES
from intelgemm._layers.dtypes import Array


class Start(NamedTuple):
    """Where one text's guesses start from."""

    cache: Cache
    tokens: list[int]  # that the cache lacks
    sampler: _core.Sampler | None  # None only if no guess is wanted
    position: int  # of the first guess
    least_chances: Sequence[float]


class Guesses(NamedTuple):
    tokens: list[int]
    margins: list[float]


def _hidden_states(runner: Runner, rows: Array | None) -> _core.HiddenStates | None:
    if rows is None:
        return None
    network = runner.network
    return _core.HiddenStates(
        rows, input=network.input_indices[HIDDEN_STATES], output=network.output_indices[NEXT_HIDDEN_STATES]
    )


def guess(
    runner: Runner, starts: Sequence[Start], *, slope: float, bias: float, hidden: Array | None = None
) -> list[Guesses]:
    """Raises ValueError if some logits are not finite. The caller must hold the caches' locks.

    The caches' lengths stay as they are, and what the loop ran counts as withdrawn. `hidden` has a row for
    each of the tokens, if the network reads the model's hidden states.
    """
    drafts = []
    for cache, tokens, sampler, position, least_chances in starts:
        remembered = cache._native.truncate(len(cache))  # a window or a state may have lost some
        pending = cache._tokens[remembered:] + tokens
        drafts.append(_core.Draft(cache._native, pending, sampler, position, least_chances))
    states = _hidden_states(runner, hidden)
    results = _core.guess(runner.network.native, drafts, slope, bias, states, runner.require_room)
    if results is None:
        raise ValueError("the drafter's logits are NaN or infinite")
    return [Guesses(*result) for result in results]
