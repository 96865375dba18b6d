"""What the commands print. Text from a model or a file is made printable first."""

import json
import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table

from intelgemm._base.checks import printable


class Terminated(KeyboardInterrupt):
    """SIGTERM or SIGHUP. Unlike Ctrl-C, it always ends the command."""


def note(text: object, end: str = "\n") -> None:
    """Prints to standard error."""
    print(printable(text), end=end, file=sys.stderr, flush=True)


def print_table(header: Sequence[str] | None, rows: Iterable[Sequence[str]]) -> None:
    """With a header, all columns but the first are figures."""
    table = Table(box=None, show_header=header is not None, pad_edge=False)
    for index, name in enumerate(header or ("", "")):
        table.add_column(name, justify="right" if header and index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    # No markup, so that brackets in a name stay text. A pipe gets whole lines.
    console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 1000)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2))
