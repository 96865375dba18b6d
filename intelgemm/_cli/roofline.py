"""Measure where this machine's bandwidth goes, and write one page about it with its data."""

import json
from argparse import ArgumentParser, Namespace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from intelgemm._base import checks, files
from intelgemm._base.progress import progress
from intelgemm._bench import baseline, bench, stages, survey, timing, token
from intelgemm._bench.probe import Probe
from intelgemm._bench.report import data, verdict
from intelgemm._bench.shapes import HEADLINE, parse_shape
from intelgemm._bench.speed import overall_note
from intelgemm._cli import options
from intelgemm._engine.decoder import decoder_of
from intelgemm._files.overrides import Overrides
from intelgemm._files.places import Hub
from intelgemm._graph.tensors import FAST
from intelgemm._layers.team import Team
from intelgemm._models.loading import model_of
from intelgemm._models.opening import open_checkpoint


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("shapes", nargs="*", metavar="SHAPE", help="default: the four headline shapes")
    add("-o", "--output", type=Path, default="report.html", help="the page; its .json data goes beside it")
    options.add_team_arguments(parser, all_nodes=False)
    add("--model", help="a checkpoint: also show where its whole token's time goes")
    add("--all-nodes", action="store_true", help="with --model: run its token on the whole machine")
    add("--context", type=int, metavar="N", help="with --model: the tokens in the cache (default: 32)")
    options.add_precision_arguments(parser)
    add("--seconds", type=options.seconds, help=f"for each timing (default: {bench.SECONDS_PER_SHAPE:g})")
    add("--label", help="your own words, shown under the title")
    add("--from", dest="source", type=Path, metavar="JSON", help="draw from stored data, and measure nothing")


def _token(args: Namespace, team: Team) -> dict[str, Any]:
    checkpoint = open_checkpoint(args.model)
    checkpoint.overrides = Overrides(context=model_of(checkpoint).longest_context)
    net = decoder_of(checkpoint, options.building(args, team, FAST), progress)
    with progress(1) as step, timing.caller_on(team):
        step("a whole token")
        whole = token.measure(net, Probe(team), args.context, 1, args.seconds)
        whole |= {"threads": len(team.cpus), "stages": stages.measure(net, whole["context"])}
    is_on_the_hub = isinstance(checkpoint.place, Hub)  # a path may name its owner
    return {"model": args.model if is_on_the_hub else Path(args.model).absolute().name} | whole


def run(args: Namespace) -> None:
    if find_spec("matplotlib") is None:
        raise ImportError(f"the page needs matplotlib, from {checks.extra('report')}")
    files.require_writable(args.output)
    if args.output.suffix.lower() == ".json":
        raise ValueError(f"the page cannot be {args.output}, since .json is for its data")
    if args.source and args.source.suffix.lower() in (".html", ".htm"):
        raise ValueError(f"--from takes the page's data, such as {args.source.with_suffix('.json')}")
    if (args.context is not None or args.all_nodes) and not args.model:
        raise ValueError(f"{'--all-nodes' if args.all_nodes else '--context'} goes with --model")
    stored = args.output.with_suffix(".json")
    if args.source:
        flags = "threads", "node", "model", "bits", "group_size", "seconds"
        if args.shapes or any(getattr(args, flag) is not None for flag in flags):
            raise ValueError("--from measures nothing, so it takes no shapes, and only --label and -o")
        report = data.read(args.source)
    else:
        shapes = list(dict.fromkeys(map(parse_shape, args.shapes))) or HEADLINE
        files.require_writable(stored)
        baseline.require_runtime()
        team = options.measuring_team(args.threads, args.node)
        bench.require_room(shapes, team, copies=survey.COPIES)
        decoders_team = options.measuring_team(None, None, all_nodes=True) if args.all_nodes else team
        whole = {"token": _token(args, decoders_team)} if args.model else {}
        with progress(survey.steps(shapes, team)) as step, timing.caller_on(team):
            seconds = args.seconds or bench.SECONDS_PER_SHAPE
            measured = survey.survey(shapes, options.building(args, team), step, seconds)
        report = {"format": data.FORMAT, "version": data.VERSION, "label": "", **measured, **whole}
    if args.label is not None:
        report["label"] = args.label
    if not args.source:
        files.write_atomically(stored, json.dumps(report, indent=1))

    from intelgemm._bench.report.page import page  # loads matplotlib

    files.write_atomically(args.output, page(report))
    lines = verdict.noise(report)
    for row in report["results"]:
        fraction = f"{row['fraction']:.2f} of the roofline{overall_note(row)}"
        lines.append(f"{row['shape']}: {fraction}. {verdict.limit(report, row)}")
    lines += [token.summary(report["token"])] if report.get("token") else []
    also = "" if args.source else f" and its data, {stored}"
    lines += [*verdict.changes(report), f"Wrote the HTML page {args.output}{also}"]
    print(checks.printable("\n".join(lines)))
