"""Do a decoder's slow work on the weights once, and write the result as a model that every command takes."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from intelgemm._base import typed_files
from intelgemm._base.progress import progress
from intelgemm._bench import accuracy
from intelgemm._cli import options, terminal
from intelgemm._engine import own_text
from intelgemm._engine.decoder import decoder_of
from intelgemm._files.checkpoint import Checkpoint
from intelgemm._files.overrides import Overrides
from intelgemm._graph.model import Model
from intelgemm._layers.options import LayerOptions
from intelgemm._layers.team import Team
from intelgemm._models.calibrating import Sample, random_pieces, reference_logits
from intelgemm._models.opening import open_for_decoder
from intelgemm._models.writing import Preparation
from intelgemm._planning.precision import BITS, Precision
from intelgemm._text.tokenizer import Tokenizer
from intelgemm._weights.recipe import FAST

_PIECE = 256  # tokens
_PIECES = 36
_HELD_OUT = 9  # one in so many pieces is kept for measuring the result
_FURTHER_DIRECTIONS = 62
_FEWEST_PIECES = 2
_MAX_BYTES = 16 << 20


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a file, a folder or a Hub id")
    add("out", metavar="OUT", type=Path, help="a new or empty folder")
    add("--bits", type=int, choices=BITS, help="of a weight (default: 8, or a checkpoint's own)")
    about_text = (
        f"the sample for under 8 bits, of up to {_MAX_BYTES >> 20} MB (default: the model writes one)"
    )
    add("--text", type=Path, metavar="FILE", help=about_text)
    add("--threads", type=int, metavar="N", help="default: one for each allowed core")
    options.add_revision_argument(parser)
    options.add_settings_argument(parser)


def _pieces_of_file(path: Path, checkpoint: Checkpoint, model: Model, length: int) -> list[list[int]]:
    """Pieces from all over the text."""
    text = typed_files.read_text(path, _MAX_BYTES)
    tokenizer = Tokenizer(checkpoint)
    tokens = tokenizer.encode(text)
    if len(tokens) < _FEWEST_PIECES * length:
        raise ValueError(f"{path} must have at least {_FEWEST_PIECES * length} tokens, got {len(tokens)}")
    if max(tokens) >= model.vocab_size:
        raise ValueError(f"{path} has the token {max(tokens)}, and the model has only {model.vocab_size}")
    pieces = accuracy.cut(tokens, length, tokenizer.opening_tokens())
    count = min(len(pieces), _PIECES)
    return [pieces[index * len(pieces) // count] for index in range(count)]


def _own_pieces(checkpoint: Checkpoint, model: Model, building: LayerOptions, length: int) -> list[list[int]]:
    """The model writes them with the bits that were asked for, since more may not fit in memory."""
    prompts = random_pieces(checkpoint, model.vocab_size, _PIECES, min(2, length - 1))
    return own_text.continued(decoder_of(checkpoint, building, progress), prompts, length, progress)


def _print(distance: accuracy.Distance) -> None:
    print(f"Against the 8-bit model, on {distance.tokens} tokens that did not guide the rounding:")
    rows = [
        ["mean KL divergence", f"{distance.kl_divergence:.4f}"],
        ["same likeliest token", f"{distance.same_top_token:.1%}"],
    ]
    terminal.print_table(None, rows)
    print("A divergence of 0 would mean the same probabilities. More --bits bring it nearer to that.")


def _write(preparation: Preparation, sample: Sample | None, out: Path) -> None:
    preparation.write(sample, progress)
    size = sum(path.stat().st_size for path in out.rglob("*"))
    print(f"Wrote {out}: {size / 1e6:.0f} MB.", flush=True)


def run(args: Namespace) -> None:
    building = LayerOptions(Team(args.threads), FAST, Precision.of(args.bits, None))
    checkpoint = open_for_decoder(args.model, args.revision, overrides=Overrides.of(dict(args.set), None))
    preparation = Preparation(checkpoint, args.out, building)
    if not preparation.needs_a_sample():
        if args.text:
            raise ValueError(
                "--text has no use here: only weights that are rounded anew to under 8 bits need it"
            )
        _write(preparation, None, args.out)
        print("It gives the same logits as its source does with these options, bit for bit.")
        return

    model = preparation.declaration.model
    length = min(_PIECE, max(model.context, 2))
    pieces = (
        _pieces_of_file(args.text, checkpoint, model, length)
        if args.text
        else _own_pieces(checkpoint, model, building, length)
    )
    held_out = pieces[1::_HELD_OUT]
    del pieces[1::_HELD_OUT]
    wanted = reference_logits(preparation.declaration, checkpoint, building.team, held_out, progress)
    _write(preparation, Sample(pieces, _FURTHER_DIRECTIONS), args.out)
    net = decoder_of(open_for_decoder(args.out), building, progress)
    _print(accuracy.distance(net, held_out, wanted))
