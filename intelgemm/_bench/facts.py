"""What is in use on this machine, and why nothing faster is."""

import os
from typing import Any

import numpy as np

import intelgemm
from intelgemm import _core
from intelgemm._base import checks
from intelgemm._layers.linear import Linear
from intelgemm._layers.team import Team, planner_of, workers_of
from intelgemm._machine import memory
from intelgemm._machine.cpu import FAMILIES, candidate_isas, forced_isa, this_cpu
from intelgemm._machine.workers import Workers


def _placement(workers: Workers) -> str:
    if not workers.topology.numa:
        return "Linux lists no NUMA nodes, so one is assumed"
    nodes = checks.spans(node.memory_node for node in workers.seating.nodes)
    if error := _core.bind_error(workers.seating.nodes[0].memory_node):
        return f"by first touch from pinned threads, on node {nodes}: mbind failed ({os.strerror(error)})"
    if workers.binds:
        return f"bound to node {nodes}"
    if len(workers.topology.nodes) == 1:
        return f"on node {nodes}, the only one"
    return "wherever Linux puts them, as the threads are not pinned"


def _huge_pages(team: Team) -> tuple[float, str]:
    layer = Linear.from_int8(np.zeros((2048, 4096), np.int8), np.ones(2048), team=team)
    share, mode = memory.huge_share(layer._matrix.ranges()[0][0]), memory.huge_page_mode()
    text = f"{share:.0%} of a trial layer (transparent_hugepage is {mode})"
    if mode not in ("always", "madvise"):
        return share, f"{text}; write madvise to /sys/kernel/mm/transparent_hugepage/enabled"
    text += "" if share > 0.9 else "; memory is fragmented, or this process has them turned off"
    return share, text


def _runtime(workers: Workers) -> str:
    if workers.openmp:
        own = f"openmp on {workers.openmp.name} ({workers.runtime_reason}); these threads are not ours"
        return f"{own}, so they are not pinned, a slow one delays the call, and they load ahead only in calls"
    lookahead = "on" if workers.lookahead else "off"
    kind = "pinned threads" if workers.executor.is_pinned() else "threads, not pinned because Linux refuses"
    waiting = f"PAUSE, as {refusal}" if (refusal := _core.umwait_refusal()) else "UMWAIT"
    return f"native {kind} ({workers.runtime_reason}); look-ahead is {lookahead}; they wait with {waiting}"


def facts(team: Team) -> dict[str, Any]:
    """Plain data, fit for JSON."""
    workers, cpus, cpu, in_use = workers_of(team), team.cpus, this_cpu(), candidate_isas()
    topology, (huge_share, huge_pages) = workers.topology, _huge_pages(team)
    idle = "usable, but INTELGEMM_ISA forces another" if forced_isa() else "usable"
    kernels = {name: "in use" if name in in_use else _core.refusal(name) or idle for name in FAMILIES}
    own: dict[str, Any] = {"version": intelgemm.__version__, "cpu": str(cpu), "linux": os.uname().release}
    own |= {"kernels": kernels, "cores": len(topology.cores), "allowed_cpus": checks.spans(topology.cpus)}
    own |= {"cpu_quota": topology.quota, "l2_bytes": topology.l2_bytes, "llc_bytes": topology.llc_bytes}
    own["clusters_per_socket"] = topology.clusters_per_socket
    own["nodes"] = [
        {"node": at, "socket": it.socket, "cpus": checks.spans(it.cpus), "has_memory": it.has_memory}
        for at, it in topology.nodes.items()
    ]
    own |= {"threads": len(cpus), "team_cpus": checks.spans(cpus), "sized_by": workers.seating.sized_by}
    own |= {"runtime": _runtime(workers), "placement": _placement(workers)}
    return own | {"tuning": planner_of(team).source, "huge_share": huge_share, "huge_pages": huge_pages}


def describe(machine: dict[str, Any]) -> list[tuple[str, str]]:
    """The facts as labelled lines."""
    quota = f", with a CPU quota of {machine['cpu_quota']:g}" if machine["cpu_quota"] else ""
    clusters, last_level = machine["clusters_per_socket"], machine["llc_bytes"] >> 20
    nodes = []
    for node in machine["nodes"]:
        socket = "" if node["socket"] is None else f" on socket {node['socket']}"
        memory = "" if node["has_memory"] else ", no usable memory"
        nodes.append((f"node {node['node']}", f"CPUs {node['cpus']}{socket}{memory}"))
    return [
        ("intelgemm", f"{machine['version']} on Linux {machine['linux']}"),
        ("CPU", machine["cpu"]),
        *((f"kernel {name}", state) for name, state in machine["kernels"].items()),
        ("cores", f"{machine['cores']} allowed, on CPUs {machine['allowed_cpus']}{quota}"),
        ("caches", f"{machine['l2_bytes'] >> 10} KiB of L2 a core, {last_level} MiB last-level"),
        *nodes,
        *([("sub-NUMA", f"{clusters} clusters a socket")] if clusters > 1 else []),
        ("team", f"{machine['threads']} threads on CPUs {machine['team_cpus']} ({machine['sized_by']})"),
        ("runtime", machine["runtime"]),
        ("weights", machine["placement"]),
        ("huge pages", machine["huge_pages"]),
        ("tuning", machine["tuning"]),
    ]
