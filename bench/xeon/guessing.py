"""A step with guesses: the drafter's rounds, and then one pass that checks them. README.md has the model."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from models import MODELS

_DRAFT_HEAD_BYTES = 5 / 8  # a weight


def _plain_token(model: str, bits: int, args: argparse.Namespace) -> dict:
    """A process holds only one simulated model."""
    line = [sys.executable, Path(__file__).with_name("run.py"), model, args.cores, args.context, "--json"]
    line += ["--bits", bits, "--costs", args.costs, "--build", args.build]
    return json.loads(subprocess.run(list(map(str, line)), check=True, stdout=subprocess.PIPE).stdout)


def _drafting_ms(args: argparse.Namespace, check: dict, plain: dict, gbps: float) -> float:
    drafter = MODELS[args.drafter or args.model]
    hidden = drafter["hidden_size"]
    head_ms = drafter["vocab_size"] * hidden * _DRAFT_HEAD_BYTES / gbps / 1e6
    if args.drafter:
        layers_ms = drafter["num_hidden_layers"] * _plain_token(args.drafter, 8, args)["layer_us"] / 1e3
        return args.guesses * (layers_ms + head_ms)
    # The first round also runs the tokens that the last pass kept, which are at most as many as its rows.
    layers_ms = (check["layer_us"] + (args.guesses - 1) * plain["layer_us"]) / 1e3
    projection_ms = 2 * hidden * hidden / gbps / 1e6
    return layers_ms + args.guesses * (projection_ms + head_ms)


def with_guesses(args: argparse.Namespace, check: dict, gbps: float) -> tuple[dict, str]:
    """Further figures and words, given those of the pass that checks the guesses."""
    plain = _plain_token(args.model, args.bits, args)
    drafting_ms = _drafting_ms(args, check, plain, gbps)
    tokens = sum(args.kept**count for count in range(args.guesses + 1))
    figures = {
        "drafting_ms": drafting_ms,
        "tokens_per_pass": tokens,
        "tokens_per_second": tokens * 1e3 / (drafting_ms + check["ms"]),
        "plain_tokens_per_second": 1e3 / plain["ms"],
    }
    words = (
        "Guessing adds {drafting_ms:.2f} ms, for {tokens_per_pass:.2f} tokens a pass: "
        "{tokens_per_second:.1f} tokens/s, against {plain_tokens_per_second:.1f} without."
    )
    return figures, words.format(**figures)
