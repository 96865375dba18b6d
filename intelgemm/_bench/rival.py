"""A rival's process. It is stopped between its turns, or its idle threads would spin through ours."""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from intelgemm._base import signals

_SET_PARENT_DEATH_SIGNAL = 1  # PR_SET_PDEATHSIG
_MARK = "microseconds "  # some libraries print too


def serve(answer: Callable[[str], float]) -> None:
    """The rival's side: answers each request with the microseconds of one turn."""
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)  # a stopped orphan would stay for ever
    for request in sys.stdin:
        print(f"\n{_MARK}{answer(request)}", flush=True)


def _send(child: subprocess.Popen[str], number: int) -> None:
    with signals.deferred():  # Ctrl-C could leave Popen's lock held, and then `wait` would never return
        child.send_signal(number)


def _end(child: subprocess.Popen[str]) -> None:
    with signals.deferred():
        child.kill()
        child.wait()  # after Ctrl-C, Popen itself would wait only a quarter of a second


@contextmanager
def process(name: str, command: list[str], environment: dict[str, str]) -> Iterator[Callable[[str], float]]:
    """Starts a program that calls `serve`. The result runs one turn, given a request of one line."""
    with ExitStack() as cleanup:
        with signals.deferred():  # the child is there well before Popen returns it
            log = cleanup.enter_context(tempfile.TemporaryFile("w+"))
            child = subprocess.Popen(
                command,
                env=environment,
                start_new_session=True,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                bufsize=1,
            )
            cleanup.enter_context(child)
            cleanup.callback(_end, child)

        def turn(request: str) -> float:
            assert child.stdout
            _send(child, signal.SIGCONT)
            print(request, file=child.stdin)
            answer = next(filter(lambda line: line.startswith(_MARK), child.stdout), None)
            if answer is None:
                log.seek(0)
                last_words = log.read().strip().rpartition("\n")[2]
                raise OSError(f"the process of {name} ended with status {child.wait()}: {last_words}")
            _send(child, signal.SIGSTOP)
            os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            return float(answer.removeprefix(_MARK))

        yield turn
