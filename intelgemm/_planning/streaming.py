"""How a thread reads its share at decode sizes. docs/performance.md gives the evidence."""

from typing import NamedTuple

from intelgemm._core import BUNDLE_PANELS, FAMILIES, PANEL_WIDTH
from intelgemm._planning.costs import Machine
from intelgemm._planning.plan import INT8, Form

SHORTEST_FOLDED_IC = 1024  # below it, a panel's parts are too short to be streams
_ZEN_5 = 26  # its CPU family
_SAPPHIRE_RAPIDS = 143  # its CPU model


class Streaming(NamedTuple):
    panels: int
    fold: int
    hint: str
    distance: int


def _many_streams(machine: Machine, isa: str, rows: int, ic: int, oc: int) -> Streaming:
    """A share of few panels takes few at a time, since other threads take over work only in whole steps."""
    share = oc / PANEL_WIDTH / machine.node_ends[-1]
    # The prefetched lines should fill under half of L1, which is 48 KB, or 32 KB where L2 is at most 1 MB.
    in_flight = 20 << 10 if machine.l2_bytes > 1 << 20 else 12 << 10
    fold = 12 if ic >= SHORTEST_FOLDED_IC else 1  # no power of two, so that parts cross pages in turn
    if ic >= 4 * SHORTEST_FOLDED_IC:
        if share >= 12 and FAMILIES[isa].panels_in_registers(rows) == BUNDLE_PANELS:
            return Streaming(4, 16, "l1", in_flight // 16)
        return Streaming(1, fold, "l1", 1024)
    if rows > 4:
        return Streaming(8, fold, "l1", 1024)
    return Streaming(16, fold, "l1", in_flight // 16) if share >= 128 else Streaming(8, fold, "l2", 768)


def _is_recent(machine: Machine) -> bool:
    """Whether an Intel core keeps its miss queue full with four streams."""
    return machine.cpu.family > 6 or machine.cpu.model >= _SAPPHIRE_RAPIDS


def _intel_hint(machine: Machine, isa: str) -> str:
    return "both" if _is_recent(machine) and isa != "amx" else "l2"


def _few_streams(machine: Machine, isa: str, rows: int, ic: int) -> Streaming:
    is_amd, fits = machine.cpu.vendor == "AuthenticAMD", FAMILIES[isa].panels_in_registers(rows)
    streams = 2 if fits < 4 or (is_amd and machine.cpu.family >= _ZEN_5) else 4
    hint, distance = ("l1", {4: 384, 2: 1280}[streams]) if is_amd else (_intel_hint(machine, isa), 1024)
    if ic >= SHORTEST_FOLDED_IC:
        return Streaming(streams if streams <= fits else 1, streams, hint, distance)
    if streams <= fits:
        return Streaming(streams, 1, hint, distance)
    return Streaming(streams, 1, "l2", PANEL_WIDTH * (ic + 4))  # they take turns, so fetch a whole turn ahead


def _gains_from_many_streams(machine: Machine) -> bool:
    """They hide latency, at some cost in arithmetic. That is no use to a team that saturates its memory."""
    ends = machine.node_ends
    alone, together = (machine.costs.us_per_byte(threads, ends) for threads in (1, ends[-1]))
    return machine.cpu.vendor == "GenuineIntel" and not _is_recent(machine) and together < 1.5 * alone


def choose(machine: Machine, isa: str, rows: int, ic: int, oc: int, form: Form) -> Streaming | None:
    """None if the rows are too many for one pass."""
    if form != INT8:  # these kernels keep their sums in L1, so any number of streams suits them
        streams, hint = (8, "both") if machine.cpu.vendor == "GenuineIntel" else (4, "l1")
        return Streaming(streams, streams, hint, 1024) if rows <= 8 else None
    if rows <= FAMILIES[isa].streamed_rows and _gains_from_many_streams(machine):
        return _many_streams(machine, isa, rows, ic, oc)
    if FAMILIES[isa].tile_rows < rows <= FAMILIES[isa].streamed_rows and machine.cpu.vendor == "GenuineIntel":
        return Streaming(8, 8 if ic >= SHORTEST_FOLDED_IC else 1, "both", 512)  # one pass beats two
    return _few_streams(machine, isa, rows, ic) if rows <= FAMILIES[isa].tile_rows else None
