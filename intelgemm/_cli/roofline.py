"""Measure where this machine's bandwidth goes, and write one page about it with its data."""

import json
from argparse import ArgumentParser, Namespace
from importlib.util import find_spec
from pathlib import Path

from intelgemm._base import checks, files
from intelgemm._base.progress import progress
from intelgemm._bench import baseline, bench, full, stages, survey, timing, token
from intelgemm._bench.probe import Probe
from intelgemm._bench.report import data, verdict
from intelgemm._bench.report.full import bits_summary, r1_summary
from intelgemm._bench.shapes import HEADLINE, parse_shape
from intelgemm._bench.speed import overall_note
from intelgemm._cli import options
from intelgemm._engine.decoder import decoder_of
from intelgemm._files.hub import Hub
from intelgemm._files.overrides import Overrides
from intelgemm._layers.team import Team
from intelgemm._models.loading import model_of
from intelgemm._models.opening import open_for_decoder
from intelgemm._weights.recipe import FAST

_MEASURING_FLAGS = "threads", "node", "model", "bits", "group_size", "seconds", "full"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("shapes", nargs="*", metavar="SHAPE", help="default: the four headline shapes")
    add("-o", "--output", type=Path, default="report.html", help="the page; its .json data goes beside it")
    options.add_team_arguments(parser, all_nodes=False)
    add(
        "--full",
        action="store_true",
        default=None,
        help="also check the kernels' bits, and time threads, AMX, nodes and DeepSeek-R1's layers",
    )
    add("--model", help="a checkpoint: also show where its whole token's time goes")
    add("--all-nodes", action="store_true", help="with --model: run its token on the whole machine")
    add("--context", type=int, metavar="N", help="with --model: the tokens in the cache (default: 32)")
    options.add_precision_arguments(parser)
    add("--seconds", type=options.seconds, help=f"for each timing (default: {bench.SECONDS_PER_SHAPE:g})")
    add("--label", help="your own words, shown under the title")
    add("--from", dest="source", type=Path, metavar="JSON", help="draw from stored data, and measure nothing")


def _check(args: Namespace) -> None:
    if find_spec("matplotlib") is None:
        raise ImportError(f"the page needs matplotlib, from {checks.extra('report')}")
    files.require_writable(args.output)
    if args.output.suffix.lower() == ".json":
        raise ValueError(f"the page cannot be {args.output}, since .json is for its data")
    if args.source and args.source.suffix.lower() in (".html", ".htm"):
        raise ValueError(f"--from takes the page's data, such as {args.source.with_suffix('.json')}")
    if args.all_nodes and not args.model:
        raise ValueError("--all-nodes goes with --model")
    if args.context is not None and not args.model:
        raise ValueError("--context goes with --model")
    asks_to_measure = args.shapes or any(getattr(args, flag) is not None for flag in _MEASURING_FLAGS)
    if args.source and asks_to_measure:
        raise ValueError("--from measures nothing, so it takes no shapes, and only --label and -o")


def _measure_token(args: Namespace, team: Team) -> data.ModelToken:
    checkpoint = open_for_decoder(args.model)
    longest = model_of(checkpoint).longest_context
    context = token.checked_context(args.context, longest)
    checkpoint.overrides = Overrides(context=longest)
    net = decoder_of(checkpoint, options.building(args, team, FAST), progress)
    is_on_the_hub = isinstance(checkpoint.place, Hub)
    name = args.model if is_on_the_hub else Path(args.model).absolute().name  # a path may name its owner
    with progress(1) as step, timing.caller_on(team):
        step("a whole token")
        timed = token.measure(net, Probe(team), context, mb=1, seconds=args.seconds or token.SECONDS)
        return {"model": name, **timed, "threads": len(team.cpus), "stages": stages.measure(net, context)}


def _measure(args: Namespace) -> data.Report:
    shapes = list(dict.fromkeys(map(parse_shape, args.shapes))) or HEADLINE
    baseline.require_runtime()
    team = options.measuring_team(args.threads, args.node)
    bench.require_room(shapes, team, copies=survey.COPIES)
    timed = None
    if args.model:  # first, so that a model which cannot run is refused before the long work
        decoders_team = options.measuring_team(None, None, all_nodes=True) if args.all_nodes else team
        timed = _measure_token(args, decoders_team)
    seconds = args.seconds or bench.SECONDS_PER_SHAPE
    with progress(survey.steps(shapes, team)) as step, timing.caller_on(team):
        report = survey.survey(shapes, options.building(args, team), step, seconds)
    if args.full:
        with progress(full.steps(team)) as step:
            report["full"] = full.measure(
                team, options.measuring_team(None, None, all_nodes=True), step, seconds
            )
    if timed:
        report["token"] = timed
    return report


def _findings(report: data.Report) -> list[str]:
    lines = verdict.noise(report)
    for row in report["results"]:
        fraction = f"{row['fraction']:.2f} of the roofline{overall_note(row)}"
        lines.append(f"{row['shape']}: {fraction}. {verdict.limit(report, row)}")
    if "token" in report:
        lines.append(token.summary(report["token"]))
    if "full" in report:
        lines += [bits_summary(report["full"]), r1_summary(report["full"])]
    return lines + verdict.changes(report)


def run(args: Namespace) -> None:
    _check(args)
    data_path = args.output.with_suffix(".json")
    if args.source:
        report = data.read(args.source)
    else:
        files.require_writable(data_path)
        report = _measure(args)
    if args.label is not None:
        report["label"] = args.label
    written = f"Wrote the HTML page {args.output}"
    if not args.source:
        files.write_atomically(data_path, json.dumps(report, indent=1))
        written += f" and its data, {data_path}"

    from intelgemm._bench.report.page import page  # only now, since it loads matplotlib

    files.write_atomically(args.output, page(report))
    print(checks.printable("\n".join([*_findings(report), written])))
