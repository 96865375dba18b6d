"""A model's tokens a second, for a prompt and for decode, at several lengths of context."""

from dataclasses import dataclass

from intelgemm._base.progress import progress
from intelgemm._bench import token
from intelgemm._bench.probe import Probe
from intelgemm._bench.records import Throughput, Token
from intelgemm._engine.decoder import Decoder

PROMPT = 512
CONTEXTS = token.CONTEXT, 1024, 4096
_SECONDS = 2.0  # for each figure but the first token's, which is also divided into its parts


@dataclass(frozen=True)
class Workload:
    """What to time. None takes the default."""

    contexts: list[int] | None
    prompt: int
    mb: int
    seconds: float | None


class WholeModel:
    """A model whose every step is run."""

    def __init__(self, net: Decoder) -> None:
        self.net = net

    def scale(self, kind: str) -> float:
        """The model's steps of this kind, for each one that is run."""
        return 1

    def prompt_us(self, context: int, count: int, seconds: float) -> float:
        parts = token.prompt_parts(self.net, context, count, seconds)
        return sum(us * self.scale(kind) for kind, us in parts.items())

    def time_token(self, probe: Probe, context: int, mb: int, seconds: float) -> Token:
        return token.measure(self.net, probe, context, mb, seconds)


def _contexts(given: list[int] | None, limit: int) -> list[int]:
    """The given contexts, or else the usual ones that leave room for a prompt."""
    if given:
        return [token.checked_context(context, limit) for context in given]
    fitting = [context for context in CONTEXTS if context + PROMPT <= limit]
    return fitting or [token.checked_context(None, limit)]


def measure(model: WholeModel, probe: Probe, workload: Workload) -> tuple[list[Throughput], Token]:
    """A row for each context, and all that is known of a token at the first."""
    threads = len(model.net.team.cpus)
    contexts = _contexts(workload.contexts, model.net.context)
    rows: list[Throughput] = []
    tokens: list[Token] = []
    with progress(len(contexts)) as step:
        for context in contexts:
            step(f"{threads} threads at a context of {context}")
            usual_seconds = _SECONDS if tokens else token.SECONDS
            timed = model.time_token(probe, context, workload.mb, workload.seconds or usual_seconds)
            tokens.append(timed)
            prompt = min(workload.prompt, model.net.context - context)
            prompt_us = model.prompt_us(context, prompt, workload.seconds or _SECONDS)
            row = Throughput(
                threads=threads,
                context=context,
                prompt=prompt,
                prompt_tokens_per_second=prompt * 1e6 / prompt_us,
                tokens_per_second=timed["tokens_per_second"],
                fraction=timed["fraction"],
            )
            rows.append(row)
    return rows, tokens[0]
