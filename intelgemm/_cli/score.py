"""Measure how well a model predicts a text, and how far it lies from another source of the same model."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict, replace
from pathlib import Path

from intelgemm._base import checks, typed_files
from intelgemm._base.progress import progress
from intelgemm._bench import accuracy
from intelgemm._cli import options, terminal
from intelgemm._engine.decoder import Decoder, decoder_of
from intelgemm._files.checkpoint import Checkpoint
from intelgemm._files.overrides import Overrides
from intelgemm._layers.options import LayerOptions
from intelgemm._layers.team import Team
from intelgemm._models.loading import model_of
from intelgemm._models.opening import open_for_decoder
from intelgemm._text.tokenizer import Tokenizer
from intelgemm._vocabulary.side_files import side_file
from intelgemm._weights.recipe import FAST, PRECISE

_CONTEXT = 512
_TOKENS = 8192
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


def _open_reference(name: str, text: str, tokens: list[int]) -> Checkpoint:
    reference = open_for_decoder(name)
    if side_file(reference, "tokenizer.json") and Tokenizer(reference).encode(text) != tokens:
        raise ValueError(f"{name} cuts the text into other tokens, so it is another model")
    return reference


def _context(wanted: int | None, checkpoint: Checkpoint, reference: Checkpoint | None) -> int:
    """The length of a piece, which both models must take."""
    model = model_of(checkpoint)
    most = model.longest_context
    if reference:
        other = model_of(reference)
        if other.vocab_size != model.vocab_size:
            raise ValueError(f"the vocabularies differ: {model.vocab_size} and {other.vocab_size} tokens")
        most = min(most, other.longest_context)
    return checks.integer("--context", wanted or min(_CONTEXT, most), 2, most)


def _load(checkpoint: Checkpoint, building: LayerOptions, context: int) -> Decoder:
    checkpoint.overrides = replace(checkpoint.overrides, context=context)
    return decoder_of(checkpoint, building, progress)


def _print(score: accuracy.Score, context: int, tokens_left_out: int) -> None:
    rows = [["tokens predicted", f"{score.tokens}, in pieces of {context}"]]
    rows.append(["perplexity", f"{score.perplexity:.4f}"])
    if score.kl_divergence is not None:
        rows.append(["perplexity of the reference", f"{score.reference_perplexity:.4f}"])
        rows.append(["mean KL divergence", f"{score.kl_divergence:.6f}"])
        rows.append(["same likeliest token", f"{score.same_top_token:.1%}"])
    terminal.print_table(None, rows)
    if tokens_left_out:
        print(f"The text has {tokens_left_out} more tokens than --max-tokens allows.")


def run(args: Namespace) -> None:
    checks.integer("--max-tokens", args.max_tokens, 2, 1 << 60)
    if args.context is not None:
        checks.integer("--context", args.context, 2, 1 << 30)
    building = options.building(args, Team(args.threads), FAST)
    text = typed_files.read_text(args.file, _MAX_BYTES)
    checkpoint = open_for_decoder(args.model, args.revision, overrides=Overrides.of(dict(args.set), None))
    tokenizer = Tokenizer(checkpoint)
    tokens = tokenizer.encode(text)
    if len(tokens) < 2:
        raise ValueError(f"{args.file} must have at least 2 tokens, got {len(tokens)}")
    reference = None if args.against is None else _open_reference(args.against, text, tokens)
    context = _context(args.context, checkpoint, reference)

    net = _load(checkpoint, building, context)
    reference_net = _load(reference, LayerOptions(building.team, PRECISE), context) if reference else None
    pieces = accuracy.cut(tokens[: args.max_tokens], context, opening=tokenizer.opening_tokens())
    with progress(len(pieces)) as step:
        score = accuracy.score(net, reference_net, pieces, step)

    tokens_left_out = max(len(tokens) - args.max_tokens, 0)
    if args.json:
        figures = {name: value for name, value in asdict(score).items() if value is not None}
        terminal.print_json(figures | {"context": context, "tokens_left_out": tokens_left_out})
    else:
        _print(score, context, tokens_left_out)
