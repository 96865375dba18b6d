"""Which CPUs a team's threads sit on, and which node holds each one's weights. Pure functions.

A seat is a thread's place in the team. Seats are numbered from 0, node after node.
"""

import os
from dataclasses import dataclass
from itertools import accumulate, cycle, groupby, islice
from typing import Any

from intelgemm import _core
from intelgemm._base import checks
from intelgemm._machine.topology import Core, Topology

BY_CORES = "one for each allowed core"


@dataclass(frozen=True)
class NodeSeats:
    """The team's threads on one node."""

    number: int
    memory_node: int
    cpus: tuple[int, ...]


@dataclass(frozen=True)
class Seating:
    nodes: tuple[NodeSeats, ...]
    sized_by: str

    @property
    def cpus(self) -> list[int]:
        return [cpu for node in self.nodes for cpu in node.cpus]

    @property
    def node_ends(self) -> tuple[int, ...]:
        """For each node, the seat after its last."""
        return tuple(accumulate(len(node.cpus) for node in self.nodes))


def threads_from_environment() -> tuple[int, str] | None:
    if ours := os.environ.get(name := "INTELGEMM_NUM_THREADS", "").strip():
        if not ours.isdecimal():
            raise ValueError(f"{name} must be a positive integer, got {ours!r}")
        return checks.integer(name, int(ours), 1, _core.MAX_THREADS), name
    first = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if first.isdecimal() and 1 <= int(first) <= _core.MAX_THREADS:
        return int(first), "OMP_NUM_THREADS"
    return None


def _evenly_over_nodes(cores: list[Core]) -> list[Core]:
    """An order in which any first few cores are shared among the nodes by their sizes."""
    by_node = [list(own) for _, own in groupby(cores, lambda core: core.node)]
    places = {core: (index + 0.5) / len(own) for own in by_node for index, core in enumerate(own)}
    return sorted(cores, key=places.__getitem__)


def choose_seats(
    topology: Topology,
    threads: Any = None,
    nodes: Any = None,
    cpus: Any = None,
    memory_node: Any = None,
    near: int | None = None,
) -> Seating:
    """It takes the arguments of `Team`. One with no place starts from the CPU `near`, so processes spread."""
    cores, sized_by = list(topology.cores), "threads"
    if threads is not None:
        threads = checks.integer("threads", threads, 1, _core.MAX_THREADS)
    elif nodes is None and cpus is None and (wanted := threads_from_environment()):
        threads, sized_by = wanted
    if nodes is not None:
        nodes = checks.members("nodes", nodes, {core.node for core in cores}, "the nodes with allowed CPUs")
        cores = _evenly_over_nodes([core for core in cores if core.node in nodes])
    if memory_node is not None:
        with_memory = [number for number, node in topology.nodes.items() if node.has_memory]
        if checks.integer("memory_node", memory_node, 0, 1 << 20) not in with_memory:
            those = checks.spans(with_memory)
            raise ValueError(f"memory_node must be a node with memory ({those}), got {memory_node}")

    if nodes is None and (home := next((core for core in cores if near in core.cpus), None)):
        cores.sort(key=lambda it: (it.node != home.node, it.node < home.node, it.node, it.cpus < home.cpus))
    node_of = {cpu: core.node for core in cores for cpu in core.cpus}
    if cpus is not None:
        order = checks.members("cpus", cpus, node_of, "the allowed CPUs" + " of those nodes" * bool(nodes))
        if threads is None:
            threads = checks.integer("the number of cpus", len(order), 1, _core.MAX_THREADS)
            sized_by = "cpus"
    else:  # every core before any core's second thread
        depth = max(len(core.cpus) for core in cores)
        order = [core.cpus[level] for level in range(depth) for core in cores if level < len(core.cpus)]
    if threads is None:
        threads, sized_by = min(len(cores), _core.MAX_THREADS), BY_CORES
        if topology.quota is not None and topology.quota < threads:
            threads, sized_by = topology.within_quota(threads), f"a CPU quota of {topology.quota:g}"

    seats = sorted(islice(cycle(order), threads), key=lambda cpu: (node_of[cpu], cpu * (cpus is None)))
    memory_of = topology.nearest_memory if memory_node is None else lambda node: int(memory_node)
    by_node = (NodeSeats(at, memory_of(at), tuple(own)) for at, own in groupby(seats, node_of.__getitem__))
    return Seating(tuple(by_node), sized_by)


def seat_of_each_cpu(topology: Topology, seats: list[int]) -> dict[int, int]:
    """Where a caller counts as that seat's thread: on its CPU, or on a sibling that has no seat."""
    seat_of = {cpu: seat for seat, cpu in reversed(list(enumerate(seats)))}
    for core in topology.cores:
        if seated := [seat_of[cpu] for cpu in core.cpus if cpu in seat_of]:
            seat_of = dict.fromkeys(core.cpus, seated[0]) | seat_of
    return seat_of


def node_of_each_cpu(topology: Topology, seating: Seating) -> dict[int, int]:
    return {cpu: at for at, node in enumerate(seating.nodes) for cpu in topology.nodes[node.number].cpus}


def homes_of(topology: Topology, seating: Seating) -> list[tuple[int, list[int]]]:
    """Each node's memory node, and the CPUs whose first touch would put a page there."""

    def near(node: NodeSeats) -> list[int]:
        if node.memory_node == topology.nearest_memory(node.number):
            return list(node.cpus)
        return [core.cpus[0] for core in topology.cores if core.node == node.memory_node]

    return [(node.memory_node, near(node)) for node in seating.nodes]


def cores_of_rank(topology: Topology, rank: int, ranks: int) -> list[Core]:
    """A machine's cores shared among its processes: whole nodes where there are enough, else parts of one."""
    nodes = [list(own) for _, own in groupby(topology.cores, lambda core: core.node)]
    if ranks <= len(nodes):
        own_nodes = nodes[rank * len(nodes) // ranks : (rank + 1) * len(nodes) // ranks]
        return [core for own in own_nodes for core in own]
    node = rank * len(nodes) // ranks
    sharers = [other for other in range(ranks) if other * len(nodes) // ranks == node]
    start, stop = (len(nodes[node]) * (sharers.index(rank) + step) // len(sharers) for step in (0, 1))
    return nodes[node][start : max(stop, start + 1)]
