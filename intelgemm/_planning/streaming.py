"""How a thread reads its share at decode sizes. docs/performance.md gives the evidence."""

from typing import NamedTuple

from intelgemm._core import BUNDLE_PANELS, FAMILIES, PANEL_WIDTH
from intelgemm._planning.costs import Machine
from intelgemm._planning.plan import INT8, Form

SHORTEST_FOLDED_IC = 1024  # below it, a panel's parts are too short to be streams
_ZEN_5 = 26  # its CPU family
_SAPPHIRE_RAPIDS = 143  # its CPU model


class Streaming(NamedTuple):
    """The knobs that say which weights a thread reads side by side, and how it prefetches them."""

    panels: int
    fold: int
    hint: str
    distance: int


def _many_streams(machine: Machine, isa: str, rows: int, ic: int, oc: int) -> Streaming:
    """Reads 8 to 16 streams, for a core that needs so many to hide the latency of memory."""
    # A share of few panels takes few at a time, since other threads take over work only in whole steps.
    share_panels = oc / PANEL_WIDTH / machine.node_ends[-1]
    # The prefetched lines should fill under half of L1, which is 48 KB, or 32 KB where L2 is at most 1 MB.
    in_flight = 20 << 10 if machine.l2_bytes > 1 << 20 else 12 << 10
    fold = 12 if ic >= SHORTEST_FOLDED_IC else 1  # no power of two, so that parts cross pages in turn
    if ic >= 4 * SHORTEST_FOLDED_IC:
        if share_panels >= 12 and FAMILIES[isa].panels_in_registers(rows) == BUNDLE_PANELS:
            return Streaming(panels=4, fold=16, hint="l1", distance=in_flight // 16)
        return Streaming(panels=1, fold=fold, hint="l1", distance=1024)
    if rows > 4:
        return Streaming(panels=8, fold=fold, hint="l1", distance=1024)
    if share_panels >= 128:
        return Streaming(panels=16, fold=fold, hint="l1", distance=in_flight // 16)
    return Streaming(panels=8, fold=fold, hint="l2", distance=768)


def _is_intel(machine: Machine) -> bool:
    return machine.cpu.vendor == "GenuineIntel"


def _is_zen_5(machine: Machine) -> bool:
    """Later cores are taken to be alike."""
    return machine.cpu.vendor == "AuthenticAMD" and machine.cpu.family >= _ZEN_5


def _is_recent(machine: Machine) -> bool:
    """Whether an Intel core keeps its miss queue full with four streams."""
    return machine.cpu.family > 6 or machine.cpu.model >= _SAPPHIRE_RAPIDS


def _arranged(streams: int, hint: str, distance: int, isa: str, rows: int, ic: int) -> Streaming:
    """Makes so many streams of int8, from panels or from parts of one."""
    fits = streams <= FAMILIES[isa].panels_in_registers(rows)
    if ic >= SHORTEST_FOLDED_IC:
        return Streaming(panels=streams if fits else 1, fold=streams, hint=hint, distance=distance)
    if fits:
        return Streaming(panels=streams, fold=1, hint=hint, distance=distance)
    # The panels take turns, so it fetches a whole turn ahead.
    return Streaming(panels=streams, fold=1, hint="l2", distance=PANEL_WIDTH * (ic + 4))


def _few_streams(machine: Machine, isa: str, rows: int, ic: int) -> Streaming:
    """Reads two or four streams."""
    streams = 2 if FAMILIES[isa].panels_in_registers(rows) < 4 else 4
    if machine.cpu.vendor == "AuthenticAMD":
        hint = "l1"
        distance = 384 if streams == 4 else 1280
    else:
        hint = "both" if _is_recent(machine) and isa != "amx" else "l2"
        distance = 1024
    return _arranged(streams, hint, distance, isa, rows, ic)


def _in_steps(machine: Machine) -> Streaming:
    """For levels and exact groups. Their kernels read about 4 KB of a stream at once, so they fetch far."""
    hint = "l1"
    if _is_intel(machine):
        hint = "both" if _is_recent(machine) else "l2"
    return Streaming(panels=4, fold=4, hint=hint, distance=3328)


def _with_groups(machine: Machine) -> Streaming:
    """The kernels for groups keep their sums in L1, so any number of streams suits them."""
    if _is_intel(machine):
        return Streaming(panels=8, fold=8, hint="both", distance=1024)
    return Streaming(panels=4, fold=4, hint="l1", distance=1024)


def _gains_from_many_streams(machine: Machine) -> bool:
    """Whether hiding latency is worth some arithmetic. It is not for a team that saturates its memory."""
    alone = machine.costs.us_per_byte(1, machine.node_ends)
    together = machine.costs.us_per_byte(machine.node_ends[-1], machine.node_ends)
    return _is_intel(machine) and not _is_recent(machine) and together < 1.5 * alone


def _gains_from_wide_steps(machine: Machine, isa: str, rows: int, ic: int, oc: int) -> bool:
    """With two or three rows, AVX2's registers hold the sums of too few streams. Eight keep theirs in L1."""
    if machine.cpu.vendor != "AuthenticAMD" or isa != "avx2":
        return False
    is_large = ic >= 512 and oc / PANEL_WIDTH / machine.node_ends[-1] >= 32
    return rows == 2 or (rows == 3 and is_large)


def _on_zen_5(isa: str, rows: int, ic: int, form: Form) -> Streaming:
    """It is fastest on one or two streams that it fetches far ahead."""
    if form == INT8:
        return _arranged(2, "l1", 2560, isa, rows, ic)
    if ic >= SHORTEST_FOLDED_IC and not form.sums_in_floats:
        return Streaming(panels=1, fold=1, hint="l1", distance=8192)
    return Streaming(panels=2, fold=2, hint="l1", distance=6144)


def _most_rows(isa: str, form: Form) -> int:
    """The most rows that the kernel takes in one pass over the weights."""
    limits = FAMILIES[isa]
    if form.sums_in_floats:
        return 8
    return max(limits.streamed_rows, limits.tile_rows) if form == INT8 else limits.streamed_rows


def choose(machine: Machine, isa: str, rows: int, ic: int, oc: int, form: Form) -> Streaming | None:
    """How to stream the weights past the rows, or None if the rows are too many for one pass."""
    limits = FAMILIES[isa]
    if rows > _most_rows(isa, form):
        return None
    if form == INT8 and _gains_from_wide_steps(machine, isa, rows, ic, oc):
        return Streaming(panels=8, fold=8 if ic >= SHORTEST_FOLDED_IC else 1, hint="l1", distance=320)
    if _is_zen_5(machine):
        return _on_zen_5(isa, rows, ic, form)
    if form.sums_in_floats:
        return _with_groups(machine)
    if form != INT8:
        return _in_steps(machine)
    if rows <= limits.streamed_rows and _gains_from_many_streams(machine):
        return _many_streams(machine, isa, rows, ic, oc)
    if rows <= limits.tile_rows:
        return _few_streams(machine, isa, rows, ic)
    if _is_intel(machine):  # one pass beats two
        return Streaming(panels=8, fold=8 if ic >= SHORTEST_FOLDED_IC else 1, hint="both", distance=512)
    return None
