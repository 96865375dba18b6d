"""What `generate` and `chat` share: their options, loading a model, and streaming an answer."""

import io
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from time import perf_counter
from typing import Any

from intelgemm._base import checks
from intelgemm._base.progress import progress
from intelgemm._checkpoints.load import open_checkpoint
from intelgemm._decoder.cache import reuse_prefix
from intelgemm._decoder.decoder import decoder_of
from intelgemm._decoder.sampling import Sampling
from intelgemm._decoder.tensors import FAST
from intelgemm._layers.team import Team
from intelgemm._tools.cli import options
from intelgemm._tools.text import Message, Text

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_arguments(parser: ArgumentParser) -> None:
    add, own = parser.add_argument, "default: the model's generation config"
    source = "a file, a folder or a Hub id (default: %(default)s)"
    add("model", nargs="?", default=DEFAULT_MODEL, metavar="MODEL", help=source)
    add("--system", metavar="TEXT", help="a system message")
    add("--max-new-tokens", type=int, default=512, metavar="N", help="of an answer (default: 512)")
    add("--temperature", type=float, metavar="T", help=f"0 takes the likeliest token ({own}, or 0)")
    add("--top-k", type=int, metavar="K", help=f"draw from the K likeliest tokens ({own})")
    add("--top-p", type=float, metavar="P", help=f"draw from the fewest tokens with probability P ({own})")
    add("--repetition-penalty", type=float, metavar="X", help=f"above 1, repeats are less likely ({own})")
    add("--seed", type=int, metavar="N", help="makes the draws repeatable")
    add("--draft", type=int, default=0, metavar="N", help="at temperature 0, guess N tokens from the text")
    add("--threads", type=int, metavar="N", help="default: one for each allowed core")
    options.add_activations_argument(parser, FAST)
    options.add_precision_arguments(parser)
    options.add_revision_argument(parser)


def _sampling(args: Namespace, config: dict[str, Any]) -> dict[str, Any]:
    chosen: dict[str, Any] = {
        "temperature": 0.0,
        "top_k": None,
        "top_p": None,
        "seed": None,
        "repetition_penalty": 1.0,
    }
    if config.get("do_sample") and not args.draft:
        chosen["temperature"] = config.get("temperature", 1.0)
    chosen |= {name: config[name] for name in ("top_k", "top_p", "repetition_penalty") if config.get(name)}
    chosen |= {name: value for name in chosen if (value := getattr(args, name)) is not None}
    try:
        Sampling(**chosen).checked_draft(args.draft)
    except TypeError as error:
        raise ValueError(f"in the model's generation config, {error}") from None
    return chosen


class Speaker:
    """A model with one cache, whose start is reused from answer to answer."""

    def __init__(self, args: Namespace) -> None:
        self._args, self._options = (args, options.building(args, Team(args.threads)))
        checks.integer("--max-new-tokens", args.max_new_tokens, 1, 1 << 60)
        print(f"Opening {args.model}", file=sys.stderr, flush=True)
        self._checkpoint = open_checkpoint(args.model, args.revision)
        self._sampling = _sampling(args, self._checkpoint.side_file("generation_config.json"))
        self.text = Text(self._checkpoint)
        self.opening: list[Message] = (
            [] if args.system is None else [{"role": "system", "content": args.system}]
        )
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")

    def load(self) -> None:
        self._net = decoder_of(self._checkpoint, self._options, progress)
        self._cache = self._net.new_cache()

    def answer(self, prompt: list[int]) -> str:
        """Prints it as it comes, and then its speed."""
        net, times = self._net, [perf_counter()]
        if not 0 < len(prompt) <= net.context:
            raise ValueError(
                f"the text must have from 1 to {net.context} tokens for this model, got {len(prompt)}"
            )
        new = reuse_prefix(self._cache, prompt)
        most = min(self._args.max_new_tokens, net.context + 1 - len(prompt))
        passes = [net._calls]

        def timed() -> Iterator[int]:
            for token in net.generate(
                new, cache=self._cache, max_new_tokens=most, draft=self._args.draft, **self._sampling
            ):
                times.append(perf_counter())
                passes.append(net._calls)
                self._last = token
                yield token

        pieces = []
        try:
            for piece in self.text.stream(timed()):
                print(piece, end="", flush=True)
                pieces.append(piece)
        finally:
            print(flush=True)
        count, seconds = len(times) - 1, times[-1] - times[1]
        summary = (
            f"Prompt: {len(new)} tokens at {len(new) / (times[1] - times[0]):.0f} tokens/s. Answer: {count}"
        )
        if count > 1:
            gbps = (passes[-1] - passes[1]) * net._network.token_bytes / seconds / 1e9
            summary += f" at {(count - 1) / seconds:.1f} tokens/s, reading {gbps:.1f} GB/s of weights"
        if self._last not in net._stop_tokens:
            summary += ", cut off by " + (
                "--max-new-tokens" if most == self._args.max_new_tokens else "the context"
            )
        print(f"{summary}.", file=sys.stderr, flush=True)
        return "".join(pieces)
