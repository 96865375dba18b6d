"""Write a checkpoint as compressed-tensors, W8A8 or W4A16, which intelgemm and transformers both load."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from intelgemm._base.progress import progress
from intelgemm._cli import options
from intelgemm._files.overrides import Overrides
from intelgemm._models.opening import open_checkpoint
from intelgemm._weights.convert import Conversion


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a file, a folder or a Hub id")
    parser.add_argument("out", metavar="OUT", type=Path, help="a new or empty folder")
    options.add_precision_arguments(parser)
    options.add_revision_argument(parser)
    options.add_settings_argument(parser)


def run(args: Namespace) -> None:
    checkpoint = open_checkpoint(args.source, args.revision, overrides=Overrides.of(dict(args.set), None))
    conversion = Conversion(checkpoint, args.out, options.precision(args))
    if "model_type" not in conversion.config():
        print("The source has no config.json with a model_type, so only `ig.load` reads it or the result.")
    with progress(len(conversion.items)) as step:
        conversion.write(step)
    counts = f"{len(conversion.requantized)} matrices quantized, {len(conversion.kept)} kept bit for bit"
    print(f"Wrote {args.out}: {counts}, {len(conversion.left_float)} left as floats.")
    if conversion.unshrunk:
        tensors = f"{conversion.unshrunk} tensors of Conv1D or of stacked experts"
        print(f"{tensors} stay float, as transformers needs.", end=" ")
        print("They take no less space, and intelgemm quantizes them as it loads: give it the same --bits.")
