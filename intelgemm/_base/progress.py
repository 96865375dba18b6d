"""Progress on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress(total: int) -> Iterator[Callable[[str], None]]:
    """Call the result as each step starts. It draws only then, so that no thread disturbs a timing."""
    from rich.console import Console  # only now, since importing it is slow
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    title = TextColumn("{task.description}", markup=False)
    columns = title, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(
        *columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    ) as bar:
        task, started, every = bar.add_task("", total=total), 0, total // 500 + 1

        def step(description: str) -> None:
            nonlocal started
            bar.update(task, description=description, completed=started, refresh=started % every == 0)
            started += 1
            if not console.is_terminal and (started - 1) % max(total // 20, 1) == 0:
                print(f"[{started}/{total}] {description}", file=sys.stderr, flush=True)

        yield step
