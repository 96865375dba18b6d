"""Measure where this machine's bandwidth goes, and write one page about it with its data."""

import json
from argparse import ArgumentParser, Namespace
from importlib.util import find_spec
from pathlib import Path

from intelgemm._base import checks, files
from intelgemm._tools.cli import options, terminal
from intelgemm._tools.measure import baseline, bench, survey, timing
from intelgemm._tools.measure.shapes import HEADLINE, parse_shape
from intelgemm._tools.report import data, verdict


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("shapes", nargs="*", metavar="SHAPE", help="default: the four headline shapes")
    add("-o", "--output", type=Path, default="report.html", help="the page; its .json data goes beside it")
    options.add_team_arguments(parser)
    add("--label", help="your own words, shown under the title")
    add("--from", dest="source", type=Path, metavar="JSON", help="draw from stored data, and measure nothing")


def run(args: Namespace) -> None:
    if find_spec("matplotlib") is None:
        raise ImportError(f"the page needs matplotlib, from {checks.extra('report')}")
    files.require_writable(args.output)
    if args.output.suffix.lower() == ".json":
        raise ValueError(f"the page cannot be {args.output}, since .json is for its data")
    if args.source and args.source.suffix.lower() in (".html", ".htm"):
        raise ValueError(f"--from takes the page's data, such as {args.source.with_suffix('.json')}")
    stored = args.output.with_suffix(".json")
    if args.source:
        if args.shapes or args.threads is not None or args.node is not None:
            raise ValueError("--from measures nothing, so it takes no shapes, --threads or --node")
        report = data.read(args.source)
    else:
        shapes = list(dict.fromkeys(map(parse_shape, args.shapes))) or HEADLINE
        files.require_writable(stored)
        baseline.require_runtime()
        team = options.measuring_team(args.threads, args.node)
        bench.require_room(shapes, team, copies=survey.COPIES)
        with terminal.progress(survey.steps(shapes, team)) as step, timing.caller_on(team):
            measured = survey.survey(shapes, team, step)
        report = {"format": data.FORMAT, "version": data.VERSION, "label": "", **measured}
    if args.label is not None:
        report["label"] = args.label
    if not args.source:
        files.write_atomically(stored, json.dumps(report, indent=1))

    from intelgemm._tools.report.page import page  # loads matplotlib

    files.write_atomically(args.output, page(report))
    for row in report["results"]:
        print(f"{row['shape']}: {row['fraction']:.2f} of the roofline. {verdict.limit(report, row)}")
    also = "" if args.source else f" and its data, {stored}"
    print(*verdict.changes(report), f"Wrote the HTML page {args.output}{also}", sep="\n")
