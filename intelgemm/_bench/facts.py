"""What is in use on this machine, and why nothing faster is."""

import os

import numpy as np

import intelgemm
from intelgemm import _core
from intelgemm._base import checks
from intelgemm._bench.records import Facts, Node
from intelgemm._layers.layer import matrices_of
from intelgemm._layers.linear import Linear
from intelgemm._layers.team import Team, planner_of, workers_of
from intelgemm._machine import memory
from intelgemm._machine.cpu import FAMILIES, candidate_isas, forced_isa, this_cpu
from intelgemm._machine.workers import Workers

_BALANCING = {
    False: "off",
    True: "on, so Linux interrupts decode to move pages; write 0 to /proc/sys/kernel/numa_balancing",
}


def _placement(workers: Workers) -> str:
    if not workers.topology.numa:
        return "Linux lists no NUMA nodes, so one is assumed"
    nodes = checks.spans(node.memory_node for node in workers.seating.nodes)
    error = _core.bind_error(workers.seating.nodes[0].memory_node)
    if error:
        return f"by first touch from pinned threads, on node {nodes}: mbind failed ({os.strerror(error)})"
    if workers.binds:
        return f"bound to node {nodes}"
    if len(workers.topology.nodes) == 1:
        return f"on node {nodes}, the only one"
    return "wherever Linux puts them, as the threads are not pinned"


def _huge_pages(team: Team) -> tuple[float, str]:
    """The share of a new layer that lies on huge pages, and the same in words."""
    layer = Linear.from_int8(np.zeros((2048, 4096), np.int8), np.ones(2048), team=team)
    address, _ = matrices_of(layer)[0].ranges()[0]
    share = memory.huge_share(address)
    mode = memory.huge_page_mode()
    text = f"{share:.0%} of a trial layer (transparent_hugepage is {mode})"
    if mode not in ("always", "madvise"):
        text += "; write madvise to /sys/kernel/mm/transparent_hugepage/enabled"
    elif share <= 0.9:
        text += "; memory is fragmented, or this process has them turned off"
    return share, text


def _runtime(workers: Workers) -> str:
    if workers.openmp:
        return (
            f"openmp on {workers.openmp.name} ({workers.runtime_reason}); these threads are not ours, "
            "so they are not pinned, a slow one delays the call, and they load ahead only in calls"
        )
    lookahead = "on" if workers.lookahead else "off"
    kind = "pinned threads" if workers.executor.is_pinned() else "threads, not pinned because Linux refuses"
    refusal = _core.umwait_refusal()
    waiting = f"PAUSE, as {refusal}" if refusal else "UMWAIT"
    return f"native {kind} ({workers.runtime_reason}); look-ahead is {lookahead}; they wait with {waiting}"


def _kernels() -> dict[str, str]:
    in_use = candidate_isas()
    unused = "usable, but INTELGEMM_ISA forces another" if forced_isa() else "usable"
    return {name: "in use" if name in in_use else _core.refusal(name) or unused for name in FAMILIES}


def facts(team: Team) -> Facts:
    workers = workers_of(team)
    topology = workers.topology
    huge_share, huge_pages = _huge_pages(team)
    found = Facts(
        version=intelgemm.__version__,
        cpu=str(this_cpu()),
        linux=os.uname().release,
        kernels=_kernels(),
        cores=len(topology.cores),
        allowed_cpus=checks.spans(topology.cpus),
        cpu_quota=topology.quota,
        l2_bytes=topology.l2_bytes,
        llc_bytes=topology.llc_bytes,
        clusters_per_socket=topology.clusters_per_socket,
        nodes=[
            Node(node=number, socket=node.socket, cpus=checks.spans(node.cpus), has_memory=node.has_memory)
            for number, node in topology.nodes.items()
        ],
        threads=len(team.cpus),
        team_cpus=checks.spans(team.cpus),
        sized_by=workers.seating.sized_by,
        runtime=_runtime(workers),
        placement=_placement(workers),
        tuning=planner_of(team).source,
        huge_share=huge_share,
        huge_pages=huge_pages,
    )
    if len(topology.nodes) > 1:
        found["numa_balancing"] = memory.numa_balancing()
    if len(candidate_isas()) > 1:
        found["race"] = str(
            planner_of(team).raced or "it could not be timed, so the planner goes by its model"
        )
    return found


def _describe_node(node: Node) -> tuple[str, str]:
    text = f"CPUs {node['cpus']}"
    if node["socket"] is not None:
        text += f" on socket {node['socket']}"
    if not node["has_memory"]:
        text += ", no usable memory"
    return f"node {node['node']}", text


def describe(machine: Facts) -> list[tuple[str, str]]:
    """The facts as labelled lines."""
    quota = f", with a CPU quota of {machine['cpu_quota']:g}" if machine["cpu_quota"] else ""
    caches = f"{machine['l2_bytes'] >> 10} KiB of L2 a core, {machine['llc_bytes'] >> 20} MiB last-level"
    nodes = [_describe_node(node) for node in machine["nodes"]]
    if machine["clusters_per_socket"] > 1:
        nodes.append(("sub-NUMA", f"{machine['clusters_per_socket']} clusters a socket"))
    return [
        ("intelgemm", f"{machine['version']} on Linux {machine['linux']}"),
        ("CPU", machine["cpu"]),
        *((f"kernel {name}", state) for name, state in machine["kernels"].items()),
        *([("race", machine["race"])] if "race" in machine else []),
        ("cores", f"{machine['cores']} allowed, on CPUs {machine['allowed_cpus']}{quota}"),
        ("caches", caches),
        *nodes,
        ("team", f"{machine['threads']} threads on CPUs {machine['team_cpus']} ({machine['sized_by']})"),
        ("runtime", machine["runtime"]),
        ("weights", machine["placement"]),
        *([("NUMA balancing", _BALANCING[machine["numa_balancing"]])] if "numa_balancing" in machine else []),
        ("huge pages", machine["huge_pages"]),
        ("tuning", machine["tuning"]),
    ]
