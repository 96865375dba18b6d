"""Options that several subcommands share."""

import json
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress

from intelgemm._base.checks import PLANES
from intelgemm._layers.options import LayerOptions
from intelgemm._layers.team import Team
from intelgemm._machine.host import allowed_topology
from intelgemm._machine.seating import threads_from_environment
from intelgemm._machine.topology import parse_list
from intelgemm._planning.precision import BITS, Precision

ABOUT_REVISION = "with a Hub id: a branch, a tag or a commit"


def add_team_arguments(parser: ArgumentParser, *, several: bool = False, all_nodes: bool = True) -> None:
    """With `several`, --threads takes a list. With `all_nodes`, there is that flag."""
    default = "(default: one for each allowed core of the node)"
    if several:
        parser.add_argument("--threads", type=numbers, metavar="N", help=f"a list such as 1,2,8-11 {default}")
    else:
        parser.add_argument("--threads", type=int, metavar="N", help=f"how many {default}")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--node", type=int, metavar="N", help="the NUMA node to measure (default: the first)")
    if all_nodes:
        where.add_argument("--all-nodes", action="store_true", help="the whole machine, as for a decoder")


def numbers(text: str) -> list[int]:
    """Numbers and ranges, in rising order."""
    with suppress(ValueError):
        listed = parse_list(text.replace(" ", ""))
        if listed:
            return listed
    raise ArgumentTypeError(f"must be a number, or a list such as 1,2,8-11, got {text!r}")


def lengths(text: str) -> list[int]:
    """Numbers in the given order, without repeats."""
    with suppress(ValueError):
        return list(dict.fromkeys(map(int, text.split(","))))
    raise ArgumentTypeError(f"must be a number, or a list such as 32,4096, got {text!r}")


def seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) <= 3600:
            return float(text)
    raise ArgumentTypeError(f"must be above 0 and at most 3600, got {text!r}")


def add_activations_argument(parser: ArgumentParser, default: str = "int8") -> None:
    parser.add_argument("--activations", choices=PLANES, default=default, help=f"default: {default}")


def add_precision_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--bits", type=int, choices=BITS, help="of a weight (default: 8, or a checkpoint's own)")
    add(
        "--group-size",
        type=int,
        metavar="N",
        help="inputs that share a scale (default: 32 below 8 bits, but none in a decoder)",
    )


def precision(args: Namespace) -> Precision:
    return Precision.of(args.bits, args.group_size)


def building(args: Namespace, team: Team, activations: str = "int8") -> LayerOptions:
    """How the flags say to build layers. `activations` counts unless there is a flag for it."""
    return LayerOptions(team, getattr(args, "activations", None) or activations, precision(args))


def add_revision_argument(parser: ArgumentParser) -> None:
    parser.add_argument("--revision", help=ABOUT_REVISION)


def _setting(text: str) -> tuple[str, object]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise ArgumentTypeError(f"must be KEY=VALUE, got {text!r}")
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value


def add_settings_argument(parser: ArgumentParser) -> None:
    about = "overrides a setting of the model's files, with JSON or a word; null drops it"
    parser.add_argument("--set", type=_setting, action="append", default=[], metavar="KEY=VALUE", help=about)


def measuring_team(threads: int | None, node: int | None, all_nodes: bool = False) -> Team:
    """A team on one node, which is the usual unit of measurement, unless all are asked for."""
    if all_nodes:
        return Team(threads, runtime="native")
    if threads is None:
        from_environment = threads_from_environment()
        threads = from_environment[0] if from_environment else None
    if node is None:
        node = allowed_topology().cores[0].node
    return Team(threads, nodes=[node], runtime="native")
