"""The cycles that a trace of instructions takes on a Xeon's core, by published timings.

Those of the tiles are from chapter 20 of Intel's Optimization Reference Manual. What a tile loads with
the streaming hint comes from L2, and all else from L1. Only tiles have dependencies here: the rest is taken
to have enough independent work.
"""

import re
from collections import Counter, defaultdict, deque
from itertools import pairwise
from typing import NamedTuple

from tracing import Instruction

_WIDTH = 6  # instructions that start in a cycle
_WINDOW = 512  # that may be in flight
_MISPREDICTION = 20
_TILE_ROWS = 16


class _Cost(NamedTuple):
    unit: str
    cycles: float  # for which it holds the unit
    latency: float
    slots: int = 1  # in the window


_TILE_COSTS = {
    "tileloadd": _Cost("tile load", 8, 45, _TILE_ROWS),
    "tileloaddt1": _Cost("tile load", 1024 / 48, 48, _TILE_ROWS),  # L2 gives 48 bytes a cycle
    "tilestored": _Cost("store", 16, 45, _TILE_ROWS),
    "tilezero": _Cost("scalar", 1, 16),
    "tdpbsud": _Cost("tile multiply", 16, 52),
    "tdpbusd": _Cost("tile multiply", 16, 52),
}


def _cost_of(instruction: Instruction) -> _Cost:
    name = instruction.name
    if name in _TILE_COSTS:
        return _TILE_COSTS[name]
    if not re.search("%[xyz]mm", instruction.operands):
        return _Cost("scalar", 1 / 5, 1)
    if re.match("vmov|vp?broadcast", name) and "(" in instruction.operands:
        is_store = instruction.operands.endswith(")")
        return _Cost("store", 1, 1) if is_store else _Cost("load", 1 / 2, 8)
    return _Cost("vector", 16 if name.startswith("vdiv") else 1 / 2, 4)


def _mispredicted(trace: list[Instruction]) -> set[int]:
    """The places where a branch did not go the way that it mostly goes after such a run of one way."""
    runs = defaultdict(int)  # of each branch: how often it has been taken in a row, or -1
    outcomes = {}
    for place, (branch, following) in enumerate(pairwise(trace)):
        if branch.name.startswith("j") and branch.name != "jmp":
            is_taken = following.address != branch.address + branch.size
            run = runs[branch.address]
            outcomes[place] = (branch.address, run), is_taken
            runs[branch.address] = max(run, 0) + 1 if is_taken else -1
    counts = Counter(outcomes.values())
    return {
        place
        for place, (context, is_taken) in outcomes.items()
        if (counts[context, is_taken], is_taken) < (counts[context, not is_taken], not is_taken)
    }


class _Tiles:
    """When each register may next be used. They are not renamed, so a write waits for the earlier reads."""

    def __init__(self) -> None:
        self._written = defaultdict(float)
        self._read = defaultdict(float)
        self._summed = defaultdict(float)  # a multiply may start on sums that the one before still writes

    def ready(self, name: str, tiles: list[str]) -> float:
        if name.startswith("tdp"):
            *operands, sums = tiles
            return max(self._summed[sums], *(self._written[tile] for tile in operands))
        return self._written[tiles[0]] if name == "tilestored" else self._read[tiles[0]]

    def use(self, name: str, tiles: list[str], start: float, cost: _Cost) -> None:
        for tile in tiles:
            self._read[tile] = start + cost.cycles
        if name != "tilestored":
            self._written[tiles[-1]] = start + cost.latency
            self._summed[tiles[-1]] = start + (cost.cycles if name.startswith("tdp") else cost.latency)


def cycles(trace: list[Instruction]) -> float:
    """For one call among many that follow each other."""
    mispredicted = _mispredicted(trace)
    costs = list(map(_cost_of, trace))
    tiles = _Tiles()
    free = defaultdict(float)  # by unit
    retired = deque([0.0] * _WINDOW, _WINDOW)
    now = 0.0
    ends = []
    for _ in range(2):
        for place, (instruction, cost) in enumerate(zip(trace, costs, strict=True)):
            now = max(now + cost.slots / _WIDTH, retired[cost.slots - 1])
            used = re.findall(r"tmm\d", instruction.operands)
            start = max(now, free[cost.unit], tiles.ready(instruction.name, used) if used else 0)
            free[cost.unit] = start + cost.cycles
            if used:
                tiles.use(instruction.name, used, start, cost)
            retired.extend([max(retired[-1], start + cost.latency)] * cost.slots)
            if place in mispredicted:
                now += _MISPREDICTION
        ends.append(retired[-1])
    return ends[1] - ends[0]
