"""Say which kernels, cores, nodes and huge pages are in use, and why nothing faster is."""

from argparse import ArgumentParser, Namespace

from intelgemm._bench.facts import describe, facts
from intelgemm._cli import terminal
from intelgemm._layers.team import Team


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: Namespace) -> None:
    machine = facts(Team())
    if args.json:
        terminal.print_json(machine)
    else:
        terminal.print_table(None, describe(machine))
