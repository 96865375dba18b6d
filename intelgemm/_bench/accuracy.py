"""A decoder's perplexity on some tokens, and its distance from a reference."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from intelgemm._engine.decoder import Decoder
from intelgemm._layers.dtypes import Array

_ROWS_AT_ONCE = 128  # their logits take 150 MB in float64, with a large vocabulary


def cut(tokens: list[int], context: int, opening: list[int]) -> list[list[int]]:
    """Each piece starts with `opening`, as the whole text does, since models rely on their first token."""
    rest, length = tokens[len(opening) :], max(context - len(opening), 1)
    pieces = [opening + rest[start : start + length] for start in range(0, len(rest), length)]
    return [piece for piece in pieces if len(piece) > 1]


def _log_probabilities(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    result: Array = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return result


def score(nets: Sequence[Decoder], pieces: list[list[int]], step: Callable[[str], None]) -> dict[str, Any]:
    """A second decoder is the reference. Every token of a piece but its first is predicted."""
    surprise, divergence, agreed = np.zeros(len(nets)), 0.0, 0
    for piece in pieces:
        step("scoring")
        pairs = [(net, net.new_cache()) for net in nets]
        for start in range(0, len(piece) - 1, _ROWS_AT_ONCE):
            following = piece[start + 1 : start + 1 + _ROWS_AT_ONCE]
            given = piece[start : start + len(following)]
            logs = [_log_probabilities(net(given, cache, all_logits=True)) for net, cache in pairs]
            surprise -= [own[np.arange(len(following)), following].sum() for own in logs]
            if len(logs) > 1:
                divergence += float((np.exp(logs[1]) * (logs[1] - logs[0])).sum())
                agreed += int((logs[0].argmax(axis=1) == logs[1].argmax(axis=1)).sum())
    count = sum(len(piece) - 1 for piece in pieces)
    perplexity, *reference = np.exp(surprise / count).tolist()
    report = {"tokens": count, "perplexity": perplexity}
    if reference:
        report["reference_perplexity"] = reference[0]
        report |= {"kl_divergence": divergence / count, "same_top_token": agreed / count}
    return report
