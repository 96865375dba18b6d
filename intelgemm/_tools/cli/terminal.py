"""Tables on standard output, and progress on standard error."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

Step = Callable[[str], None]


def print_table(header: Sequence[str] | None, rows: Iterable[Sequence[str]]) -> None:
    """With a header, all columns but the first are figures."""
    table = Table(box=None, show_header=header is not None, pad_edge=False)
    for index, name in enumerate(header or ("", "")):
        table.add_column(name, justify="right" if header and index else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    # No markup, so that brackets in a name stay text. A pipe gets whole lines.
    console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 1000)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def print_json(data: Any) -> None:
    print(json.dumps(data, indent=2))


@contextmanager
def progress(total: int) -> Iterator[Step]:
    """Call the result as each step starts. It draws only then, so that no thread disturbs a timing."""
    console = Console(stderr=True)
    title = TextColumn("{task.description}", markup=False)
    columns = title, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(
        *columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    ) as bar:
        task, started = bar.add_task("", total=total), 0

        def step(description: str) -> None:
            nonlocal started
            bar.update(task, description=description, completed=started, refresh=True)
            started += 1
            if not console.is_terminal and (started - 1) % max(total // 20, 1) == 0:
                print(f"[{started}/{total}] {description}", file=sys.stderr, flush=True)

        yield step
