"""Text in, text out."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NoReturn

from intelgemm._base import checks
from intelgemm._base.checks import Json
from intelgemm._base.progress import no_bar
from intelgemm._base.progress import progress as progress_bar
from intelgemm._engine.decoder import Decoder, DrafterChoice, decoder_of
from intelgemm._engine.requests import Request
from intelgemm._files.overrides import Overrides
from intelgemm._files.sources import Source
from intelgemm._layers.options import LayerOptions
from intelgemm._layers.team import Team
from intelgemm._models.opening import open_for_decoder
from intelgemm._text.options import Options
from intelgemm._text.prompts import Prompter
from intelgemm._text.replies import Logprob, Piece
from intelgemm._text.service import Service
from intelgemm._text.tokenizer import require_text
from intelgemm._weights.recipe import FAST

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]


@dataclass
class Answer:
    """`tokens` include the one at which the model stopped. `logprobs` has an entry for each."""

    text: str = ""
    tokens: list[int] = field(default_factory=list)
    finish_reason: str | None = None  # "stop", "length" or "tool_calls"
    logprobs: list[Logprob] | None = None
    reasoning: str | None = None
    tool_calls: list[Json] = field(default_factory=list)  # in OpenAI's form
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt, which needed no prefill
    passes: int = 0  # how often the model's weights were read for its tokens
    prompt_logprobs: list[Logprob | None] | None = None  # with `echo`. Nothing predicts the first token
    prompt_seconds: float = field(default=0.0, compare=False)
    answer_seconds: float = field(default=0.0, compare=False)  # from the first token to the last


def _answer_of(pieces: list[Piece], request: Request) -> Answer:
    ending = pieces[-1].ending
    assert ending
    has_logprobs = request.top_logprobs is not None
    prompt_logprobs = [None, *(each for piece in pieces for each in piece.prompt_logprobs)]
    return Answer(
        text="".join(piece.text for piece in pieces),
        tokens=[piece.token for piece in pieces if piece.token is not None],
        finish_reason=ending.reason,
        logprobs=[piece.logprob for piece in pieces if piece.logprob] if has_logprobs else None,
        reasoning="".join(piece.reasoning for piece in pieces) or None,
        tool_calls=[call.in_openais_form() for piece in pieces for call in piece.calls],
        prompt_tokens=ending.usage.prompt_tokens,
        cached_tokens=ending.usage.cached_tokens,
        passes=ending.usage.passes,
        prompt_logprobs=prompt_logprobs if request.scores_prompt else None,
        prompt_seconds=ending.usage.prompt_seconds,
        answer_seconds=ending.usage.answer_seconds,
    )


class LLM:
    """A model with its tokenizer and chat template. Calls from several threads run in the same steps.

    It takes the options of `Decoder.load`. `chat_template` takes the place of the model's own. `cache_bytes`
    bounds the memory of its caches, and is half of what is free after loading by default.
    """

    def __init__(
        self,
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
        chat_template: str | None = None,
        cache_bytes: int | None = None,
    ) -> None:
        layer_options = LayerOptions.of(team, activations, bits, group_size)
        bar = progress_bar if checks.flag("progress", progress) else no_bar
        if cache_bytes is not None:
            cache_bytes = checks.integer("cache_bytes", cache_bytes, 1, 1 << 60)
        if chat_template is not None:
            chat_template = require_text("chat_template", chat_template)
        opened = open_for_decoder(source, revision, gguf_file, Overrides.of(settings, context))
        prompter = Prompter(opened, chat_template)
        decoder = decoder_of(opened, layer_options, bar, prompter.rules, drafter)
        self._service = Service(prompter, decoder, cache_bytes)

    @property
    def decoder(self) -> Decoder:
        return self._service.decoder

    def generate(self, prompt: Prompt, **options: Any) -> Answer:
        """Continues a string, or answers messages. The options have OpenAI's names; see docs/text.md."""
        prepared = self._service.prompter.prepare(prompt, Options.of(options))
        with closing(self._service.pieces(prepared)) as pieces:
            return _answer_of(list(pieces), prepared.request)

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[str]:
        """The text of `generate`'s answer, as it comes. Closing the iterator ends the work."""
        prepared = self._service.prompter.prepare(prompt, Options.of(options))

        def texts() -> Iterator[str]:
            with closing(self._service.pieces(prepared)) as pieces:
                yield from (piece.text for piece in pieces if piece.text)

        return texts()

    def __repr__(self) -> str:
        return f"<intelgemm.LLM around {self.decoder!r}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("an LLM cannot be pickled; load its checkpoint again")
