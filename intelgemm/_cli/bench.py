"""Time layers on cold weights, against the best plain read by the same cores."""

import csv
import io
import os
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from intelgemm._base import checks, files
from intelgemm._base.progress import progress
from intelgemm._bench import baseline, bench, blocks, models, throughput, timing, token
from intelgemm._bench.facts import facts
from intelgemm._bench.layers import RandomLayers
from intelgemm._bench.probe import Probe
from intelgemm._bench.projection import SGLANG_R1_MS
from intelgemm._bench.shape_files import read_shapes
from intelgemm._bench.shapes import HEADLINE, Shape, checked, looks_like_shape, parse_shape
from intelgemm._bench.speed import STEADY, overall_note
from intelgemm._bench.throughput import WholeModel
from intelgemm._cli import options, terminal
from intelgemm._engine.decoder import decoder_of
from intelgemm._files.checkpoint import Checkpoint
from intelgemm._files.overrides import Overrides
from intelgemm._graph.tensors import FAST
from intelgemm._layers.team import Team
from intelgemm._machine.cpu import FAMILIES, forced_isa, usable_isa
from intelgemm._models.loading import model_of
from intelgemm._planning.plan import INT8

FORMAT_VERSION = 1
Row = dict[str, Any]

# The keys of the two tables with their formats, and the headings that differ from the keys.
_COLUMNS = {"block": "", "shape": "", "layers": "", "isa": "", "threads": "", "us": ".1f", "gbps": ".1f"}
_COLUMNS |= {"roofline_gbps": ".1f", "fraction": ".2f", "spread": ".2f", "overall": ".2f"}
_COLUMNS |= {"baseline_us": ".1f", "speedup": ".2f"}
_SPEEDS = {"threads": "", "context": "", "prompt": "", "prompt_tokens_per_second": ".1f"}
_SPEEDS |= {"tokens_per_second": ".1f", "fraction": ".2f"}
_HEADINGS = {"us": "µs", "gbps": "GB/s", "roofline_gbps": "roofline", "overall": "all states"}
_HEADINGS |= {"baseline_us": "baseline µs", "tokens_per_second": "decode tokens/s"}
_HEADINGS |= {"prompt_tokens_per_second": "prompt tokens/s"}
_WHOLE = "us", "fraction"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("names", nargs="*", metavar="SHAPE", help="as mb1ic7168oc704 or 1x7168:7168x704 (default: headline)")
    add("--shapes", type=Path, metavar="FILE", help="a list of more shapes, or CSV with the header mb,ic,oc")
    add("--mb", type=options.numbers, metavar="N", help="run each shape at these batch sizes, such as 1-4,32")
    options.add_team_arguments(parser, several=True)
    add("--isa", type=str.lower, choices=FAMILIES, help="force a kernel family")
    add("--baseline", action="store_true", help="time the usual OpenMP kernel too")
    known = ", ".join(models.MODELS)
    add("--model", help=f"time a checkpoint's whole token, or a layer of {known} or a config.json")
    contexts = ",".join(map(str, throughput.CONTEXTS))
    add("--context", type=options.lengths, metavar="N", help=f"cached tokens (default: {contexts})")
    add("--prompt", type=int, metavar="N", help=f"a prompt's tokens (default: {throughput.PROMPT})")
    add("--activations", choices=checks.PLANES, help="default: int8, and int8+ for a whole token")
    options.add_precision_arguments(parser)
    options.add_revision_argument(parser)
    add("--tp", type=int, metavar="N", help="with --model: the tensor-parallel ranks (default: 1)")
    add("--seconds", type=options.seconds, help=f"for each shape (default: {bench.SECONDS_PER_SHAPE:g})")
    add("--label", default="", help="your own words, kept in the JSON and the CSV")
    add("--json", action="store_true", help="print one JSON object")
    add("--csv", nargs="?", const="-", metavar="FILE", help="write CSV to the file, or else print it")


def as_csv(rows: list[Row]) -> str:
    def inert(value: Any) -> Any:  # or a spreadsheet would run it as a formula
        is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if is_formula else value

    writer = csv.writer(text := io.StringIO())
    writer.writerows([list(rows[0]), *([inert(value) for value in row.values()] for row in rows)])
    return text.getvalue()


