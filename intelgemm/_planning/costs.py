"""The cost model: a few constants, and the time that they give a plan."""

from dataclasses import dataclass, field, replace
from math import ceil

from intelgemm._core import AMX_ROWS, BUNDLE_PANELS, MAX_DECODE_ROWS, MAX_REPORTS, PANEL_WIDTH
from intelgemm._machine.cpu import Cpu
from intelgemm._planning.plan import INT8, Estimate, Form, Knobs

CLUSTER_CORES, CLUSTER_GBPS = 43, 233.0
_TILE_SETUP_US = 0.15  # loading a tile configuration and putting the old one back, 200 cycles each
REGION_US = 2.0  # starting and ending an OpenMP region
_UNPACKING_ROWS = 2  # unpacking weights with groups takes about as long as this many rows
# The part of a family's rate that is left with groups. amx's is a guess: its tiles are half empty, and
# are stored after every group.
_WITH_GROUPS = {"amx": 0.18, "vnni": 0.7, "avxvnni": 0.7}


@dataclass(frozen=True)
class Rates:
    """One core's speed with one kernel family, in things per nanosecond."""

    products: float
    quantized: float
    outputs: float


# vnni and avx512 are measured on Ice Lake, avxvnni on Emerald Rapids, and avx2 and portable on Zen 3.
# amx shares all but its multiply with vnni.
DEFAULT_RATES = {
    "amx": Rates(1300.0, 7.3, 3.0),  # a guess at half of the peak: tile loads from L2 set the pace
    "vnni": Rates(240.0, 7.3, 3.0),
    "avxvnni": Rates(120.0, 7.0, 3.0),
    "avx512": Rates(57.0, 3.1, 1.1),
    "avx2": Rates(80.0, 7.0, 3.0),
    "portable": Rates(14.0, 1.5, 1.0),
}


@dataclass(frozen=True)
class Costs:
    """The defaults stand for a Xeon 6980P. `intelgemm tune` measures them."""

    core_gbps: float = 14.0  # one thread alone
    team_gbps: float | None = None  # all the team's threads together
    call_us: float = 0.5  # from Python to the first byte, on one thread
    dispatch_us: float = 0.7  # posting a stage and seeing it end: about three trips between cores
    thread_us: float = 0.005  # one more line for the caller to read
    reduce_us: float = 0.3  # adding up the partial sums of a split panel
    rates: dict[str, Rates] = field(default_factory=DEFAULT_RATES.copy)

    def stage_us(self, threads: int) -> float:
        """In a large team, a few neighbours report through one line, in turn."""
        sharers = ceil(threads / MAX_REPORTS)
        us = self.dispatch_us * (1 + (sharers > 1) / 3) + ceil(threads / sharers) * self.thread_us
        return us if threads > 1 else 0.0

    def products(self, isa: str, form: Form) -> float:
        return self.rates[isa].products * (1 if form == INT8 else _WITH_GROUPS.get(isa, 0.8))

    def us_per_byte(self, threads: int, node_ends: tuple[int, ...]) -> float:
        """For one thread of several. Memory answers more slowly the more of them are asking."""
        team, alone = node_ends[-1], 1 / self.core_gbps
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


# One sub-NUMA cluster.
_XEON = Cpu("Xeon 6980P", "GenuineIntel", 6, 173)
TARGET = Machine(_XEON, ("amx", "vnni"), (CLUSTER_CORES,), 2 << 20, 168 << 20, Costs())


# Reports differ: a core reads 14 or 20 GB/s, and a line takes 200 or 50 ns to change cores.
_FASTER = Costs(core_gbps=20.0, dispatch_us=0.7 / 4, thread_us=0.005 / 4, reduce_us=0.3 / 4)
TARGET_RANGE = TARGET, replace(TARGET, costs=_FASTER)


def estimate(
    machine: Machine, knobs: Knobs, mb: int, planes: int, ic: int, oc: int, form: Form = INT8
) -> Estimate:
    costs, threads, native = machine.costs, knobs.threads, form.native
    rates = costs.rates[knobs.isa]
    blocks = max(ceil(mb / (knobs.block_rows // planes)), 1)
    rows = mb * planes / blocks
    panels = blocks * ceil(oc / PANEL_WIDTH) / threads
    cut_panels = min(knobs.panels, BUNDLE_PANELS) if knobs.depth and knobs.split_ic else 1
    inputs = panels * ic + cut_panels * native.cut_inputs / 2 if knobs.split_ic else ceil(panels) * ic
    share = PANEL_WIDTH * inputs
    paid_rows = ceil(rows / AMX_ROWS) * AMX_ROWS if knobs.isa == "amx" else rows
    paid_rows += _UNPACKING_ROWS * (form != INT8)

    own_rows = ceil(mb * len(machine.node_ends) / threads) if knobs.share_rows else mb
    quantize = own_rows * planes * ic / rates.quantized / 1e3
    # The rows come from another core's cache: as int8 if they are shared, else as two-byte floats.
    fetched = 1 if knobs.share_rows else 2 / planes
    if knobs.share_rows and knobs.split_ic:
        fetched = min(panels / cut_panels, 1)
    # Among several nodes, they come no faster than weights from memory do.
    is_spread = len(machine.node_ends) > 1
    fetch = 0.0 if threads == 1 else rows * ic * fetched / ((1e3 if is_spread else 4e3) * costs.core_gbps)
    us_per_byte = costs.us_per_byte(threads, machine.node_ends)
    if is_spread:  # the blocks of rows run side by side, so all but one find the weights in the cache
        us_per_byte = max(us_per_byte / blocks, costs.us_per_byte(1, machine.node_ends))
    queue = max(cut_panels / panels, 1) if is_spread else 1  # the threads that add to one bundle's sums
    setup = _TILE_SETUP_US * (knobs.isa == "amx") + REGION_US * (machine.borrowed and threads > 1)
    if not knobs.share_rows:  # in a larger team, memory idles while each thread prepares the rows
        setup += (quantize + fetch) * (threads > 2)
    elif rows > MAX_DECODE_ROWS and not is_spread:  # they have a stage of their own
        setup += costs.stage_us(threads)
    else:  # a line tells the node that they are ready
        setup += costs.dispatch_us / 3
    return Estimate(
        dispatch=costs.call_us + costs.stage_us(threads) + setup,
        quantize=(quantize + fetch) * (knobs.share_rows or threads <= 2),
        multiply=(share * paid_rows / costs.products(knobs.isa, form) + share / ic * rows / rates.outputs)
        / 1e3,
        memory=share * native.bytes_per_weight * us_per_byte,
        # Partial sums cross between cores about 64 lines to a trip.
        reduce=costs.reduce_us * knobs.split_ic * max(rows * cut_panels / 64, 1) * queue,
    )
