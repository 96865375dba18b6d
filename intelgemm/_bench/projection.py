"""The cost model's times on the target, one sub-NUMA cluster of a Xeon 6980P. Nothing here is measured."""

from math import ceil

from intelgemm._base.checks import PLANES, Json
from intelgemm._bench.models import Block, Projection
from intelgemm._bench.shapes import Shape
from intelgemm._core import AMX_ROWS
from intelgemm._graph.attention import Attention
from intelgemm._graph.settings import Settings
from intelgemm._graph.tensors import FAST
from intelgemm._layers.options import LayerOptions
from intelgemm._models.registry import declare
from intelgemm._planning import planner
from intelgemm._planning.costs import CLUSTER_CORES, CLUSTER_GBPS, REGION_US, TARGET_RANGE, Machine, estimate
from intelgemm._planning.plan import INT8, Form

SGLANG_R1_MS = 68  # as it publishes, for a token of int8 DeepSeek-R1 on the six clusters of two 6980Ps
# For one query and 64 keys, in nanoseconds: the softmax, and each channel of a value. As in bench/xeon.
_SOFTMAX_NS, _VALUE_NS = 22, 0.038


def _baseline_us(machine: Machine, mb: int, ic: int, oc: int) -> float:
    """As cpp/measure/baseline.h hands out its blocks."""
    costs, blocks = machine.costs, ceil(oc / 32)
    splits = min(max(2, ceil(CLUSTER_CORES / blocks)), ceil(ic / 64)) if ic > oc else 1
    rounds, left = divmod(blocks * splits, CLUSTER_CORES)
    rates = costs.rates["vnni"]

    def round_us(busy: int) -> float:
        return 32 * ic / splits * max(costs.us_per_byte(busy, machine.node_ends), mb / rates.products / 1e3)

    region_us = REGION_US * costs.dispatch_us / TARGET_RANGE[0].costs.dispatch_us  # it is made of trips too
    overhead = costs.call_us + region_us * (1 + (mb > 1) + (splits > 1))
    quantize = ceil(mb / CLUSTER_CORES) * ic / rates.quantized / 1e3
    return overhead + quantize + rounds * round_us(CLUSTER_CORES) + (round_us(left) if left else 0)


def _our_us(machine: Machine, mb: int, ic: int, oc: int, planes: int = 1, form: Form = INT8) -> float:
    sizes = mb, planes, ic, oc, form
    return estimate(machine, planner.choose(machine, *sizes)[0], *sizes).total


def projection(shapes: list[Shape]) -> Json:
    """Each time is a range. The keys without `best` are its slow end."""
    slow, fast = TARGET_RANGE
    rows = [{"shape": str(shape), "floor_us": shape.ic * shape.oc / CLUSTER_GBPS / 1e3} for shape in shapes]
    for row, shape in zip(rows, shapes, strict=True):
        for key, machine in (("us", slow), ("best_us", fast)):
            row |= {f"ours_{key}": _our_us(machine, *shape), f"baseline_{key}": _baseline_us(machine, *shape)}
    assumptions = [
        f"{CLUSTER_CORES} cores share {CLUSTER_GBPS:g} GB/s, and one alone reads {slow.costs.core_gbps:g} to "
        f"{fast.costs.core_gbps:g} GB/s",
        "a cache line takes 200 to 50 ns to change cores; a bar's pale end is for the faster figures",
        f"a call from Python costs {slow.costs.call_us:g} µs, and each of our stages "
        f"{slow.costs.stage_us(CLUSTER_CORES):.1f} to {fast.costs.stage_us(CLUSTER_CORES):.1f} µs",
        f"an OpenMP region costs {REGION_US:g} to {REGION_US / 4:g} µs, and memory is idle while the "
        "baseline quantizes",
        "both kernels read int8 and stream equally well, with huge pages and no look-ahead",
    ]
    return {"cores": CLUSTER_CORES, "gbps": CLUSTER_GBPS, "assumptions": assumptions, "shapes": rows}


def _attention_ns(step: Attention, activations: str) -> float:
    """For each position that it sees."""
    planes = 1 if activations == FAST else 2
    heads, key_heads = step.inputs[0].heads, step.stored[0].heads
    key, value = step.stored[0].size, step.outputs[0].size
    cached = planes * sum(each.width for each in step.stored)
    tile_rows = key_heads * ceil(heads / key_heads / AMX_ROWS) * AMX_ROWS
    integers = (2 * planes - 1) * tile_rows * (key + value) / TARGET_RANGE[0].costs.rates["amx"].products
    floats = heads * (_SOFTMAX_NS + value * _VALUE_NS) / 64
    return float(max(cached / CLUSTER_GBPS, (integers + floats) / CLUSTER_CORES))


def whole_layers(config: Json, blocks: list[Block], options: LayerOptions, context: int, mb: int) -> Json:
    """The milliseconds of one rank's layers, from fast to slow. A test holds them to the simulator's."""
    latent = config.get("kv_lora_rank")
    steps = [step for step in declare(Settings("the model", config)).steps if isinstance(step, Attention)]
    sequence_ns = sum(min(context, step.window) * _attention_ns(step, options.activations) for step in steps)

    def on(machine: Machine) -> float:
        def stage(rows: int, ic: int, oc: int) -> float:
            us = _our_us(machine, rows, ic, oc, PLANES[options.activations], options.precision.form)
            return us - machine.costs.call_us

        light = machine.costs.stage_us(CLUSTER_CORES)
        total: float = mb * sequence_ns / 1e3 + config["num_hidden_layers"] * (4 if latent else 2) * light
        for block in blocks:
            if isinstance(block, Projection):
                us = stage(mb, block.ic, sum(block.ocs))
            elif not block.experts:
                us = stage(mb, block.hidden, 2 * block.width) + stage(mb, block.width, block.hidden)
            else:
                used = min(mb * block.top_k, block.experts) + block.shared_width // block.width
                us = stage(mb, block.hidden, 2 * block.experts) + 3 * light
                us += stage(1, block.hidden, 2 * block.width * used)
                us += stage(1, block.width, block.hidden * used)
            total += us * block.layers
        return total / 1e3

    return {"cores": CLUSTER_CORES, "gbps": CLUSTER_GBPS, "ms": sorted(map(on, TARGET_RANGE))}
