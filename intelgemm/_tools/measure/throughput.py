"""A model's tokens a second, for a prompt and for decode, at several lengths of context."""

from collections.abc import Callable, Sequence
from typing import Any

from intelgemm._decoder.decoder import Decoder
from intelgemm._tools.measure import token
from intelgemm._tools.measure.layers import RandomLayers
from intelgemm._tools.measure.probe import Probe

PROMPT, CONTEXTS = 512, (token.CONTEXT, 1024, 4096)
_SECONDS = 2.0  # for each figure but the first token's

# Key, heading and format.
COLUMNS = [
    ("threads", "threads", ""),
    ("context", "context", ""),
    ("prompt", "prompt", ""),
    ("prompt_tokens_per_second", "prompt tokens/s", ".1f"),
    ("tokens_per_second", "decode tokens/s", ".1f"),
    ("fraction", "fraction", ".2f"),
]


class WholeModel:
    """A checkpoint's own weights, timed as `RandomLayers` are."""

    key = "token"  # in the JSON

    def __init__(self, net: Decoder) -> None:
        self.net = net

    def prompt_us(self, context: int, count: int, seconds: float) -> float:
        return sum(token.prompt_parts(self.net, context, count, seconds).values())

    def token(self, probe: Probe, context: int, mb: int, seconds: float | None) -> dict[str, Any]:
        return token.measure(self.net, probe, context, mb, seconds)


def contexts_of(net: Decoder, given: Sequence[int] | None) -> list[int]:
    fitting = [context for context in CONTEXTS if context + PROMPT <= net.context]
    return [token.checked_context(net, context) for context in given or fitting] or [
        token.checked_context(net, None)
    ]


def measure(
    model: WholeModel | RandomLayers,
    probe: Probe,
    contexts: Sequence[int],
    *,
    prompt: int,
    mb: int,
    seconds: float | None,
    step: Callable[[str], None],
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """A row for each context, and all that is known of a token at the first."""
    rows, tokens, threads = [], list[dict[str, Any]](), len(model.net.team.cpus)
    for context in contexts:
        step(f"{threads} threads at a context of {context}")
        tokens.append(model.token(probe, context, mb, seconds or (_SECONDS if tokens else None)))
        count = min(prompt, model.net.context - context)
        row: dict[str, Any] = {"threads": threads, "context": context, "prompt": count}
        row["prompt_tokens_per_second"] = count * 1e6 / model.prompt_us(context, count, seconds or _SECONDS)
        rows.append(row | {key: tokens[-1][key] for key in ("tokens_per_second", "fraction")})
    return rows, tokens[0]
