"""The results of `intelgemm bench`, as tables and as CSV."""

import csv
import io
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from intelgemm._base.checks import printable
from intelgemm._bench import token
from intelgemm._bench.records import Drafted, Facts, ShapeResult, Speed, Throughput, Token
from intelgemm._bench.speed import STEADY, overall_note, spread_warning
from intelgemm._cli import terminal


class _Column(NamedTuple):
    key: str
    heading: str
    format: str = ""


_SHAPE_COLUMNS = [
    _Column("shape", "shape"),
    _Column("isa", "isa"),
    _Column("threads", "threads"),
    _Column("us", "µs", ".1f"),
    _Column("gbps", "GB/s", ".1f"),
    _Column("roofline_gbps", "roofline", ".1f"),
    _Column("fraction", "fraction", ".2f"),
    _Column("spread", "spread", ".2f"),
]
_OVERALL_COLUMN = _Column("overall", "overall", ".2f")
_BASELINE_COLUMNS = [_Column("baseline_us", "baseline µs", ".1f"), _Column("speedup", "speedup", ".2f")]
_DRAFT_COLUMNS = [
    _Column("questions", "questions"),
    _Column("temperature", "temperature", "g"),
    _Column("plain_tokens_per_second", "without", ".1f"),
    _Column("tokens_per_second", "with", ".1f"),
    _Column("gain", "gain", ".2f"),
    _Column("tokens_per_pass", "tokens a pass", ".2f"),
]
_MODEL_COLUMNS = [
    _Column("threads", "threads"),
    _Column("context", "context"),
    _Column("prompt", "prompt"),
    _Column("prompt_tokens_per_second", "prompt tokens/s", ".1f"),
    _Column("tokens_per_second", "decode tokens/s", ".1f"),
    _Column("fraction", "fraction", ".2f"),
]


def _inert(value: object) -> object:
    """Marks text that a spreadsheet would run as a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def as_csv(rows: Sequence[Mapping[str, object]]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]))
    writer.writeheader()
    for row in rows:
        writer.writerow({key: _inert(value) for key, value in row.items()})
    return text.getvalue()


def _print_rows(columns: list[_Column], rows: Sequence[Mapping[str, object]]) -> None:
    cells = [[format(row[column.key], column.format) for column in columns] for row in rows]
    terminal.print_table([column.heading for column in columns], cells)


def _print_if_unsteady(speeds: Sequence[Speed]) -> None:
    if warning := spread_warning(speeds):
        print(warning)
    kept = min(speed["kept"] for speed in speeds)
    if kept < STEADY:
        print(f"The bandwidth varied. These figures are from the {kept:.0%} of the run when it was highest.")


def print_shapes(machine: Facts, results: list[ShapeResult]) -> None:
    columns = list(_SHAPE_COLUMNS)
    if any(overall_note(result) for result in results):
        columns.append(_OVERALL_COLUMN)
    if "baseline_us" in results[0]:
        columns += _BASELINE_COLUMNS
    marked = [row if row["cold"] else {**row, "shape": f"{row['shape']}*"} for row in results]
    print(f"Measured on {machine['cpu']}, CPUs {machine['team_cpus']}")
    _print_rows(columns, marked)
    print("The fraction is the median ratio of our GB/s to the roofline's, as they take turns.")
    print("The spread is how much that ratio varied. Each other column is a median of its own.")
    if _OVERALL_COLUMN in columns:
        print("Overall is the fraction of the whole run, also while the host's memory was slower.")
    if not all(result["cold"] for result in results):
        print("* Too small to keep out of the caches, so the fraction says little.")
    _print_if_unsteady(results)


def print_speeds(title: str, machine: Facts, speeds: list[Throughput], timed: Token) -> None:
    """Prints a model's tokens a second, and what `timed`, one of its tokens, says about their worth."""
    print(f"{printable(title)}, measured on {machine['cpu']}, CPUs {machine['team_cpus']}")
    _print_rows(_MODEL_COLUMNS, speeds)
    print("The context is the tokens that came before. The fraction is decode's GB/s over the roofline's.")
    if timed["mb"] > 1:
        print(f"Decode counts the tokens of all {timed['mb']} sequences.")
    if "layers_run" in timed:
        print(f"The weights are random. {timed['layers_run']} layers were run, and scaled to all of them.")
        print("The output head and all-reduce are left out.")
    if not timed["cold"]:
        print(token.MAY_BE_CACHED)
    _print_if_unsteady([timed])


def print_drafts(drafter: str, rows: list[Drafted]) -> None:
    print(f"\nDecode in tokens/s, without drafts and with those of {printable(drafter)} and of the text")
    _print_rows(_DRAFT_COLUMNS, rows)
    print("The gain is the median of their ratio, question by question. The answers are the same.")


def print_parts(timed: Token) -> None:
    print(f"\n{token.summary(timed)}")
    terminal.print_table(token.HEADINGS, token.table(timed))
