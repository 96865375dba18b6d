"""What `generate` and `chat` share: their options, loading a model, and streaming an answer."""

import io
import sys
from argparse import ArgumentParser, Namespace
from contextlib import closing
from typing import Any

from intelgemm._base import checks
from intelgemm._base.progress import progress
from intelgemm._checkpoints.load import open_checkpoint
from intelgemm._decoder.decoder import decoder_of
from intelgemm._decoder.tensors import FAST
from intelgemm._layers.team import Team
from intelgemm._text.job import Job
from intelgemm._text.llm import llm_around
from intelgemm._text.requests import Request, Requests
from intelgemm._tools.cli import options, terminal

_SAMPLING = "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed", "draft"
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_model_arguments(parser: ArgumentParser) -> None:
    source = f"a file, a folder or a Hub id (default: {DEFAULT_MODEL})"
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, metavar="MODEL", help=source)
    parser.add_argument("--threads", type=int, metavar="N", help="default: one for each allowed core")
    options.add_activations_argument(parser, FAST)
    options.add_precision_arguments(parser)
    options.add_revision_argument(parser)


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    add, own = parser.add_argument, "default: the model's generation config"
    add("--system", metavar="TEXT", help="a system message")
    add("--max-new-tokens", type=int, default=512, metavar="N", help="of an answer (default: 512)")
    add("--temperature", type=float, metavar="T", help=f"0 takes the likeliest token ({own}, or 0)")
    add("--top-k", type=int, metavar="K", help=f"draw from the K likeliest, or with 0 from all ({own})")
    add("--top-p", type=float, metavar="P", help=f"draw from the fewest tokens with probability P ({own})")
    add("--min-p", type=float, metavar="P", help=f"leave out tokens under P times the likeliest ({own})")
    add("--repetition-penalty", type=float, metavar="X", help=f"above 1, repeats are less likely ({own})")
    add("--seed", type=int, metavar="N", help="makes the draws repeatable")
    add("--draft", type=int, default=0, metavar="N", help="at temperature 0, guess N tokens from the text")


def _summary(job: Job, token_bytes: int) -> str:
    answer, start, first, last = job.answer, *job.times[:2], job.times[-1]
    new, count = answer.prompt_tokens - answer.cached_tokens, len(answer.tokens)
    earlier = f", after {answer.cached_tokens} cached" * bool(answer.cached_tokens)
    summary = f"Prompt: {new} tokens at {new / (first - start):.0f} tokens/s{earlier}. Answer: {count}"
    if count > 1:
        gbps = job.passes * token_bytes / (last - first) / 1e9
        summary += f" at {(count - 1) / (last - first):.1f} tokens/s, reading {gbps:.1f} GB/s of weights"
    return summary


class Speaker:
    """It can make requests before it loads the weights, so that a bad one is refused early."""

    def __init__(self, args: Namespace) -> None:
        self._building = options.building(args, Team(args.threads))
        self.most_tokens = checks.integer("--max-new-tokens", args.max_new_tokens, 1, 1 << 60)
        if sys.stderr.isatty():
            terminal.note(f"Opening {args.model}")
        self._checkpoint = open_checkpoint(args.model, args.revision)
        self._requests = Requests(self._checkpoint)
        self._options = {name: getattr(args, name) for name in _SAMPLING}
        self._requests.choosing(self._options)
        self.has_template, self.context = "default" in self._requests.templates, self._requests.context
        self.opening = [] if args.system is None else [{"role": "system", "content": args.system}]
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")

    def request(self, prompt: Any) -> Request:
        return self._requests.make(prompt, self._options | {"max_tokens": self.most_tokens})

    def load(self) -> None:
        self._llm = llm_around(self._requests, decoder_of(self._checkpoint, self._building, progress))

    def answer(self, request: Request) -> str:
        """Prints it as it comes, and then its speed. Any reasoning goes to standard error."""
        job, pieces = self._llm._run(request)
        shown = checks.printable if sys.stdout.isatty() else str
        try:
            with closing(pieces):
                for piece in pieces:
                    terminal.note(piece.reasoning, end="")
                    print(shown(piece.text), end="", flush=True)
        finally:
            print(flush=True)
        summary = _summary(job, self._llm.decoder._network.token_bytes)
        if job.answer.finish_reason == "length":
            limit = "--max-new-tokens" if request.max_tokens == self.most_tokens else "the context"
            summary += f", cut off by {limit}"
        terminal.note(f"{summary}.")
        return job.answer.text
