"""How a thread reads its share at decode sizes. docs/performance.md gives the evidence."""

from typing import NamedTuple

from intelgemm._costs import PANEL, Machine

# The rows that a family takes in one pass over the weights: as up to four streams, and as more.
_ONE_PASS_ROWS = {"amx": 16, "vnni": 6, "avx512": 6, "avx2": 5, "portable": 1}
_STREAMED_ROWS = {"amx": 0, "vnni": 8, "avx512": 8, "avx2": 4, "portable": 0}
SHORTEST_FOLDED_IC = 1024  # below it, a panel's parts are too short to be streams
_ZEN_5 = 26  # its CPU family


class Streaming(NamedTuple):
    panels: int
    fold: int
    hint: str
    distance: int


def _panels_in_registers(isa: str, rows: int) -> int:
    if isa == "avx2":
        return {1: 4, 2: 2}.get(rows, 1)
    return 4 if rows <= _ONE_PASS_ROWS[isa] else 1


def _many_streams(machine: Machine, isa: str, rows: int, ic: int, oc: int) -> Streaming:
    """Others take over a share in whole steps, so a share of few panels gets narrow ones."""
    share = oc / PANEL / machine.group_ends[-1]
    # All that is on its way should take under half of L1: 48 KB, or 32 where L2 is 1 MB or less.
    in_flight = 20 << 10 if machine.l2_bytes > 1 << 20 else 12 << 10
    fold = 12 if ic >= SHORTEST_FOLDED_IC else 1  # no power of two, so that parts cross pages in turn
    if ic >= 4 * SHORTEST_FOLDED_IC:
        if share >= 12 and _panels_in_registers(isa, rows) == 4:
            return Streaming(4, 16, "l1", in_flight // 16)
        return Streaming(1, fold, "l1", 1024)
    if rows > 4:
        return Streaming(8, fold, "l1", 1024)
    return Streaming(16, fold, "l1", in_flight // 16) if share >= 128 else Streaming(8, fold, "l2", 768)


def _few_streams(machine: Machine, isa: str, rows: int, ic: int) -> Streaming:
    is_amd, fits = machine.cpu.vendor == "AuthenticAMD", _panels_in_registers(isa, rows)
    streams = 2 if fits < 4 or (is_amd and machine.cpu.family >= _ZEN_5) else 4
    hint, distance = ("l1", {4: 384, 2: 1280}[streams]) if is_amd else ("l2", 1024)
    if ic >= SHORTEST_FOLDED_IC:
        return Streaming(streams if streams <= fits else 1, streams, hint, distance)
    if streams <= fits:
        return Streaming(streams, 1, hint, distance)
    return Streaming(streams, 1, "l2", PANEL * (ic + 4))  # they take turns, so fetch a whole turn ahead


def _gains_from_many_streams(machine: Machine) -> bool:
    """They hide latency, at some cost in arithmetic. That is no use to a team that saturates its memory."""
    alone, together = (
        machine.costs.us_per_byte(threads, machine.group_ends) for threads in (1, machine.group_ends[-1])
    )
    return machine.cpu.vendor == "GenuineIntel" and together < 1.5 * alone


def choose(machine: Machine, isa: str, rows: int, ic: int, oc: int) -> Streaming | None:
    """None if the rows are too many for one pass."""
    if rows <= _STREAMED_ROWS[isa] and _gains_from_many_streams(machine):
        return _many_streams(machine, isa, rows, ic, oc)
    return _few_streams(machine, isa, rows, ic) if rows <= _ONE_PASS_ROWS[isa] else None
