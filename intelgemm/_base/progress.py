"""Progress on standard error, if that is a terminal."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from intelgemm._base.checks import printable

Progress = Callable[[str], None]  # called with each step's name, as it starts
ProgressBar = Callable[[int], AbstractContextManager[Progress]]  # takes the number of steps

_MOST_DRAWINGS = 500


def no_bar(total: int) -> AbstractContextManager[Progress]:
    return nullcontext(lambda name: None)


@contextmanager
def progress(total: int) -> Iterator[Progress]:
    """Shows a bar of `total` steps. It draws only as a step starts, so that no thread disturbs a timing."""
    from rich import progress as bars  # only now, since importing it is slow
    from rich.console import Console

    console = Console(stderr=True)
    title = bars.TextColumn("{task.description}", markup=False)
    columns = title, bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeElapsedColumn()
    is_off = not (console.is_terminal and console.file.isatty())  # FORCE_COLOR passes for a terminal
    with bars.Progress(*columns, console=console, auto_refresh=False, transient=True, disable=is_off) as bar:
        task = bar.add_task("", total=total)
        steps_per_drawing = total // _MOST_DRAWINGS + 1
        started = 0

        def step(name: str) -> None:
            nonlocal started
            draws = started % steps_per_drawing == 0
            bar.update(task, description=printable(name), completed=started, refresh=draws)
            started += 1

        yield step
