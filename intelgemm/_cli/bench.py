"""Time layers on cold weights, against the best plain read by the same cores."""

from argparse import ArgumentParser, Namespace
from typing import Any

from intelgemm._cli import options, terminal
from intelgemm._measure import bench, blocks, models
from intelgemm._measure.facts import facts
from intelgemm._measure.probe import Probe
from intelgemm._measure.shapes import HEADLINE, parse_shape

FORMAT_VERSION = 1
_HEADER = ["isa", "threads", "µs", "GB/s", "roofline", "fraction", "spread"]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "shapes", nargs="*", metavar="SHAPE", help="as mb1ic7168oc704 (default: the four headline shapes)"
    )
    options.add_team_arguments(parser)
    parser.add_argument(
        "--model", help=f"time a decoder layer of {', '.join(models.MODELS)}, or of a config.json"
    )
    parser.add_argument(
        "--tp", type=int, metavar="N", help="with --model: the tensor-parallel ranks (default: 1)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _figures(row: dict[str, Any]) -> list[str]:
    speeds = [f"{row[key]:.1f}" for key in ("us", "gbps", "roofline_gbps")]
    return [row["isa"], str(row["threads"]), *speeds, f"{row['fraction']:.2f}", f"{row['spread']:.2f}"]


def _bench_shapes(args: Namespace) -> None:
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
        ["shape", *_HEADER],
        ([row["shape"] + ("" if row["cold"] else "*"), *_figures(row)] for row in results),
    )
    if not all(row["cold"] for row in results):
        print("* Too small to keep out of the caches, so the fraction says little.")


def _bench_model(args: Namespace) -> None:
    tp = 1 if args.tp is None else args.tp
    parts = models.decoder_blocks(models.read_config(args.model), tp)
    team = options.measuring_team(args.threads, args.node)
    blocks.require_room(parts, team)
    machine, results = facts(team), []
    with terminal.progress(len(parts) + 1) as step:
        step("roofline")
        probe = Probe(team)
        for part in parts:
            step(part.name)
            results.append(blocks.measure(part, 1, team, probe))
    tokens = 1e6 / sum(row["us"] * row["layers"] for row in results)
    if args.json:
        totals = {"model": args.model, "tp": tp, "tokens_per_second": tokens}
        return terminal.print_json(
            {"version": FORMAT_VERSION, "machine": machine, **totals, "results": results}
        )
    print(f"One rank of {tp} of {args.model}, measured on {machine['cpu']}, CPUs {machine['team_cpus']}")
    terminal.print_table(
        ["block", "shape", "layers", *_HEADER],
        ([row["block"], row["shape"], str(row["layers"]), *_figures(row)] for row in results),
    )
    print(f"These matrices allow {tokens:.1f} tokens/s, before attention, the output head and all-reduce.")


def run(args: Namespace) -> None:
    if args.model is None and args.tp is not None:
        raise ValueError("--tp goes with --model")
    if args.model is not None and args.shapes:
        raise ValueError("give shapes or --model, not both")
    (_bench_shapes if args.model is None else _bench_model)(args)
