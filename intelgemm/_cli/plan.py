"""Explain the plan for a shape, for any number of threads, without running it."""

from argparse import ArgumentParser, Namespace

from intelgemm._bench.shapes import parse_shape
from intelgemm._cli import options
from intelgemm._planning.plans import plan, plan_on_target


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("shapes", nargs="+", metavar="SHAPE", help="as mb1ic7168oc704")
    parser.add_argument("--threads", type=int, metavar="N", help="cores of one node (default: this team)")
    parser.add_argument("--xeon", action="store_true", help="for a cluster of a Xeon 6980P, not this CPU")
    options.add_activations_argument(parser)
    options.add_precision_arguments(parser)


def run(args: Namespace) -> None:
    plan_for = plan_on_target if args.xeon else plan
    given = {name: getattr(args, name) for name in ("threads", "activations", "bits", "group_size")}
    plans = [plan_for(*parse_shape(text), **given) for text in args.shapes]
    print(*plans, sep="\n\n")
