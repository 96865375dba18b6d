"""What tests of several kinds need: teams, guarded buffers and fresh interpreters."""

import ctypes
import mmap
import os
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import count
from pathlib import Path

import numpy as np

import intelgemm as ig
from intelgemm import _core
from intelgemm._bench.timing import with_knobs
from intelgemm._layers.team import workers_of
from intelgemm._planning.plan import knobs_of

TESTS = Path(__file__).parent
ROOT = TESTS.parent
# Under an emulator an instruction can take microseconds, so tests cut their sizes down.
EMULATED = "XEON_EMULATOR_ACTIVE" in os.environ
if EMULATED:
    _core.assume_emulated_xeon()  # not every host lets the emulator change what CPUID says


@cache
def team(threads):
    return ig.Team(threads=threads, runtime="native")


def forced(layer, mb, **knobs):
    """The layer under its plan for `mb`, with some knobs changed."""
    return with_knobs([layer], replace(knobs_of(layer.plan(mb)), **knobs), layer.activations)[0]


def heed_ctrl_c():
    """A `preexec_fn`. A job in the background, as the tests may be, starts with Ctrl-C ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def interrupted_runs(action, interrupt):
    """Runs `action(start, stop)` once for each moment between those two calls, and yields after each run.

    `interrupt` is called at that moment. The last run has none. Python runs a signal's handler as a function
    starts, and as a call of C returns.
    """
    for moment in count():
        events = count()

        def watch(frame, event, _, moment=moment, events=events):
            if event in ("call", "c_return") and next(events) == moment:
                interrupt()

        with suppress(KeyboardInterrupt):
            action(partial(sys.setprofile, watch), partial(sys.setprofile, None))
        sys.setprofile(None)
        yield
        if next(events) <= moment:
            break
    assert moment > 20


def guarded(array, at_end=True):
    """A copy that ends, or starts, against an unmapped page."""
    body = -(-max(array.nbytes, 1) // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, body + 2 * mmap.PAGESIZE), np.uint8)
    for page in (memory.ctypes.data, memory.ctypes.data + mmap.PAGESIZE + body):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(page), mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (body - array.nbytes if at_end else 0)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def environment(**changes):
    paths = [str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | changes


def run_python(code, *, prefix=(), timeout=300, **variables):
    """Runs code in a fresh interpreter, and returns what it prints."""
    command = [*map(str, prefix), sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(
        command, env=environment(**variables), capture_output=True, text=True, timeout=timeout
    )
    assert done.returncode == 0, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.stdout.strip()


def command(*arguments, **variables):
    line = [sys.executable, "-m", "intelgemm", *map(str, arguments)]
    return subprocess.run(line, env=environment(**variables), capture_output=True, text=True, timeout=600)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def refuse_system_calls(numbers, error):
    """Makes these x86-64 system calls fail in this thread and its children, as a container's filter does."""
    program = [(0x20, 0, 0, 0)]  # load the call's number
    for number in numbers:
        program += [(0x15, 0, 1, number), (0x06, 0, 0, 0x50000 | error)]  # if equal, return the error
    program.append((0x06, 0, 0, 0x7FFF0000))  # allow
    code = np.array(program, "u2,u1,u1,u4")
    header = np.array([len(code), code.ctypes.data], np.uint64)
    no_new_privileges, set_seccomp, prctl = 38, 22, ctypes.CDLL(None).prctl
    assert prctl(*map(ctypes.c_ulong, (no_new_privileges, 1, 0, 0, 0))) == 0
    assert prctl(*map(ctypes.c_ulong, (set_seccomp, 2, header.ctypes.data, 0, 0))) == 0


def weight_bytes_read(layer, *arguments):
    """What the kernels are given in one call, as the trace counts it."""
    executor = workers_of(layer.team).executor
    executor.trace(True)
    layer(*arguments)
    return sum(event[-1] for event in executor.trace(False))
