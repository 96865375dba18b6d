"""Tables on standard output."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table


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