def _shapes(args: Namespace) -> list[Shape]:
    shapes = [*map(parse_shape, args.names), *(read_shapes(args.shapes) if args.shapes else [])] or HEADLINE
    batched = [checked(mb, ic, oc) for _, ic, oc in shapes for mb in args.mb or ()]
    return list(dict.fromkeys(batched)) or shapes


def _team(args: Namespace, threads: int | None) -> Team:
    return options.measuring_team(threads, args.node, args.all_nodes)


def _bench_shapes(args: Namespace, counts: list[int | None]) -> Row:
    shapes, seconds = _shapes(args), args.seconds or bench.SECONDS_PER_SHAPE
    results: list[Row] = []
    if args.baseline:
        baseline.require_runtime()
    for threads in counts:
        bench.require_room(shapes, _team(args, threads), copies=1 + args.baseline)
    with progress(len(shapes) * len(counts)) as step:
        for threads in counts:
            with timing.caller_on(team := _team(args, threads)):
                results += bench.bench(shapes, options.building(args, team), step, seconds, args.baseline)
    return {"results": results}


def _timed_model(args: Namespace, config: Row, checkpoint: Checkpoint | None, team: Team) -> WholeModel:
    """The checkpoint itself if the team can hold it, and else random layers of its sizes."""
    tp, building = args.tp or 1, options.building(args, team, FAST)
    if checkpoint and tp == 1:
        if args.context:  # before the weights load
            longest = model_of(checkpoint).longest_context
            token.checked_context(max(args.context), longest)
            checkpoint.overrides = Overrides(context=longest)
        try:
            return WholeModel(decoder_of(checkpoint, building, progress))
        except MemoryError as error:
            terminal.note(f"Random layers are timed in the checkpoint's place: {error}")
    return RandomLayers(config, tp, building)


def _whole(args: Namespace, config: Row, checkpoint: Checkpoint | None, team: Team, probe: Probe) -> Row:
    (mb,), model = args.mb or [1], _timed_model(args, config, checkpoint, team)
    with timing.caller_on(team):
        speeds, whole = model.measure(probe, args.context, args.prompt or throughput.PROMPT, mb, args.seconds)
    if (args.model.lower(), args.tp, mb) == ("deepseek-r1", 6, 1):
        whole["modelled"]["sglang_ms"] = SGLANG_R1_MS
    return {model.key: whole, "speeds": speeds}


def _bench_model(args: Namespace, counts: list[int | None]) -> Row:
    """Each team gets its rows of `speeds`. All the other figures are the last team's."""
    tp, (mb,) = 1 if args.tp is None else args.tp, args.mb or [1]
    config, checkpoint = models.open_model(args.model, args.revision)
    parts, results, whole = models.decoder_blocks(config, tp), [], Row()
    checked(mb, 1, 1)
    for threads in counts:
        blocks.require_room(parts, _team(args, threads))
    for threads in counts:
        with timing.caller_on(team := _team(args, threads)):
            probe = Probe(team)
        try:
            own = _whole(args, config, checkpoint, team, probe)
            whole = own | {"speeds": whole.get("speeds", []) + own["speeds"]}
        except (ValueError, MemoryError) as error:
            if args.context or args.prompt or len(counts) > 1:
                raise
            terminal.note(f"Only the matrices are timed: {error}")
    building, seconds = options.building(args, team), args.seconds or blocks.SECONDS_EACH
    with progress(len(parts)) as step, timing.caller_on(team):
        for part in parts:
            step(part.name)
            results.append(blocks.measure(part, mb, building, probe, seconds))
    tokens = mb * 1e6 / sum(row["us"] * row["layers"] for row in results)
    return {"model": args.model, "tp": tp, "tokens_per_second": tokens, "results": results, **whole}


