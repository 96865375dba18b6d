"""A rival's process. It is stopped between its turns, or its idle threads would spin through ours."""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SET_PARENT_DEATH_SIGNAL = 1  # PR_SET_PDEATHSIG
_MARK = "microseconds "  # some libraries print too


def serve(answer: Callable[[str], float]) -> None:
    """The rival's side: answers each request with the microseconds of one turn."""
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)  # a stopped orphan would stay for ever
    for request in sys.stdin:
        print(f"\n{_MARK}{answer(request)}", flush=True)


@contextmanager
def process(name: str, command: list[str], environment: dict[str, str]) -> Iterator[Callable[[str], float]]:
    """Starts a program that calls `serve`. The result runs one turn, given a request of one line."""
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            command,
            env=environment,
            start_new_session=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            bufsize=1,
        ) as child,
    ):

        def turn(request: str) -> float:
            assert child.stdout
            child.send_signal(signal.SIGCONT)
            print(request, file=child.stdin)
            answer = next((line for line in child.stdout if line.startswith(_MARK)), None)
            if answer is None:
                log.seek(0)
                last_words = log.read().strip().rpartition("\n")[2]
                raise OSError(f"the process of {name} ended with status {child.wait()}: {last_words}")
            child.send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            return float(answer.removeprefix(_MARK))

        try:
            yield turn
        finally:
            child.kill()
            child.wait()  # after Ctrl-C, Popen itself would wait only a quarter of a second
