"""The usual kernel, in a process of its own, since its idle threads spin for 200 ms."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache, partial
from typing import Any

from intelgemm import _core
from intelgemm._base import checks
from intelgemm._bench import rival, timing
from intelgemm._layers.team import Team, planner_of
from intelgemm._machine import openmp
from intelgemm._machine.cpu import candidate_isas
from intelgemm._planning.plan import Knobs

# The first rungs of the ladder: whether each has our layout, huge pages, and our split.
VARIANTS = ["baseline", "layout", "huge pages", "balanced split"]


def require_runtime() -> None:
    if openmp.intel_library() is None:
        raise ImportError(f"the baseline runs on Intel OpenMP, from {checks.extra('openmp')}")


def family() -> str:
    """Blocks of 32 in ic are half an AMX tile, so the usual kernel is VNNI there."""
    return candidate_isas()[-1].replace("amx", "vnni")


def calls(ic: int, oc: int, count: int, threads: int) -> Callable[[str, Knobs], list[Callable[..., Any]]]:
    """For a variant, a call for each of `count` matrices. It loads Intel OpenMP into this process."""
    entry_points = (openmp.loaded() or openmp.load_intel()).entry_points()

    @cache
    def stored(in_panels: bool, huge_pages: bool) -> _core.BaselineWeights:
        weights = _core.BaselineWeights(oc, ic, count, in_panels, huge_pages)
        for index, matrix in enumerate(timing.random_weights(ic, oc, count)):
            weights.set(index, *matrix)
        return weights

    def of(variant: str, knobs: Knobs) -> list[Callable[..., Any]]:
        in_panels, huge_pages, balanced = (VARIANTS.index(variant) >= rung for rung in (1, 2, 3))
        weights = stored(in_panels, huge_pages)
        kernel = _core.Baseline(weights, family(), entry_points, threads, knobs if balanced else None)
        return [partial(kernel.run, index, oc) for index in range(count)]

    return of


def serve(ic: int, oc: int, count: int, cpus: list[int]) -> None:
    os.sched_setaffinity(0, cpus)
    of, turns = calls(ic, oc, count, len(cpus)), timing.shared_rotation()

    @cache
    def timer(request: str) -> timing.Timer:
        variant, mb, knobs = json.loads(request)
        own = turns(of(variant, Knobs(**knobs)))
        return timing.warmed(timing.call_timer(own, timing.random_rows(mb, ic)))

    rival.serve(lambda request: timer(request)())


@contextmanager
def process(ic: int, oc: int, team: Team) -> Iterator[Callable[[str, int], timing.Timer]]:
    """Gives a timer for a variant and an mb, on the team's CPUs."""
    ours = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "KMP_"))}
    environment = ours | {"OMP_PROC_BIND": "close", "OMP_PLACES": "threads", "OPENBLAS_NUM_THREADS": "1"}
    arguments = ic, oc, timing.cold_count(ic * oc, team), team.cpus
    program = f"import sys; sys.path[:] = {sys.path!r}; import {__name__} as own; own.serve{arguments!r}"
    with rival.process("the baseline", [sys.executable, "-c", program], environment) as turn:

        def timer(variant: str, mb: int) -> timing.Timer:
            knobs = planner_of(team).table(ic, oc, "int8").plan(mb)._knobs
            turn(request := json.dumps([variant, mb, asdict(knobs)]))  # builds its weights
            return partial(turn, request)

        yield timer