def _check(args: Namespace) -> None:
    if args.csv and looks_like_shape(args.csv) and "." not in args.csv:  # as in `--csv mb1ic7168oc704`
        args.names, args.csv = [args.csv, *args.names], "-"
    if args.json and args.csv == "-":
        raise ValueError("--json and --csv cannot both be printed; give --csv a file")
    if args.csv not in (None, "-"):
        files.require_writable(Path(args.csv))
    for flag in ("tp", "context", "prompt"):
        if args.model is None and getattr(args, flag) is not None:
            raise ValueError(f"--{flag} goes with --model")
    if args.model is not None and (args.names or args.shapes or args.baseline):
        raise ValueError("--model takes no shapes and no --baseline")
    if args.model is not None and len(args.mb or ()) > 1:
        raise ValueError("--model takes one --mb")
    if args.prompt is not None:
        checks.integer("--prompt", args.prompt, 1, 1 << 20)
    for context in args.context or ():
        checks.integer("--context", context, 0, 1 << 30)
    if args.isa:
        os.environ["INTELGEMM_ISA"] = usable_isa("--isa", args.isa)
    if options.precision(args).form != INT8 and args.baseline:
        raise ValueError("the baseline has only int8 weights, so it takes no --bits or --group-size")
    forced_isa()


def _print_rows(columns: dict[str, str], rows: list[Row]) -> None:
    cells = ([format(row[key], form) for key, form in columns.items()] for row in rows)
    terminal.print_table([_HEADINGS.get(key, key) for key in columns], cells)


def _print(report: Row) -> None:
    machine, rows = report["machine"], report["results"]
    rank = f"One rank of {report['tp']} of " if report.get("tp", 1) > 1 else ""
    subject = f"{rank}{report['model']}, measured" if "model" in report else "Measured"
    print(f"{subject} on {machine['cpu']}, CPUs {machine['team_cpus']}")
    shown = rows[0].keys() - (() if any(map(overall_note, rows)) else ["overall"])
    columns = {key: form for key, form in _COLUMNS.items() if key in shown}
    marked = [row if row.get("cold", True) else row | {"shape": f"{row['shape']}*"} for row in rows]
    _print_rows(columns, marked)
    print("The fraction is our GB/s over the roofline's, turn by turn. The spread is how much that varied.")
    if marked != rows:
        print("* Too small to keep out of the caches, so the fraction says little.")
    if (kept := min(row["kept"] for row in rows)) < STEADY:
        print(f"The bandwidth varied. These figures are from the {kept:.0%} of the run when it was highest.")
    if tokens := report.get("tokens_per_second"):
        print(f"These matrices allow at most {tokens:.1f} tokens/s. A whole token has more to do.")
    if whole := report.get("token") or report.get("layers"):
        print(f"\n{token.summary(whole)}")
        terminal.print_table(token.HEADINGS, token.table(whole))
    if whole and (model := whole.get("modelled")):
        (fast, slow), cluster = model["ms"], f"{model['cores']} cores at {model['gbps']:g} GB/s"
        print(f"The weights are random. {whole['layers_run']} layers were run, and scaled to all of them.")
        print(f"Modelled, not measured: {fast:.1f} to {slow:.1f} ms on {cluster}, for the layers alone.")
        if "sglang_ms" in model:
            print(f"SGLang publishes {model['sglang_ms']} ms for a whole token on six such clusters.")
    if whole:
        print("\nTokens a second" + ", before the head and all-reduce" * ("modelled" in whole) + ":")
        _print_rows(_SPEEDS, report["speeds"])


def run(args: Namespace) -> None:
    _check(args)
    counts = args.threads or [None]
    report: Row = {"version": FORMAT_VERSION, "label": args.label, "machine": facts(_team(args, counts[-1]))}
    report |= (_bench_shapes if args.model is None else _bench_model)(args, counts)
    if args.csv:
        rows = [row | {"cpu": report["machine"]["cpu"], "label": args.label} for row in report["results"]]
        for row in rows:  # a new column goes last, for readers that count them
            row["kept"] = row.pop("kept")
            row |= {f"token_{key}": report["token"][key] for key in _WHOLE if "token" in report}
            row |= {key: row.pop(key) for key in ("overall", "bits", "group_size") if key in row}
            row |= {f"layers_{key}": report["layers"][key] for key in _WHOLE if "layers" in report}
            for speed in report.get("speeds", ()):
                where = f"threads{speed['threads']}_context{speed['context']}"
                row[f"prompt_{where}"] = speed["prompt_tokens_per_second"]
                row[f"decode_{where}"] = speed["tokens_per_second"]
        text = as_csv(rows)
        if args.csv == "-":
            return print(text, end="")
        files.write_atomically(Path(args.csv), text)
    (terminal.print_json if args.json else _print)(report)
