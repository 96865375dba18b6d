"""The report in words: what limits each shape, and what to change."""

from intelgemm._bench.report import full
from intelgemm._bench.report.data import Report, Result, Timeline
from intelgemm._bench.shapes import Shape
from intelgemm._bench.speed import STEADY, spread_warning

_AT_THE_ROOFLINE = 0.9
_NEAR_THE_PEAK = 0.55  # of the arithmetic's best rate


def _streaming_share(timeline: Timeline, threads: int) -> float:
    """The part of a call in which a mean thread reads weights."""
    us = sum(span["end"] - span["start"] for span in timeline["spans"] if span["activity"] == "stream")
    return us / threads / timeline["us"]


def limit(report: Report, row: Result) -> str:
    """A sentence on what keeps a shape from being faster."""
    if not row["cold"]:
        return "This layer is too small to keep out of the caches, so the fraction says little."
    if row["fraction"] >= _AT_THE_ROOFLINE:
        return "Memory bandwidth limits it: only more channels or faster memory would help much."
    if row["spread"] > 1 - row["fraction"]:
        return "The gap is within the spread, so no cause can be named. Measure on a quieter machine."
    arithmetic = Shape(row["mb"], row["ic"], row["oc"]).gops(row["us"]) / report["peak_gops"]
    if arithmetic > _NEAR_THE_PEAK:
        cure = "more cores" if row["isa"] in ("amx", "vnni", "avxvnni") else "more cores, or a CPU with VNNI,"
        need = f"at its peak, {row['isa']} would still take {min(arithmetic, 1):.0%} of this time"
        return f"Arithmetic limits it: {need}, so {cure} would help."
    fixed = 1 - _streaming_share(row["timeline"], report["machine"]["threads"])
    if fixed > (1 - row["fraction"]) / 2:
        cause = f"{fixed:.0%} of the call goes to waking, quantizing and waiting"
        return f"Fixed costs limit it: {cause}. Fuse layers to share them."
    return "The kernel streams more slowly than a plain read. `intelgemm tune` may find better prefetching."


def changes(report: Report) -> list[str]:
    """What is amiss on this machine."""
    machine = report["machine"]
    advice = full.changes(report["full"]) if "full" in report else []
    if machine["huge_share"] < 0.9:
        advice.append(f"Turn on huge pages: they hold {machine['huge_pages']}.")
    nodes = {node for row in report["results"] for node in row["placement"]}
    away = ", ".join(sorted(nodes - set(map(str, report["team_nodes"]))))
    if away:
        advice.append(f"The weights are on node {away}, away from the threads: allow memory on their node.")
    if "mbind failed" in machine["placement"] and len(machine["nodes"]) > 1:
        advice.append("Allow mbind, as Docker's `--cap-add SYS_NICE` does, so that loading is quicker.")
    if machine.get("numa_balancing"):
        advice.append("Turn off automatic NUMA balancing: write 0 to `/proc/sys/kernel/numa_balancing`.")
    if machine["cpu_quota"] is not None and machine["cpu_quota"] < machine["cores"]:
        advice.append(f"Raise the CPU quota: it covers {machine['cpu_quota']:g} of {machine['cores']} cores.")
    amx = machine["kernels"].get("amx", "")
    if "refused" in amx:
        advice.append(f"AMX is there but unused: {amx}.")
    if any("INTELGEMM_ISA" in state for state in machine["kernels"].values()):
        advice.append("INTELGEMM_ISA forces a kernel family: unset it to let the planner choose.")
    return advice or ["Nothing is amiss with huge pages, placement, the CPU quota or the kernel family."]


def noise(report: Report) -> list[str]:
    """What to know before trusting any figure."""
    warnings = []
    if warning := spread_warning(report["results"]):
        warnings.append(warning)
    kept = min(row.get("kept", 1) for row in report["results"])
    if kept < STEADY:
        warnings.append(f"The bandwidth varied. The fractions are from the run's fastest {kept:.0%}.")
    return warnings
