"""Steps that Ctrl-C must not cut in two, such as starting a process and arranging for its end."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_INTERRUPTIONS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


def _raise_all(numbers: list[int]) -> None:
    for number in numbers:
        signal.raise_signal(number)


@contextmanager
def deferred() -> Iterator[None]:
    """Runs Python's handlers of these signals after the block, which must therefore be short.

    A signal mask would not do: another thread would take the signal, and a child would inherit the mask.
    """
    if threading.current_thread() is not threading.main_thread():  # only that one runs handlers
        yield
        return
    arrived: list[int] = []
    with ExitStack() as afterwards:
        afterwards.callback(_raise_all, arrived)
        for number in _INTERRUPTIONS:
            handler = signal.getsignal(number)
            if callable(handler):
                afterwards.callback(signal.signal, number, handler)
                signal.signal(number, lambda number, _: arrived.append(number))
        yield
