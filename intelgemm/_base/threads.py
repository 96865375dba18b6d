"""Work that NumPy or the extension does without the GIL, on several threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from intelgemm._base.checks import starting_threads

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_MOST_THREADS = 32  # more would only queue for the GIL


def map_on_threads(work: Callable[[_Item], _Result], items: Sequence[_Item], threads: int) -> list[_Result]:
    if threads < 2 or len(items) < 2:
        return list(map(work, items))
    with starting_threads(), ThreadPoolExecutor(min(threads, _MOST_THREADS)) as pool:
        return list(pool.map(work, items))
