"""Measure how well a model predicts a text, and how far it lies from another source of the same model."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from intelgemm._base import checks, typed_files
from intelgemm._base.progress import progress
from intelgemm._bench import accuracy
from intelgemm._cli import options, terminal
from intelgemm._engine.decoder import decoder_of
from intelgemm._files.overrides import Overrides
from intelgemm._graph.tensors import FAST, PRECISE
from intelgemm._layers.options import LayerOptions
from intelgemm._layers.team import Team
from intelgemm._models.loading import model_of
from intelgemm._models.opening import open_checkpoint
from intelgemm._text.tokenizer import Tokenizer

_CONTEXT, _TOKENS = 512, 8192
_MAX_BYTES = 16 << 20


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a file, a folder or a Hub id")
    add("file", type=Path, metavar="FILE", help=f"a text of up to {_MAX_BYTES >> 20} MB")
    add("--against", metavar="MODEL", help=f"the reference, which runs as it is stored, with {PRECISE}")
    add("--context", type=int, metavar="N", help=f"the length of the text's pieces (default: {_CONTEXT})")
    add("--max-tokens", type=int, default=_TOKENS, metavar="N", help="of the text (default: %(default)s)")
    add("--threads", type=int, metavar="N", help="default: one for each allowed core")
    options.add_activations_argument(parser, FAST)
    options.add_precision_arguments(parser)
    options.add_revision_argument(parser)
    options.add_settings_argument(parser)
    add("--json", action="store_true", help="print one JSON object")


def _print(report: dict[str, Any]) -> None:
    rows = [["tokens predicted", f"{report['tokens']}, in pieces of {report['context']}"]]
    rows.append(["perplexity", f"{report['perplexity']:.4f}"])
    if "kl_divergence" in report:
        rows.append(["perplexity of the reference", f"{report['reference_perplexity']:.4f}"])
        rows.append(["mean KL divergence", f"{report['kl_divergence']:.6f}"])
        rows.append(["same likeliest token", f"{report['same_top_token']:.1%}"])
    terminal.print_table(None, rows)
    if report["tokens_left_out"]:
        print(f"The text has {report['tokens_left_out']} more tokens than --max-tokens allows.")


def run(args: Namespace) -> None:
    checks.integer("--max-tokens", args.max_tokens, 2, 1 << 60)
    if args.context is not None:
        checks.integer("--context", args.context, 2, 1 << 30)
    building = options.building(args, Team(args.threads), FAST)
    text = typed_files.read_text(args.file, _MAX_BYTES)
    checkpoint = open_checkpoint(args.model, args.revision, overrides=Overrides.of(dict(args.set), None))
    sources = [(checkpoint, building)]
    tokenizer = Tokenizer(checkpoint)
    if len(tokens := tokenizer.encode(text)) < 2:
        raise ValueError(f"{args.file} must have at least 2 tokens, got {len(tokens)}")
    if args.against is not None:
        reference = open_checkpoint(args.against)
        if reference.side_file("tokenizer.json") and Tokenizer(reference).encode(text) != tokens:
            raise ValueError(f"{args.against} cuts the text into other tokens, so it is another model")
        sources.append((reference, LayerOptions(building.team, PRECISE)))
    models = [model_of(checkpoint) for checkpoint, _ in sources]
    if len({model.vocab_size for model in models}) > 1:
        raise ValueError(f"the vocabularies differ: {models[0].vocab_size} and {models[1].vocab_size} tokens")
    most = min(model.longest_context for model in models)
    context = checks.integer("--context", args.context or min(_CONTEXT, most), 2, most)
    for each, _ in sources:
        each.overrides = replace(each.overrides, context=context)
    nets = [decoder_of(each, own, progress) for each, own in sources]
    pieces = accuracy.cut(tokens[: args.max_tokens], context, opening=tokenizer.opening_tokens())
    with progress(len(pieces)) as step:
        report = accuracy.score(nets, pieces, step)
    report |= {"context": context, "tokens_left_out": max(len(tokens) - args.max_tokens, 0)}
    (terminal.print_json if args.json else _print)(report)
