"""A model's tokens a second, for a prompt and for decode, at several lengths of context."""

from typing import Any

from intelgemm._base.progress import progress
from intelgemm._bench import token
from intelgemm._bench.probe import Probe
from intelgemm._engine.decoder import Decoder

PROMPT, CONTEXTS = 512, (token.CONTEXT, 1024, 4096)
_SECONDS = 2.0  # for each figure but the first token's


class WholeModel:
    key = "token"  # in the JSON

    def __init__(self, net: Decoder) -> None:
        self.net = net

    def _factor(self, kind: str) -> float:
        """The model's steps of this kind, for each one that the decoder has."""
        return 1

    def prompt_us(self, context: int, count: int, seconds: float) -> float:
        parts = token.prompt_parts(self.net, context, count, seconds)
        return sum(us * self._factor(kind) for kind, us in parts.items())

    def _token(self, probe: Probe, context: int, mb: int, seconds: float | None) -> dict[str, Any]:
        return token.measure(self.net, probe, context, mb, seconds)

    def measure(self, probe: Probe, given: list[int] | None, prompt: int, mb: int, seconds: Any) -> Any:
        """A row for each of the given contexts, and all that is known of a token at the first."""
        net, rows, tokens, each = self.net, [], list[dict[str, Any]](), seconds or _SECONDS
        fitting: Any = [context for context in CONTEXTS if context + PROMPT <= net.context] or [None]
        contexts = [token.checked_context(context, net.context) for context in given or fitting]
        with progress(len(contexts)) as step:
            for context in contexts:
                step(f"{len(net.team.cpus)} threads at a context of {context}")
                tokens.append(self._token(probe, context, mb, seconds or (_SECONDS if tokens else None)))
                count = min(prompt, net.context - context)
                row: dict[str, Any] = {"threads": len(net.team.cpus), "context": context, "prompt": count}
                row["prompt_tokens_per_second"] = count * 1e6 / self.prompt_us(context, count, each)
                rows.append(row | {key: tokens[-1][key] for key in ("tokens_per_second", "fraction")})
        return rows, tokens[0]
