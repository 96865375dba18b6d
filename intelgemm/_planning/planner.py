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
    return next((bound for bound in MB_BOUNDS if mb <= bound), MB_BOUNDS[-1])


def _row_block(machine: Machine, isa: str, rows: int, ic: int) -> tuple[int, int]:
    """The rows that pass over the weights together, and the span of their inputs that stays in L2.

    Each block reads all the weights, so it must have well over the rows at which memory keeps up.
    """
    fewest, fitting = 256 if isa == "amx" else 64, machine.l2_bytes // 2 // ic // 32 * 32
    if fitting >= min(fewest, max(rows, 32)):
        return min(fitting, KNOBS["block_rows"][-1]), 0
    return fewest, max(machine.l2_bytes // 4 // fewest // 256 * 256, 256)


def _kernel_knobs(machine: Machine, isa: str, rows: int, ic: int, oc: int, form: Form) -> Knobs:
    """The knobs that do not depend on the split."""
    if chosen := streaming.choose(machine, isa, rows, ic, oc, form):
        panels, fold, hint, distance = chosen
        depth = 0
    else:  # a block of weights takes about half of L1
        depth = 256 if isa == "avx2" or (rows <= 32 and ic > 384) else 384
        panels, depth = (2, 1024) if isa == "amx" else (4, depth)
        hint, distance, fold = "l2", 0, 1
        grain, depth = form.native.cut_inputs, depth if form == INT8 else 512
        depth = grain * ceil(ic / grain / ceil(ic / depth))
    block_rows, span = _row_block(machine, isa, rows, ic)
    bytes_per_ns = 1e-3 / machine.costs.us_per_byte(machine.node_ends[-1], machine.node_ends)
    ridge_rows = min(max(round(machine.costs.products(isa, form) / bytes_per_ns), 1), KNOBS["ridge_rows"][-1])
    alone = {"threads": 1, "chunks": 1, "split_ic": False, "share_rows": False}
    reading = {"panels": panels, "fold": fold, "hint": hint, "distance": distance}
    blocks = {"depth": depth, "span": span if depth else 0, "block_rows": block_rows}
    return Knobs(isa=isa, ridge_rows=ridge_rows, stream_bytes=machine.llc_bytes, **alone, **reading, **blocks)


def _chunks(work: float) -> int:
    """Halving down to the smallest chunk. A long share can afford two chunks for each halving."""
    levels = max(int(work / _SMALLEST_CHUNK).bit_length(), 1)
    return levels if levels < 6 else min(2 * levels - 1, int(KNOBS["chunks"][-1]))


def _thread_counts(machine: Machine, oc: int, split_ic: bool) -> list[int]:
    """On several nodes, at most two threads share a panel. More would queue for its lock."""
    most = machine.node_ends[-1]
    if split_ic and len(machine.node_ends) > 1:
        most = min(most, 2 * ceil(oc / PANEL_WIDTH))
    return sorted({min(1 << power, most) for power in range(most.bit_length() + 1)})


def candidates(machine: Machine, mb: int, planes: int, ic: int, oc: int, form: Form) -> Iterator[Knobs]:
    rows = mb * planes
    decode = rows <= MAX_DECODE_ROWS
    splits = sorted((count, split) for split in (False, True) for count in _thread_counts(machine, oc, split))
    for isa in machine.isas:
        base = _kernel_knobs(machine, isa, rows, ic, oc, form)
        for (threads, split_ic), share_rows in product(splits, (False, True)):
            if split_ic and not (rows <= MAX_SPLIT_ROWS and threads > 1 and ic >= 2 * form.native.cut_inputs):
                continue
            if not (share_rows or decode):
                continue
            work = ic * oc * max(rows / base.ridge_rows, 1) / threads
            chunks = _chunks(work) if threads > 1 else 1
            knobs = replace(base, threads=threads, chunks=chunks, split_ic=split_ic, share_rows=share_rows)
            if split_ic and knobs.depth and ic * oc < _SMALLEST_SHARE_OF_BUNDLES * threads:
                knobs = replace(knobs, panels=2)
            yield knobs
            # With few panels for each thread, lower blocks of rows make more pieces. On several nodes they
            # also spare each thread most of the rows.
            few = 8 * PANEL_WIDTH * threads * (4 if len(machine.node_ends) > 1 else 1)
            while not (decode or split_ic) and (height := knobs.block_rows) > 32:
                if ceil(rows / height) * oc >= few:
                    break
                yield (knobs := replace(knobs, block_rows=max(height // 64 * 32, 32)))


def choose(machine: Machine, mb: int, planes: int, ic: int, oc: int, form: Form = INT8) -> tuple[Knobs, str]:
    """The best knobs, and the reason for their family."""
    best: dict[str, tuple[float, Knobs]] = {}
    for knobs in candidates(machine, mb, planes, ic, oc, form):
        time = estimate(machine, knobs, mb, planes, ic, oc, form).total
        if knobs.isa not in best or time < best[knobs.isa][0]:
            best[knobs.isa] = time, knobs
    (time, knobs), *others = sorted(best.values(), key=lambda entry: entry[0])
    if not others:
        return knobs, "the best that this CPU runs"
    return knobs, f"{time:.1f} us at mb{mb}, against {others[0][0]:.1f} for {others[0][1].isa}"


def choose_light(machine: Machine) -> LightKnobs:
    """A further thread pays once its share takes as long to read as a stage takes to post."""
    share_bytes = max(round(machine.costs.dispatch_us * machine.costs.core_gbps * 1e3), 1)
    return LightKnobs(machine.isas[0], machine.node_ends[-1], share_bytes)
