"""Options that several subcommands share."""

from argparse import ArgumentParser

from intelgemm._checks import PLANES
from intelgemm._seating import threads_from_environment
from intelgemm._team import Team, allowed_topology


def add_team_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--threads", type=int, metavar="N", help="default: one for each allowed core of the node"
    )
    parser.add_argument("--node", type=int, metavar="N", help="the NUMA node to measure (default: the first)")


def add_activations_argument(parser: ArgumentParser) -> None:
    parser.add_argument("--activations", choices=PLANES, default="int8", help="default: int8")


def measuring_team(threads: int | None, node: int | None) -> Team:
    """One cluster is the unit of measurement."""
    if threads is None and (wanted := threads_from_environment()):
        threads = wanted[0]
    first = allowed_topology().cores[0].node
    # A lone thread stays unplaced where there is no choice of node, so that the caller is that thread.
    placed = node is not None or len({core.node for core in allowed_topology().cores}) > 1
    return Team(threads, nodes=[first if node is None else node] if placed else None, runtime="native")
