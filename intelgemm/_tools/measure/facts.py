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
        return (
            f"openmp on {workers.openmp.name} ({workers.runtime_reason}); these threads are not ours, so they"
            " are not pinned, a slow one delays the call, and they load ahead only during calls"
        )
    lookahead = "on" if workers.lookahead else "off"
    kind = (
        "pinned threads" if workers.executor.is_pinned() else "threads, not pinned because Linux refuses that"
    )
    waiting = f"PAUSE, as {refusal}" if (refusal := _core.umwait_refusal()) else "UMWAIT"
    return f"native {kind} ({workers.runtime_reason}); look-ahead is {lookahead}; they wait with {waiting}"


def facts(team: Team) -> dict[str, Any]:
    """Plain data, fit for JSON."""
    topology, cpu, in_use = workers_of(team).topology, this_cpu(), candidate_isas()
    huge_share, huge_pages = _huge_pages(team)
    idle = "usable, but INTELGEMM_ISA forces another" if forced_isa() else "usable"
    return {
        "version": intelgemm.__version__,
        "cpu": str(cpu),
        "linux": os.uname().release,
        "kernels": {name: "in use" if name in in_use else _core.refusal(name) or idle for name in FAMILIES},
        "cores": len(topology.cores),
        "allowed_cpus": checks.spans(topology.cpus),
        "cpu_quota": topology.quota,
        "l2_bytes": topology.l2_bytes,
        "llc_bytes": topology.llc_bytes,
        "clusters_per_socket": topology.clusters_per_socket,
        "nodes": [
            {
                "node": number,
                "socket": node.socket,
                "cpus": checks.spans(node.cpus),
                "has_memory": node.has_memory,
            }
            for number, node in topology.nodes.items()
        ],
        "threads": len(team.cpus),
        "team_cpus": checks.spans(team.cpus),
        "sized_by": workers_of(team).seating.sized_by,
        "runtime": _runtime(workers_of(team)),
        "placement": _placement(workers_of(team)),
        "tuning": planner_of(team).source,
        "huge_share": huge_share,
        "huge_pages": huge_pages,
    }


def describe(machine: dict[str, Any]) -> list[tuple[str, str]]:
    """The facts as labelled lines."""
    quota = f", with a CPU quota of {machine['cpu_quota']:g}" if machine["cpu_quota"] else ""
    clusters = machine["clusters_per_socket"]
    nodes = [
        (
            f"node {node['node']}",
            f"CPUs {node['cpus']}"
            + ("" if node["socket"] is None else f" on socket {node['socket']}")
            + ("" if node["has_memory"] else ", no usable memory"),
        )
        for node in machine["nodes"]
    ]
    return [
        ("intelgemm", f"{machine['version']} on Linux {machine['linux']}"),
        ("CPU", machine["cpu"]),
        *((f"kernel {name}", state) for name, state in machine["kernels"].items()),
        ("cores", f"{machine['cores']} allowed, on CPUs {machine['allowed_cpus']}{quota}"),
        (
            "caches",
            f"{machine['l2_bytes'] >> 10} KiB of L2 a core, {machine['llc_bytes'] >> 20} MiB last-level",
        ),
        *nodes,
        *([("sub-NUMA", f"{clusters} clusters a socket")] if clusters > 1 else []),
        ("team", f"{machine['threads']} threads on CPUs {machine['team_cpus']} ({machine['sized_by']})"),
        ("runtime", machine["runtime"]),
        ("weights", machine["placement"]),
        ("huge pages", machine["huge_pages"]),
        ("tuning", machine["tuning"]),
    ]
