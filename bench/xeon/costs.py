"""What things cost on the modelled Xeon. README.md says when a cost may be changed."""

from dataclasses import dataclass, replace

# Within a node, within a socket, and between sockets. The last of each is a guess.
ByDistance = tuple[float, float, float]


@dataclass(frozen=True)
class Costs:
    """Times are in nanoseconds. costs.h has the same fields, in the same order."""

    trip: ByDistance = (70, 110, 280)  # a line from another core's cache
    llc: ByDistance = (35, 65, 230)  # a line from the last-level cache
    dram: ByDistance = (131, 170, 320)  # a line from memory
    hot: float = 5  # between two requests for one line; a guess
    window: int = 24  # the misses that a core keeps in flight
    node_gbps: float = 233
    node_llc_gbps: float = 645  # 15 for each core, when all are busy
    access: float = 0.4  # any load or store outside the kernels
    l2_gbps: float = 70
    products: float = 240  # of VNNI, in a nanosecond
    amx_products: float = 1300  # a guess
    float_group_products: float = 140  # with a layer's groups, and their lists
    # The walk of a list of outliers, for two panels: 12 cycles for a row, and 4.2 for each entry.
    list_row: float = 4.8
    list_entry: float = 1.7
    hidden_list: float = 6.6  # for each row and 1024 inputs, that runs between tile steps: half of their time
    norm: float = 0.12  # for each value
    quantize: float = 0.14  # for each value, into two planes
    gate: float = 0.38  # for each value
    # kernel_times.cpp gives the rest. These are from Zen 3.
    outliers: float = 0.16  # for each value, into one plane and a list
    rotate: float = 0.13  # for each value
    quantize_head: float = 0.32  # for each value, with its rotation
    repack: float = 0.022  # for each value of a latent
    softmax: float = 15.5  # for each query and block
    second_part: float = 1.9  # the same, if keys have two parts
    add_value: float = 0.04  # for each query, block and channel of a value
    encode: float = 0.028  # for each value; it is a part of `quantize` and of `outliers`
    convolve: float = 0.4  # for each channel, with four taps
    delta_product: float = 0.0165  # for each multiply and add of the delta rule
    # As the planner has them: the part of each rate that is left with exact groups, and what unpacking adds
    # with groups or levels. AMX's are counted from its instructions.
    with_groups: float = 0.7
    amx_with_groups: float = 0.5
    unpacking_rows: float = 2
    amx_unpacking_rows: float = 20


_MID = Costs()
COSTS = {
    "fast": replace(_MID, trip=(50, 80, 180), llc=(33, 55, 150), dram=(131, 160, 240), hot=2, window=32),
    "mid": _MID,
    "slow": replace(_MID, trip=(100, 160, 450), llc=(50, 90, 380), dram=(131, 190, 480), hot=10, window=16),
}
