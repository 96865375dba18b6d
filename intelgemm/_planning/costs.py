"""The cost model: a few constants, and the time that they give a plan."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import ceil
from typing import NamedTuple

from intelgemm._core import AMX_ROWS, BUNDLE_PANELS, MAX_DECODE_ROWS, PANEL_WIDTH
from intelgemm._machine.cpu import Cpu
from intelgemm._planning.plan import INT8, Estimate, Form, Knobs

# One sub-NUMA cluster of a Xeon 6980P.
CLUSTER_CORES = 43
CLUSTER_GBPS = 233.0
_TILE_SETUP_US = 0.15  # loading a tile configuration and putting the old one back, 200 cycles each
REGION_US = 2.0  # starting and ending an OpenMP region


class Slowing(NamedTuple):
    """What a format costs a family, beside int8."""

    rate: float  # the part of the family's rate that is left
    unpacking_rows: float  # unpacking the weights takes as long as this many rows at that rate


def kind_of(form: Form) -> str:
    """Formats of one kind cost about the same."""
    if form.group_size:
        return "exact groups" if form.is_exact else "groups"
    return "levels" if form.has_levels else "int8"


def _assumed_slowing(isa: str, form: Form) -> Slowing:
    """Those of amx are counted from its instructions. With groups, it multiplies two bytes of each weight."""
    if form == INT8:
        return Slowing(rate=1, unpacking_rows=0)
    if isa == "amx":
        return Slowing(rate=1 if form.has_levels else 0.5, unpacking_rows=20)
    if form.has_levels:
        return Slowing(rate=1, unpacking_rows=2)
    return Slowing(rate=0.7 if "vnni" in isa else 0.8, unpacking_rows=2)


def paid_rows(isa: str, rows: float) -> float:
    return ceil(rows / AMX_ROWS) * AMX_ROWS if isa == "amx" else rows


@dataclass(frozen=True)
class Rates:
    """One core's speed with one kernel family, in things per nanosecond."""

    products: float
    quantized: float
    outputs: float


# vnni and avx512 are measured on Ice Lake, avxvnni on Emerald Rapids, and avx2 and portable on Zen 3.
# amx shares all but its multiply with vnni. That is a guess at half of the peak, as tile loads set the pace.
DEFAULT_RATES = {
    "amx": Rates(products=1300.0, quantized=7.3, outputs=3.0),
    "vnni": Rates(products=240.0, quantized=7.3, outputs=3.0),
    "avxvnni": Rates(products=120.0, quantized=7.0, outputs=3.0),
    "avx512": Rates(products=57.0, quantized=3.1, outputs=1.1),
    "avx2": Rates(products=80.0, quantized=7.0, outputs=3.0),
    "portable": Rates(products=14.0, quantized=1.5, outputs=1.0),
}


@dataclass(frozen=True)
class Costs:
    """A machine's constants. The defaults stand for a Xeon 6980P, and `intelgemm tune` measures them."""

    core_gbps: float = 14.0  # one thread alone
    team_gbps: float | None = None  # all the team's threads together
    call_us: float = 0.5  # from Python to the first byte, on one thread
    dispatch_us: float = 0.7  # posting a stage and seeing it end: about three trips between cores
    thread_us: float = 0.0125  # so that 32 cores take 1.1 us, and 96 take 1.9, as published for a 6975P-C
    reduce_us: float = 0.3  # adding up the partial sums of a split panel
    rates: dict[str, Rates] = field(default_factory=DEFAULT_RATES.copy)

    def stage_us(self, threads: int) -> float:
        """The time to post a stage to so many threads, and to see it end."""
        if threads <= 1:
            return 0.0
        return self.dispatch_us + threads * self.thread_us

    def us_per_byte(self, threads: int, node_ends: tuple[int, ...]) -> float:
        """The time that each of so many threads takes to read a byte. More of them make memory slower."""
        team = node_ends[-1]
        alone = 1 / self.core_gbps
        if self.team_gbps:
            together = team / self.team_gbps
        else:
            crowding = (team / len(node_ends) - 1) / (CLUSTER_CORES - 1)
            together = alone + (CLUSTER_CORES / CLUSTER_GBPS - alone) * crowding
        return (alone + (together - alone) * (threads - 1) / max(team - 1, 1)) / 1e3


