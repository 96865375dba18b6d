"""Explain the plan for a shape, for any number of threads, without running it."""

from argparse import ArgumentParser, Namespace

from intelgemm._cli import options
from intelgemm._measure.shapes import parse_shape
from intelgemm._plans import plan


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("shapes", nargs="+", metavar="SHAPE", help="as mb1ic7168oc704")
    parser.add_argument(
        "--threads", type=int, metavar="N", help="cores of one node (default: this machine's team)"
    )
    options.add_activations_argument(parser)


def run(args: Namespace) -> None:
    plans = [
        plan(*parse_shape(text), threads=args.threads, activations=args.activations) for text in args.shapes
    ]
    print(*plans, sep="\n\n")
