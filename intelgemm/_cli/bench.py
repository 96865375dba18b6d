"""Time layers on cold weights, against the best plain read by the same cores."""

from argparse import ArgumentParser, Namespace

from intelgemm._cli import options, terminal
from intelgemm._measure import bench
from intelgemm._measure.facts import facts
from intelgemm._measure.shapes import HEADLINE, parse_shape

FORMAT_VERSION = 1


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "shapes", nargs="*", metavar="SHAPE", help="as mb1ic7168oc704 (default: the four headline shapes)"
    )
    options.add_team_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: Namespace) -> None:
    shapes = [parse_shape(text) for text in args.shapes] or HEADLINE
    team = options.measuring_team(args.threads, args.node)
    bench.require_room(shapes, team)
    machine, measured, results = facts(team), bench.bench(shapes, team), []
    with terminal.progress(len(shapes)) as step:
        for shape in shapes:
            step(str(shape))
            results.append(next(measured))
    if args.json:
        return terminal.print_json({"version": FORMAT_VERSION, "machine": machine, "results": results})
    print(f"Measured on {machine['cpu']}, CPUs {machine['team_cpus']}")
    terminal.print_table(
        ["shape", "isa", "threads", "µs", "GB/s", "roofline", "fraction", "spread"],
        (
            [
                row["shape"] + ("" if row["cold"] else "*"),
                row["isa"],
                str(row["threads"]),
                *(f"{row[key]:.1f}" for key in ("us", "gbps", "roofline_gbps")),
                *(f"{row[key]:.2f}" for key in ("fraction", "spread")),
            ]
            for row in results
        ),
    )
    if not all(row["cold"] for row in results):
        print("* Too small to keep out of the caches, so the fraction says little.")
