"""A decoder's perplexity on some tokens, and its distance from a reference."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from intelgemm._base.progress import Progress
from intelgemm._engine.decoder import Decoder
from intelgemm._layers.dtypes import Array

_ROWS_AT_ONCE = 128  # their logits take 150 MB in float64, with a large vocabulary


@dataclass(frozen=True)
class Score:
    """The last three are None without a reference."""

    tokens: int
    perplexity: float
    reference_perplexity: float | None = None
    kl_divergence: float | None = None
    same_top_token: float | None = None


@dataclass(frozen=True)
class Distance:
    tokens: int
    kl_divergence: float
    same_top_token: float


def cut(tokens: list[int], context: int, opening: list[int]) -> list[list[int]]:
    """Each piece starts with `opening`, as the whole text does, since models rely on their first token."""
    rest = tokens[len(opening) :]
    length = max(context - len(opening), 1)
    pieces = [opening + rest[start : start + length] for start in range(0, len(rest), length)]
    return [piece for piece in pieces if len(piece) > 1]


def _log_probabilities(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    result: Array = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return result


def _predictions(net: Decoder, piece: list[int]) -> Iterator[tuple[Array, float]]:
    """For some rows at a time: their log probabilities, and the surprise at the tokens that do follow."""
    cache = net.new_cache()
    for start in range(0, len(piece) - 1, _ROWS_AT_ONCE):
        following = piece[start + 1 : start + 1 + _ROWS_AT_ONCE]
        given = piece[start : start + len(following)]
        logs = _log_probabilities(net(given, cache, all_logits=True))
        yield logs, -float(logs[np.arange(len(following)), following].sum())


def _divergence(logs: Array, reference_logs: Array) -> float:
    return float((np.exp(reference_logs) * (reference_logs - logs)).sum())


def _agreements(logs: Array, reference_logs: Array) -> int:
    return int((logs.argmax(axis=1) == reference_logs.argmax(axis=1)).sum())


def distance(net: Decoder, pieces: list[list[int]], reference_logits: Array) -> Distance:
    """`reference_logits` has a row for every token of the pieces, in their order."""
    divergence = 0.0
    agreements = 0
    start = 0
    for piece in pieces:
        row = start
        for logs, _ in _predictions(net, piece):
            reference_logs = _log_probabilities(reference_logits[row : row + len(logs)])
            divergence += _divergence(logs, reference_logs)
            agreements += _agreements(logs, reference_logs)
            row += len(logs)
        start += len(piece)
    count = start - len(pieces)
    return Distance(count, divergence / count, agreements / count)


def score(net: Decoder, reference: Decoder | None, pieces: list[list[int]], step: Progress) -> Score:
    """Predicts every token of a piece but its first."""
    surprise = 0.0
    reference_surprise = 0.0
    divergence = 0.0
    agreements = 0
    for piece in pieces:
        step("scoring")
        references = _predictions(reference, piece) if reference else None
        for logs, added in _predictions(net, piece):
            surprise += added
            if references:
                reference_logs, reference_added = next(references)
                reference_surprise += reference_added
                divergence += _divergence(logs, reference_logs)
                agreements += _agreements(logs, reference_logs)
    count = sum(len(piece) - 1 for piece in pieces)
    perplexity = float(np.exp(surprise / count))
    if reference is None:
        return Score(count, perplexity)
    return Score(
        count,
        perplexity,
        reference_perplexity=float(np.exp(reference_surprise / count)),
        kl_divergence=divergence / count,
        same_top_token=agreements / count,
    )
