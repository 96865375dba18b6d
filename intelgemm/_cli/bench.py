"""Time layers on cold weights, or a model's tokens, against the best plain read by the same cores."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from intelgemm._base import checks, files
from intelgemm._base.checks import Json
from intelgemm._base.progress import progress
from intelgemm._bench import baseline, bench, drafts, models, throughput, timing, token
from intelgemm._bench.facts import facts
from intelgemm._bench.probe import Probe
from intelgemm._bench.random_layers import RandomLayers
from intelgemm._bench.records import Drafted, Facts, ShapeResult, Throughput, Token
from intelgemm._bench.shape_files import read_shapes
from intelgemm._bench.shapes import HEADLINE, MAX_MB, Shape, checked, looks_like_shape, parse_shape
from intelgemm._bench.throughput import WholeModel, Workload
from intelgemm._cli import bench_tables, options, terminal
from intelgemm._engine.decoder import decoder_of
from intelgemm._files.checkpoint import Checkpoint
from intelgemm._files.overrides import Overrides
from intelgemm._layers.team import Team
from intelgemm._machine.cpu import FAMILIES, forced_isa, usable_isa
from intelgemm._models.loading import model_of
from intelgemm._planning.plan import INT8
from intelgemm._text.prompts import Prompter
from intelgemm._text.service import Service
from intelgemm._weights.recipe import FAST

FORMAT_VERSION = 2
_STANDARD_OUTPUT = "-"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("names", nargs="*", metavar="SHAPE", help="as mb1ic7168oc704 or 1x7168:7168x704 (default: headline)")
    add("--shapes", type=Path, metavar="FILE", help="a list of more shapes, or CSV with the header mb,ic,oc")
    add("--mb", type=options.numbers, metavar="N", help="run each shape at these batch sizes, such as 1-4,32")
    options.add_team_arguments(parser, several=True)
    add("--isa", type=str.lower, choices=FAMILIES, help="force a kernel family")
    add("--baseline", action="store_true", help="time the usual OpenMP kernel too")
    add("--activations", choices=checks.PLANES, help=f"default: int8, and {FAST} for a model")
    options.add_precision_arguments(parser)
    add("--seconds", type=options.seconds, help=f"for each shape (default: {bench.SECONDS_PER_SHAPE:g})")

    add = parser.add_argument_group("a model's tokens a second").add_argument
    add("--model", help=f"a checkpoint; or with random weights, a config.json, {', '.join(models.MODELS)}")
    add("--revision", help=options.ABOUT_REVISION)
    contexts = ",".join(map(str, throughput.CONTEXTS))
    add("--context", type=options.lengths, metavar="N", help=f"cached tokens (default: {contexts})")
    add("--prompt", type=int, metavar="N", help=f"a prompt's tokens (default: {throughput.PROMPT})")
    add("--tp", type=int, metavar="N", help="time one of N tensor-parallel ranks (default: 1)")
    add("--drafter", metavar="MODEL", help="also time answers to questions, with its guesses and without any")
    add("--parts", action="store_true", help="also print where a token's time goes")

    add = parser.add_argument_group("output").add_argument
    add("--label", default="", help="your own words, kept in the JSON and the CSV")
    add("--json", action="store_true", help="print one JSON object")
    about_csv = "write CSV to the file, or else print it"
    add("--csv", nargs="?", const=_STANDARD_OUTPUT, metavar="FILE", help=about_csv)


def _check_output_flags(args: Namespace) -> None:
    if args.json and args.csv == _STANDARD_OUTPUT:
        raise ValueError("--json and --csv cannot both be printed; give --csv a file")
    if args.csv not in (None, _STANDARD_OUTPUT):
        files.require_writable(Path(args.csv))


def _check_shape_flags(args: Namespace) -> None:
    for flag in ("tp", "context", "prompt", "drafter"):
        if getattr(args, flag) is not None:
            raise ValueError(f"--{flag} goes with --model")
    if args.parts:
        raise ValueError("--parts goes with --model")
    if args.baseline and options.precision(args).form != INT8:
        raise ValueError("the baseline has only int8 weights, so it takes no --bits or --group-size")


def _check_model_flags(args: Namespace) -> None:
    if args.names or args.shapes or args.baseline:
        raise ValueError("--model takes no shapes and no --baseline")
    if args.drafter and (args.tp not in (None, 1) or len(args.threads or ()) > 1):
        raise ValueError("--drafter takes one number of --threads, and no --tp")
    if args.mb:
        if len(args.mb) > 1:
            raise ValueError("--model takes one --mb")
        checks.integer("mb", args.mb[0], 1, MAX_MB)
    if args.tp is not None:
        checks.integer("tp", args.tp, 1, models.MAX_RANKS)
    if args.prompt is not None:
        checks.integer("--prompt", args.prompt, 1, 1 << 20)
    for context in args.context or ():
        checks.integer("--context", context, 0, 1 << 30)


def _team(args: Namespace, threads: int | None) -> Team:
    return options.measuring_team(threads, args.node, args.all_nodes)


def _shapes(args: Namespace) -> list[Shape]:
    shapes = [parse_shape(name) for name in args.names]
    if args.shapes:
        shapes += read_shapes(args.shapes)
    shapes = shapes or HEADLINE
    if not args.mb:
        return shapes
    batched = [checked(mb, shape.ic, shape.oc) for shape in shapes for mb in args.mb]
    return list(dict.fromkeys(batched))


def _time_shapes(args: Namespace, thread_counts: Sequence[int | None]) -> list[ShapeResult]:
    shapes = _shapes(args)
    if args.baseline:
        baseline.require_runtime()
    for threads in thread_counts:
        bench.require_room(shapes, _team(args, threads), copies=2 if args.baseline else 1)
    seconds = args.seconds or bench.SECONDS_PER_SHAPE
    results = []
    with progress(len(shapes) * len(thread_counts)) as step:
        for threads in thread_counts:
            team = _team(args, threads)
            with timing.caller_on(team):
                results += bench.bench(shapes, options.building(args, team), step, seconds, args.baseline)
    return results


def _open_model(args: Namespace) -> tuple[Json, Checkpoint | None]:
    """Its config, and its checkpoint if that is to be timed. What cannot run is refused before any work."""
    config, checkpoint = models.open_model(args.model, args.revision)
    if checkpoint is None and args.drafter:
        raise ValueError(f"--drafter needs a model with weights, and {args.model} has none")
    if checkpoint is None or args.tp not in (None, 1):
        models.rank_config(config, args.tp or 1)
        return config, None
    longest = model_of(checkpoint).longest_context
    if args.context:
        token.checked_context(max(args.context), longest)
        checkpoint.overrides = Overrides(context=longest)
    return config, checkpoint


def _load_model(args: Namespace, config: Json, checkpoint: Checkpoint | None, team: Team) -> WholeModel:
    """The checkpoint itself if the team can hold it, and else random layers of its sizes."""
    building = options.building(args, team, FAST)
    if checkpoint:
        try:
            return WholeModel(decoder_of(checkpoint, building, progress, drafter=args.drafter or False))
        except MemoryError as error:
            if args.drafter:
                raise
            terminal.note(f"Random layers are timed in the checkpoint's place: {error}")
    return RandomLayers(models.rank_config(config, args.tp or 1), building)


class _ModelTimes(NamedTuple):
    speeds: list[Throughput]  # for each team and context
    token: Token  # of the last team, at the first context
    drafts: list[Drafted]


def _time_drafts(service: Service, seconds: float | None) -> list[Drafted]:
    with progress(len(drafts.TEMPERATURES) * len(drafts.QUESTIONS)) as step:
        return drafts.measure(service, seconds or drafts.SECONDS, step)


def _time_model(args: Namespace, thread_counts: Sequence[int | None]) -> _ModelTimes:
    config, checkpoint = _open_model(args)
    prompter = Prompter(checkpoint) if checkpoint and args.drafter else None
    workload = Workload(
        contexts=args.context,
        prompt=args.prompt or throughput.PROMPT,
        mb=args.mb[0] if args.mb else 1,
        seconds=args.seconds,
    )

    def time_on(team: Team) -> _ModelTimes:
        with timing.caller_on(team):
            probe = Probe(team)
        model = _load_model(args, config, checkpoint, team)
        with timing.caller_on(team):
            speeds, timed = throughput.measure(model, probe, workload)
            drafted = _time_drafts(Service(prompter, model.net), args.seconds) if prompter else []
        return _ModelTimes(speeds, timed, drafted)

    times = [time_on(_team(args, threads)) for threads in thread_counts]
    return times[-1]._replace(speeds=[row for each in times for row in each.speeds])


def _write_csv(args: Namespace, machine: Facts, rows: Sequence[Mapping[str, object]]) -> None:
    text = bench_tables.as_csv([{**row, "cpu": machine["cpu"], "label": args.label} for row in rows])
    if args.csv == _STANDARD_OUTPUT:
        print(text, end="")
    else:
        files.write_atomically(Path(args.csv), text)


def _print_json(args: Namespace, machine: Facts, measured: Mapping[str, object]) -> None:
    terminal.print_json({"version": FORMAT_VERSION, "label": args.label, "machine": machine, **measured})


def _report_shapes(args: Namespace, machine: Facts, results: list[ShapeResult]) -> None:
    if args.csv:
        _write_csv(args, machine, results)
    if args.json:
        _print_json(args, machine, {"results": results})
    elif args.csv != _STANDARD_OUTPUT:
        bench_tables.print_shapes(machine, results)


def _report_model(args: Namespace, machine: Facts, times: _ModelTimes) -> None:
    speeds, timed, drafted = times
    tp = args.tp or 1
    subject = {"model": args.model, "tp": tp}
    if args.drafter:
        subject["drafter"] = args.drafter
    if args.csv:
        _write_csv(args, machine, [{**subject, **row} for row in drafted or speeds])
    if args.json:
        key = "layers" if "layers_run" in timed else "token"
        _print_json(
            args,
            machine,
            {**subject, "speeds": speeds, key: timed} | ({"drafts": drafted} if args.drafter else {}),
        )
    elif args.csv != _STANDARD_OUTPUT:
        title = args.model if tp == 1 else f"One rank of {tp} of {args.model}"
        bench_tables.print_speeds(title, machine, speeds, timed)
        if args.parts:
            bench_tables.print_parts(timed)
        if args.drafter:
            bench_tables.print_drafts(args.drafter, drafted)


def run(args: Namespace) -> None:
    if args.csv and looks_like_shape(args.csv) and "." not in args.csv:  # as in `--csv mb1ic7168oc704`
        args.names = [args.csv, *args.names]
        args.csv = _STANDARD_OUTPUT
    _check_output_flags(args)
    if args.model is None:
        _check_shape_flags(args)
    else:
        _check_model_flags(args)
    if args.isa:
        os.environ["INTELGEMM_ISA"] = usable_isa("--isa", args.isa)
    forced_isa()  # refuses a wrong value of the variable

    thread_counts = args.threads or [None]
    machine = facts(_team(args, thread_counts[-1]))
    if args.model is None:
        _report_shapes(args, machine, _time_shapes(args, thread_counts))
    else:
        _report_model(args, machine, _time_model(args, thread_counts))
