"""What `generate`, `chat` and `serve` share: their options, loading a model, and streaming an answer."""

import io
import sys
from argparse import ArgumentParser, Namespace, _ActionsContainer
from contextlib import closing
from pathlib import Path

from intelgemm._base import checks, typed_files
from intelgemm._base.progress import progress
from intelgemm._cli import options, terminal
from intelgemm._engine.decoder import decoder_of, runner_of
from intelgemm._engine.requests import Usage
from intelgemm._files.overrides import Overrides
from intelgemm._layers.team import Team
from intelgemm._models.opening import open_for_decoder
from intelgemm._text.options import Options
from intelgemm._text.prompts import Prepared, Prompter
from intelgemm._text.service import Service
from intelgemm._weights.recipe import FAST

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MAX_TEMPLATE_BYTES = 1 << 20

Messages = list[dict[str, str]]


def add_model_arguments(parser: ArgumentParser) -> None:
    source = f"a file, a folder or a Hub id (default: {DEFAULT_MODEL})"
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, metavar="MODEL", help=source)
    parser.add_argument("--threads", type=int, metavar="N", help="default: one for each allowed core")
    options.add_activations_argument(parser, FAST)
    options.add_precision_arguments(parser)
    options.add_revision_argument(parser)
    options.add_settings_argument(parser)
    parser.add_argument("--context", type=int, metavar="N", help="the most tokens (default: the model's)")
    parser.add_argument("--chat-template", type=Path, metavar="FILE", help="in place of the model's own")
    drafters = parser.add_mutually_exclusive_group()
    about = "a smaller model that guesses tokens (default: the model's prediction layer, if any)"
    drafters.add_argument("--drafter", metavar="MODEL", help=about)
    about = "load no prediction layer"
    drafters.add_argument("--no-drafter", dest="drafter", action="store_const", const=False, help=about)


def add_sampling_arguments(parser: _ActionsContainer, most_tokens: int | None) -> None:
    add = parser.add_argument
    default = "default: the model's generation config"
    about = f"of an answer (default: {most_tokens or 'all that fit the context'})"
    add("--max-new-tokens", type=int, default=most_tokens, metavar="N", help=about)
    add("--temperature", type=float, metavar="T", help=f"0 takes the likeliest token ({default}, or 0)")
    add("--top-k", type=int, metavar="K", help=f"draw from the K likeliest, or with 0 from all ({default})")
    add("--top-p", type=float, metavar="P", help=f"draw from the likeliest, up to a sum of P ({default})")
    add("--min-p", type=float, metavar="P", help=f"drop tokens under P times the likeliest ({default})")
    add("--repetition-penalty", type=float, metavar="X", help=f"above 1, repeats are rarer ({default})")
    add("--presence-penalty", type=float, metavar="X", help="is taken from the logit of each token so far")
    add("--seed", type=int, metavar="N", help="makes the draws repeatable")
    add("--draft", type=int, metavar="N", help="tokens to guess ahead, or 0 (default: chosen at each step)")


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    add_sampling_arguments(parser, most_tokens=512)


def sampling_options(args: Namespace) -> Options:
    if args.max_new_tokens is not None:
        checks.integer("--max-new-tokens", args.max_new_tokens, 1, 1 << 60)
    return Options(
        max_tokens=args.max_new_tokens,
        temperature=args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
        min_p=args.min_p,
        repetition_penalty=args.repetition_penalty,
        presence_penalty=args.presence_penalty,
        seed=args.seed,
        draft=args.draft,
    )


def _summary(usage: Usage, token_bytes: int) -> str:
    new_tokens = usage.prompt_tokens - usage.cached_tokens
    summary = f"Prompt: {new_tokens} tokens at {new_tokens / usage.prompt_seconds:.0f} tokens/s"
    if usage.cached_tokens:
        summary += f", after {usage.cached_tokens} cached"
    summary += f". Answer: {usage.answer_tokens}"
    if usage.answer_tokens > 1:
        tokens = usage.answer_tokens - 1  # the first came with the prompt
        passes = usage.passes - 1
        speed = tokens / usage.answer_seconds
        gbps = passes * token_bytes / usage.answer_seconds / 1e9
        summary += f" at {speed:.1f} tokens/s, reading {gbps:.1f} GB/s of weights"
        summary += f", with {tokens / passes:.2f} tokens a pass"
    return summary


class OpenedModel:
    """A model whose weights have yet to load. It prepares requests, so that a bad one is refused early."""

    def __init__(self, args: Namespace) -> None:
        self._building = options.building(args, Team(args.threads))
        self._drafter = args.drafter
        template = None
        if args.chat_template:
            template = typed_files.read_text(args.chat_template, _MAX_TEMPLATE_BYTES)
        if sys.stderr.isatty():
            terminal.note(f"Opening {args.model}")
        overrides = Overrides.of(dict(args.set), args.context)
        self.checkpoint = open_for_decoder(args.model, args.revision, overrides=overrides)
        self.prompter = Prompter(self.checkpoint, template)

    def load(self, cache_bytes: int | None = None) -> Service:
        decoder = decoder_of(self.checkpoint, self._building, progress, self.prompter.rules, self._drafter)
        return Service(self.prompter, decoder, cache_bytes)


class Speaker:
    """A model with the command's sampling options and system message, whose answers are printed."""

    def __init__(self, args: Namespace) -> None:
        sampling = sampling_options(args)
        self.most_tokens: int = args.max_new_tokens
        self._model = OpenedModel(args)
        self._model.prompter.set_defaults(sampling)
        self.has_template = self._model.prompter.template is not None
        self.context = self._model.prompter.context
        self._opening = [] if args.system is None else [{"role": "system", "content": args.system}]
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")

    def prepare_text(self, text: str) -> Prepared:
        return self._model.prompter.prepare(text, Options())

    def prepare_chat(self, messages: Messages) -> Prepared:
        return self._model.prompter.prepare(self._opening + messages, Options())

    def load(self) -> None:
        self._service = self._model.load()

    def answer(self, prepared: Prepared) -> str:
        """Prints the answer as it comes, and then its speed. Any reasoning goes to standard error."""
        shown = checks.printable if sys.stdout.isatty() else str
        texts = []
        ending = None
        try:
            with closing(self._service.pieces(prepared)) as pieces:
                for piece in pieces:
                    terminal.note(piece.reasoning, end="")
                    print(shown(piece.text), end="", flush=True)
                    texts.append(piece.text)
                    ending = piece.ending
        finally:
            print(flush=True)
        assert ending
        summary = _summary(ending.usage, runner_of(self._service.decoder).network.token_bytes)
        if ending.reason == "length":
            limit = "--max-new-tokens" if ending.usage.answer_tokens == self.most_tokens else "the context"
            summary += f", cut off by {limit}"
        terminal.note(f"{summary}.")
        return "".join(texts)
