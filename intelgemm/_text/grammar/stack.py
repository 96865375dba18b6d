"""llguidance compiles by recursion, and running out of stack would end the process."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from intelgemm._base import checks

_Result = TypeVar("_Result")
_STACK_BYTES = 512 << 20  # Linux gives it pages only as they are used
_setting_the_size = threading.Lock()  # which holds for the whole process


def on_a_deep_stack(work: Callable[[], _Result]) -> _Result:
    with ThreadPoolExecutor(1, "intelgemm grammar") as pool:
        with _setting_the_size, checks.starting_threads():
            usual = threading.stack_size(_STACK_BYTES)
            try:
                result = pool.submit(work)
            finally:
                threading.stack_size(usual)
        return result.result()