@dataclass(frozen=True)
class Machine:
    """All that the planner knows."""

    cpu: Cpu
    isas: tuple[str, ...]
    node_ends: tuple[int, ...]
    l2_bytes: int
    llc_bytes: int
    costs: Costs
    borrowed: bool = False  # the threads are OpenMP's
    slowings: Mapping[tuple[str, str], Slowing] = field(default_factory=dict)  # timed, by family and kind

    @property
    def has_several_nodes(self) -> bool:
        return len(self.node_ends) > 1

    def _slowing(self, isa: str, form: Form) -> Slowing:
        return self.slowings.get((isa, kind_of(form))) or _assumed_slowing(isa, form)

    def products(self, isa: str, form: Form) -> float:
        """One core's products per nanosecond, with weights of this format."""
        if isa == "amx" and form.sums_in_floats:  # it runs the kernel of vnni
            isa = "vnni"
        return self.costs.rates[isa].products * self._slowing(isa, form).rate

    def ns_a_weight(self, isa: str, form: Form, rows: float) -> float:
        """The time that one core takes to multiply a weight by so many rows."""
        return (paid_rows(isa, rows) + self._slowing(isa, form).unpacking_rows) / self.products(isa, form)

    @property
    def fastest_isa(self) -> str:
        """For a tile of rows and int8 weights, as attention has them."""
        return min(self.isas, key=lambda isa: self.ns_a_weight(isa, INT8, AMX_ROWS))


# One sub-NUMA cluster.
TARGET = Machine(
    cpu=Cpu(name="Xeon 6980P", vendor="GenuineIntel", family=6, model=173),
    isas=("amx", "vnni"),
    node_ends=(CLUSTER_CORES,),
    l2_bytes=2 << 20,
    llc_bytes=168 << 20,
    costs=Costs(),
)

_FLOAT_BYTES = 4
_CACHE_TO_MEMORY_SPEED = 4  # assumed, for rows that come from another core of the same node


class _Share(NamedTuple):
    """The work of the busiest thread."""

    blocks: int  # of rows, in the whole batch
    rows: float  # in a block, counting each plane
    panels: float  # of the mean thread, counted once for each block
    cut_panels: int  # that are cut together, where ic is split
    weights: float


