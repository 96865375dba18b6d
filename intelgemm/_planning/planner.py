"""Picks the knobs for a shape: the candidate to which the cost model gives the least time."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import ceil

from intelgemm._core import KNOBS, MAX_DECODE_ROWS, MAX_SPLIT_ROWS, PANEL_WIDTH
from intelgemm._planning import streaming
from intelgemm._planning.costs import Machine, estimate
from intelgemm._planning.plan import INT8, Form, Knobs, LightKnobs

# Each plan serves the batches up to its bound, and the last one all that are larger.
MB_BOUNDS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 256, 1024)

_SMALLEST_CHUNK = 24 << 10  # taking over less than this costs more than waiting for it
_SMALLEST_SHARE_OF_BUNDLES = 96 << 10  # a cut across four panels would unbalance a smaller one


def bound_for(mb: int) -> int:
    """The bound of the plan that serves `mb` rows."""
    return next((bound for bound in MB_BOUNDS if mb <= bound), MB_BOUNDS[-1])


def _row_block(machine: Machine, isa: str, rows: int, ic: int) -> tuple[int, int]:
    """The rows that pass over the weights together, and the span of their inputs that stays in L2.

    Each block reads all the weights, so it must have well over the rows at which memory keeps up.
    """
    fewest = 256 if isa == "amx" else 64
    fitting = machine.l2_bytes // 2 // ic // 32 * 32  # whole rows in half of L2
    if fitting >= min(fewest, max(rows, 32)):
        return min(fitting, KNOBS["block_rows"][-1]), 0
    return fewest, max(machine.l2_bytes // 4 // fewest // 256 * 256, 256)


def _depth(machine: Machine, isa: str, rows: int, ic: int, form: Form) -> int:
    """The inputs in a block of weights, which mostly takes about half of L1. They cut ic into even parts."""
    if isa == "avx2" and form == INT8 and machine.cpu.vendor == "AuthenticAMD":
        about = 1024  # L2 keeps up with this arithmetic, and each block has a cost for each row
    elif form.sums_in_floats or (isa == "avx2" and rows <= 32 and not form.is_exact):
        about = 512
    elif isa == "amx":
        about = 1024
    elif form.is_exact or isa == "avx2" or (rows <= 32 and ic > 384):
        about = 256
    else:
        about = 384
    grain = form.native.cut_inputs
    return grain * ceil(ic / grain / ceil(ic / about))


def ridge_rows(machine: Machine, isa: str, form: Form) -> int:
    """The number of rows at which multiplying takes as long as reading the weights."""
    bytes_per_ns = 1e-3 / machine.costs.us_per_byte(machine.node_ends[-1], machine.node_ends)
    rows = round(machine.products(isa, form) / bytes_per_ns)
    return min(max(rows, 1), int(KNOBS["ridge_rows"][-1]))


def _kernel_knobs(machine: Machine, isa: str, rows: int, ic: int, oc: int, form: Form) -> Knobs:
    """The knobs for one thread. Those of the kernel do not depend on how the work is split."""
    block_rows, span = _row_block(machine, isa, rows, ic)
    reading = streaming.choose(machine, isa, rows, ic, oc, form)
    if reading is None:
        reading = streaming.Streaming(panels=2 if isa == "amx" else 4, fold=1, hint="l2", distance=0)
        depth = _depth(machine, isa, rows, ic, form)
    else:  # whole panels stream past whole rows
        depth = 0
        span = 0
    return Knobs(
        isa=isa,
        threads=1,
        chunks=1,
        split_ic=False,
        share_rows=False,
        panels=reading.panels,
        fold=reading.fold,
        hint=reading.hint,
        distance=reading.distance,
        depth=depth,
        span=span,
        block_rows=block_rows,
        ridge_rows=ridge_rows(machine, isa, form),
        stream_bytes=machine.llc_bytes,
    )


def _chunks(work: float) -> int:
    """The chunks of a share: one for each halving down to the smallest, or two if the share is long."""
    levels = max(int(work / _SMALLEST_CHUNK).bit_length(), 1)
    return levels if levels < 6 else min(2 * levels - 1, int(KNOBS["chunks"][-1]))


def _thread_counts(machine: Machine, oc: int, split_ic: bool) -> list[int]:
    """The numbers of threads to try: the powers of two, and the most that can be used."""
    most = machine.node_ends[-1]
    if split_ic and machine.has_several_nodes:  # over two threads on a panel would queue for its lock
        most = min(most, 2 * ceil(oc / PANEL_WIDTH))
    return sorted({min(1 << power, most) for power in range(most.bit_length() + 1)})


def _with_lower_blocks(machine: Machine, knobs: Knobs, rows: int, oc: int) -> Iterator[Knobs]:
    """Halves the blocks of rows again and again, while each thread has few panels.

    That makes more pieces to share out. On several nodes it also spares each thread most of the rows.
    """
    enough_channels = 8 * PANEL_WIDTH * knobs.threads * (4 if machine.has_several_nodes else 1)
    height = knobs.block_rows
    while height > 32 and ceil(rows / height) * oc < enough_channels:
        height = max(height // 64 * 32, 32)
        yield replace(knobs, block_rows=height)


def _families(machine: Machine, form: Form) -> list[str]:
    """Those that are worth an estimate. Tiles cannot sum in floats, so amx would run the kernel of vnni."""
    if not form.sums_in_floats or machine.isas == ("amx",):
        return list(machine.isas)
    return [isa for isa in machine.isas if isa != "amx"]


def candidates(machine: Machine, mb: int, planes: int, ic: int, oc: int, form: Form) -> Iterator[Knobs]:
    """Every way to run this shape that is worth an estimate. Of two that tie, the earlier is preferred."""
    rows = mb * planes
    is_decode = rows <= MAX_DECODE_ROWS
    can_split = rows <= MAX_SPLIT_ROWS and ic >= 2 * form.native.cut_inputs
    splits = [(threads, False) for threads in _thread_counts(machine, oc, split_ic=False)]
    if can_split:
        splits += [(threads, True) for threads in _thread_counts(machine, oc, split_ic=True) if threads > 1]
    sharings = (False, True) if is_decode else (True,)

    for isa in _families(machine, form):
        base = _kernel_knobs(machine, isa, rows, ic, oc, form)
        for (threads, split_ic), share_rows in product(sorted(splits), sharings):
            work = ic * oc * max(rows / base.ridge_rows, 1) / threads
            chunks = _chunks(work) if threads > 1 else 1
            knobs = replace(base, threads=threads, chunks=chunks, split_ic=split_ic, share_rows=share_rows)
            if split_ic and knobs.depth and ic * oc < _SMALLEST_SHARE_OF_BUNDLES * threads:
                knobs = replace(knobs, panels=2)
            yield knobs
            if not is_decode and not split_ic:
                yield from _with_lower_blocks(machine, knobs, rows, oc)


def choose(machine: Machine, mb: int, planes: int, ic: int, oc: int, form: Form = INT8) -> tuple[Knobs, str]:
    """The best knobs, and the reason for their family."""
    best_by_isa: dict[str, tuple[float, Knobs]] = {}
    for knobs in candidates(machine, mb, planes, ic, oc, form):
        us = estimate(machine, knobs, mb, planes, ic, oc, form).total
        if knobs.isa not in best_by_isa or us < best_by_isa[knobs.isa][0]:
            best_by_isa[knobs.isa] = us, knobs
    (us, knobs), *others = sorted(best_by_isa.values(), key=lambda entry: entry[0])
    if not others:
        return knobs, "the best that this CPU runs"
    rival_us, rival = others[0]
    return knobs, f"{us:.1f} us at mb{mb}, against {rival_us:.1f} for {rival.isa}"


def choose_light(machine: Machine) -> LightKnobs:
    """The knobs for a decoder's stages between the multiplies."""
    # A further thread pays once its share takes as long to read as a stage takes to post.
    share_bytes = max(round(machine.costs.dispatch_us * machine.costs.core_gbps * 1e3), 1)
    return LightKnobs(machine.fastest_isa, machine.node_ends[-1], share_bytes)
