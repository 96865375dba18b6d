"""The usual kernel, in a process of its own, since its idle threads spin for 200 ms."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache, partial

from intelgemm import _core
from intelgemm._base import checks
from intelgemm._bench import rival, timing
from intelgemm._layers.team import Team, planner_of
from intelgemm._machine import openmp
from intelgemm._machine.cpu import candidate_isas
from intelgemm._planning.plan import Knobs

# The first rungs of the ladder. Each adds one of our changes to the one before.
VARIANTS = ["baseline", "layout", "huge pages", "balanced split"]

TimerMaker = Callable[[str, int], timing.Timer]  # takes a variant and an mb


def require_runtime() -> None:
    if openmp.intel_library() is None:
        raise ImportError(f"the baseline runs on Intel OpenMP, from {checks.extra('openmp')}")


def family() -> str:
    """Blocks of 32 in ic are half an AMX tile, so the usual kernel is VNNI there."""
    return candidate_isas()[-1].replace("amx", "vnni")


def _includes(variant: str, change: str) -> bool:
    return VARIANTS.index(variant) >= VARIANTS.index(change)


class Kernels:
    """The variants on `count` random matrices. It loads Intel OpenMP into this process."""

    def __init__(self, ic: int, oc: int, count: int, threads: int) -> None:
        self._ic = ic
        self._oc = oc
        self._count = count
        self._threads = threads
        self._entry_points = (openmp.loaded() or openmp.load_intel()).entry_points()
        self._weights = cache(self._pack)

    def _pack(self, in_panels: bool, huge_pages: bool) -> _core.BaselineWeights:
        weights = _core.BaselineWeights(self._oc, self._ic, self._count, in_panels, huge_pages)
        for index, (integers, scale) in enumerate(timing.random_weights(self._ic, self._oc, self._count)):
            weights.set(index, integers, scale)
        return weights

    def calls(self, variant: str, knobs: Knobs) -> list[timing.Call]:
        """A call for each matrix. Only the balanced split follows the knobs."""
        weights = self._weights(_includes(variant, "layout"), _includes(variant, "huge pages"))
        split = knobs if _includes(variant, "balanced split") else None
        kernel = _core.Baseline(weights, family(), self._entry_points, self._threads, split)
        return [partial(kernel.run, index, self._oc) for index in range(self._count)]


def serve(ic: int, oc: int, count: int, cpus: list[int]) -> None:
    """What the baseline's process runs."""
    os.sched_setaffinity(0, cpus)
    kernels = Kernels(ic, oc, count, threads=len(cpus))
    rotation = timing.Rotation()

    @cache
    def timer_for(request: str) -> timing.Timer:
        variant, mb, knobs = json.loads(request)
        calls = kernels.calls(variant, Knobs(**knobs))
        return timing.warmed(rotation.timer(calls, timing.random_rows(mb, ic)))

    rival.serve(lambda request: timer_for(request)())


def _environment() -> dict[str, str]:
    """Ours, with the same OpenMP settings on every machine."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "KMP_"))}
    return inherited | {"OMP_PROC_BIND": "close", "OMP_PLACES": "threads", "OPENBLAS_NUM_THREADS": "1"}


@contextmanager
def process(ic: int, oc: int, team: Team) -> Iterator[TimerMaker]:
    """Starts the baseline for one matrix, on the team's CPUs."""
    arguments = ic, oc, timing.cold_count(ic * oc, team), team.cpus
    program = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import serve; serve{arguments!r}"
    with rival.process("the baseline", [sys.executable, "-c", program], _environment()) as turn:

        def timer(variant: str, mb: int) -> timing.Timer:
            knobs = timing.knobs_for(planner_of(team).table(ic, oc, "int8"), mb)
            request = json.dumps([variant, mb, asdict(knobs)])
            turn(request)  # builds its weights
            return partial(turn, request)

        yield timer