def _largest_share(knobs: Knobs, mb: int, planes: int, ic: int, oc: int, form: Form) -> _Share:
    blocks = max(ceil(mb / (knobs.block_rows // planes)), 1)
    panels = blocks * ceil(oc / PANEL_WIDTH) / knobs.threads
    cut_panels = min(knobs.panels, BUNDLE_PANELS) if knobs.depth and knobs.split_ic else 1
    # A cut snaps to the nearest place where one may lie, so allow half a step more.
    snapped_inputs = cut_panels * form.native.cut_inputs / 2
    inputs = panels * ic + snapped_inputs if knobs.split_ic else ceil(panels) * ic
    rows = mb * planes / blocks
    return _Share(
        blocks=blocks, rows=rows, panels=panels, cut_panels=cut_panels, weights=PANEL_WIDTH * inputs
    )


def _prepare_us(machine: Machine, knobs: Knobs, share: _Share, mb: int, planes: int, ic: int) -> float:
    """The time that a thread takes to quantize rows, and to fetch them from other cores' caches."""
    nodes = len(machine.node_ends)
    has_own_stage = share.rows > MAX_DECODE_ROWS
    copies = 1 if has_own_stage else nodes
    quantized_rows = ceil(mb * copies / knobs.threads) if knobs.share_rows else mb
    quantize_us = quantized_rows * planes * ic / machine.costs.rates[knobs.isa].quantized / 1e3
    if knobs.threads == 1:
        return quantize_us
    if not knobs.share_rows:  # they come as two-byte floats
        bytes_per_input = 2 / planes
    elif knobs.split_ic:  # as int8, and only the inputs of its share
        bytes_per_input = min(share.panels / share.cut_panels, 1)
    else:
        bytes_per_input = 1
    fetched = share.rows * ic * bytes_per_input
    if has_own_stage and nodes > 1:
        # A node has few panels of each block, so a share may run on into another block's rows.
        panels_of_a_block = share.panels * knobs.threads / share.blocks / nodes
        fetched *= 1 + max(share.panels - 1, 0) / max(panels_of_a_block, 1)
        fetched += quantized_rows * ic * _FLOAT_BYTES
    # Among several nodes, they come no faster than weights from memory do.
    speedup = 1 if nodes > 1 else _CACHE_TO_MEMORY_SPEED
    return quantize_us + fetched / (1e3 * speedup * machine.costs.core_gbps)


def _setup_us(machine: Machine, knobs: Knobs, share: _Share) -> float:
    """What a stage costs before its work, besides posting it."""
    us = 0.0
    if knobs.isa == "amx":
        us += _TILE_SETUP_US
    if machine.borrowed and knobs.threads > 1:
        us += REGION_US
    if not knobs.share_rows:
        return us
    if share.rows > MAX_DECODE_ROWS:  # the rows have a stage of their own
        return us + machine.costs.stage_us(knobs.threads)
    return us + machine.costs.dispatch_us / 3  # a line tells the node that they are ready


def _multiply_us(machine: Machine, isa: str, share: _Share, ic: int, form: Form) -> float:
    products_ns = share.weights * machine.ns_a_weight(isa, form, share.rows)
    outputs_ns = share.weights / ic * share.rows / machine.costs.rates[isa].outputs
    return (products_ns + outputs_ns) / 1e3


def _memory_us(machine: Machine, threads: int, share: _Share, form: Form) -> float:
    us_per_byte = machine.costs.us_per_byte(threads, machine.node_ends)
    if machine.has_several_nodes:  # the blocks run side by side, so all but one find the weights in the cache
        us_per_byte = max(us_per_byte / share.blocks, machine.costs.us_per_byte(1, machine.node_ends))
    return share.weights * form.native.bytes_per_weight * us_per_byte


def _reduce_us(machine: Machine, share: _Share) -> float:
    """The time to add up the partial sums of split panels."""
    trips = max(share.rows * share.cut_panels / 64, 1)  # they cross between cores about 64 lines to a trip
    # The threads that add to one bundle's sums take turns.
    queue = max(share.cut_panels / share.panels, 1) if machine.has_several_nodes else 1
    return machine.costs.reduce_us * trips * queue


def estimate(
    machine: Machine, knobs: Knobs, mb: int, planes: int, ic: int, oc: int, form: Form = INT8
) -> Estimate:
    """Predicts the time of one call with these knobs, on cold weights."""
    costs = machine.costs
    share = _largest_share(knobs, mb, planes, ic, oc, form)
    prepare_us = _prepare_us(machine, knobs, share, mb, planes, ic)
    setup_us = _setup_us(machine, knobs, share)
    # In a larger team, memory idles while each thread prepares the rows for itself.
    overlaps_memory = knobs.share_rows or knobs.threads <= 2
    if not overlaps_memory:
        setup_us += prepare_us
    return Estimate(
        dispatch=costs.call_us + costs.stage_us(knobs.threads) + setup_us,
        quantize=prepare_us if overlaps_memory else 0.0,
        multiply=_multiply_us(machine, knobs.isa, share, ic, form),
        memory=_memory_us(machine, knobs.threads, share, form),
        reduce=_reduce_us(machine, share) if knobs.split_ic else 0.0,
    )
