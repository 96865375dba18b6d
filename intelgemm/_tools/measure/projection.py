"""The cost model's times on the target, one sub-NUMA cluster of a Xeon 6980P. Nothing here is measured."""

from math import ceil
from typing import Any

from intelgemm._planning import planner
from intelgemm._planning.costs import CLUSTER_CORES, CLUSTER_GBPS, TARGET, estimate
from intelgemm._tools.measure.shapes import Shape

_REGION_US = 2.0


def _baseline_us(mb: int, ic: int, oc: int) -> float:
    """As cpp/measure/baseline.cpp hands out its blocks."""
    costs, blocks = TARGET.costs, ceil(oc / 32)
    splits = min(max(2, ceil(CLUSTER_CORES / blocks)), ceil(ic / 64)) if ic > oc else 1
    rounds, left = divmod(blocks * splits, CLUSTER_CORES)
    rates = costs.rates["vnni"]

    def round_us(busy: int) -> float:
        return 32 * ic / splits * max(costs.us_per_byte(busy, TARGET.node_ends), mb / rates.products / 1e3)

    overhead = costs.call_us + _REGION_US * (1 + (mb > 1) + (splits > 1))
    quantize = ceil(mb / CLUSTER_CORES) * ic / rates.quantized / 1e3
    return overhead + quantize + rounds * round_us(CLUSTER_CORES) + (round_us(left) if left else 0)


def projection(shapes: list[Shape]) -> dict[str, Any]:
    costs, rows = TARGET.costs, []
    for mb, ic, oc in shapes:
        ours = estimate(TARGET, planner.choose(TARGET, mb, 1, ic, oc)[0], mb, 1, ic, oc).total
        floor = ic * oc / CLUSTER_GBPS / 1e3
        rows.append(
            {
                "shape": str(Shape(mb, ic, oc)),
                "floor_us": floor,
                "ours_us": ours,
                "baseline_us": _baseline_us(mb, ic, oc),
            }
        )
    assumptions = [
        f"{CLUSTER_CORES} cores share {CLUSTER_GBPS:g} GB/s, and one alone reads {costs.core_gbps:g} GB/s",
        f"a call from Python costs {costs.call_us:g} µs, and each of our dispatches "
        f"{costs.dispatch_us + CLUSTER_CORES * costs.thread_us:.1f} µs",
        f"partial sums meet in {costs.reduce_us:g} µs",
        f"an OpenMP region costs {_REGION_US:g} µs, and memory is idle while the baseline quantizes",
        "both kernels stream equally well, with huge pages and no look-ahead",
    ]
    return {"cores": CLUSTER_CORES, "gbps": CLUSTER_GBPS, "assumptions": assumptions, "shapes": rows}
