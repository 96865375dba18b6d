"""Progress on standard error, if that is a terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from intelgemm._base.checks import printable


@contextmanager
def progress(total: int) -> Iterator[Callable[[str], None]]:
    """Call the result as each step starts. It draws only then, so that no thread disturbs a timing."""
    from rich.console import Console  # only now, since importing it is slow
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    title = TextColumn("{task.description}", markup=False)
    columns = title, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    is_off = not (console.is_terminal and console.file.isatty())  # FORCE_COLOR passes for a terminal
    with Progress(*columns, console=console, auto_refresh=False, transient=True, disable=is_off) as bar:
        task, started, every = bar.add_task("", total=total), 0, total // 500 + 1

        def step(name: str) -> None:
            nonlocal started
            bar.update(task, description=printable(name), completed=started, refresh=started % every == 0)
            started += 1

        yield step
