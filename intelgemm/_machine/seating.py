"""Which CPUs a team's threads sit on, and which node holds each one's weights. Pure functions.

A seat is a thread's place in the team. Seats are numbered from 0, node after node.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, cycle, groupby, islice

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
    sized_by: str  # what decided the number of threads, in words for the user

    @property
    def cpus(self) -> list[int]:
        return [cpu for node in self.nodes for cpu in node.cpus]

    @property
    def node_ends(self) -> tuple[int, ...]:
        """For each node, the seat after its last."""
        return tuple(accumulate(len(node.cpus) for node in self.nodes))


def threads_from_environment() -> tuple[int, str] | None:
    """The number of threads that a variable asks for, and its name. Only a bad value of ours is an error."""
    name = "INTELGEMM_NUM_THREADS"
    ours = os.environ.get(name, "").strip()
    if ours:
        if not ours.isdecimal():
            raise ValueError(f"{name} must be a positive integer, got {ours!r}")
        return checks.integer(name, int(ours), 1, _core.MAX_THREADS), name
    first = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if first.isdecimal() and 1 <= int(first) <= _core.MAX_THREADS:
        return int(first), "OMP_NUM_THREADS"
    return None


def _by_node(cores: Iterable[Core]) -> list[list[Core]]:
    """Groups cores that are in the order of their nodes."""
    return [list(on_node) for _, on_node in groupby(cores, lambda core: core.node)]


def _evenly_over_nodes(cores: list[Core]) -> list[Core]:
    """Orders the cores so that any first few are shared among the nodes by their sizes."""
    places = {}
    for on_node in _by_node(cores):
        for index, core in enumerate(on_node):
            places[core] = (index + 0.5) / len(on_node)
    return sorted(cores, key=lambda core: places[core])


def _starting_from(cores: list[Core], cpu: int | None) -> list[Core]:
    """Orders the cores from the one with this CPU onwards, round its node and then round the other nodes."""
    home = next((core for core in cores if cpu in core.cpus), None)
    if home is None:
        return cores

    def place(core: Core) -> tuple[bool, bool, int, bool]:
        return core.node != home.node, core.node < home.node, core.node, core.cpus < home.cpus

    return sorted(cores, key=place)


def _siblings_last(cores: list[Core]) -> list[int]:
    """The cores' CPUs, with every core's first before any core's second."""
    depth = max(len(core.cpus) for core in cores)
    return [core.cpus[level] for level in range(depth) for core in cores if level < len(core.cpus)]


def _checked_memory_node(topology: Topology, memory_node: int) -> int:
    number = checks.integer("memory_node", memory_node, 0, 1 << 20)
    with_memory = [number for number, node in topology.nodes.items() if node.has_memory]
    if number not in with_memory:
        those = checks.spans(with_memory)
        raise ValueError(f"memory_node must be a node with memory ({those}), got {memory_node}")
    return number


def _default_size(topology: Topology, cores: int) -> tuple[int, str]:
    """The number of threads for so many cores, and what decided it."""
    threads = min(cores, _core.MAX_THREADS)
    if topology.quota is not None and topology.quota < threads:
        return topology.within_quota(threads), f"a CPU quota of {topology.quota:g}"
    return threads, BY_CORES


def choose_seats(
    topology: Topology,
    threads: int | None = None,
    nodes: Iterable[int] | None = None,
    cpus: Iterable[int] | None = None,
    memory_node: int | None = None,
    near: int | None = None,
) -> Seating:
    """Checks the arguments of `Team`, and gives each of its threads a CPU.

    A team with no place starts from the CPU `near`, so that several processes spread out.
    """
    size = None  # the number of threads, and what decided it
    if threads is not None:
        size = checks.integer("threads", threads, 1, _core.MAX_THREADS), "threads"
    elif nodes is None and cpus is None:
        size = threads_from_environment()

    cores = list(topology.cores)
    if nodes is None:
        cores = _starting_from(cores, near)
    else:
        nodes = checks.members("nodes", nodes, {core.node for core in cores}, "the nodes with allowed CPUs")
        cores = _evenly_over_nodes([core for core in cores if core.node in nodes])
    if memory_node is not None:
        memory_node = _checked_memory_node(topology, memory_node)

    node_of = {cpu: core.node for core in cores for cpu in core.cpus}
    if cpus is None:
        order = _siblings_last(cores)
    else:
        meaning = "the allowed CPUs" if nodes is None else "the allowed CPUs of those nodes"
        order = checks.members("cpus", cpus, node_of, meaning)
        if size is None:
            size = checks.integer("the number of cpus", len(order), 1, _core.MAX_THREADS), "cpus"
    threads, sized_by = size or _default_size(topology, len(cores))

    seats = list(islice(cycle(order), threads))
    if cpus is None:  # those that were given keep their order within a node
        seats.sort()
    by_node = []
    for node in sorted({node_of[cpu] for cpu in seats}):
        memory = topology.nearest_memory(node) if memory_node is None else memory_node
        by_node.append(NodeSeats(node, memory, tuple(cpu for cpu in seats if node_of[cpu] == node)))
    return Seating(tuple(by_node), sized_by)


def seat_of_each_cpu(topology: Topology, seats: list[int]) -> dict[int, int]:
    """The seat that a caller takes on each CPU: the first on that CPU, or else a sibling's.

    `seats` has the CPU of each seat.
    """
    seat_of: dict[int, int] = {}
    for seat, cpu in enumerate(seats):
        seat_of.setdefault(cpu, seat)
    for core in topology.cores:
        seated = [seat_of[cpu] for cpu in core.cpus if cpu in seat_of]
        if seated:
            for cpu in core.cpus:
                seat_of.setdefault(cpu, seated[0])
    return seat_of


def node_of_each_cpu(topology: Topology, seating: Seating) -> dict[int, int]:
    """For every CPU on one of the team's nodes, that node's index in `seating.nodes`."""
    return {
        cpu: index for index, node in enumerate(seating.nodes) for cpu in topology.nodes[node.number].cpus
    }


def homes_of(topology: Topology, seating: Seating) -> list[tuple[int, list[int]]]:
    """Each node's memory node, and the CPUs whose first touch would put a page there."""

    def near(node: NodeSeats) -> list[int]:
        if node.memory_node == topology.nearest_memory(node.number):
            return list(node.cpus)
        return [core.cpus[0] for core in topology.cores if core.node == node.memory_node]

    return [(node.memory_node, near(node)) for node in seating.nodes]


def cores_of_rank(topology: Topology, rank: int, ranks: int) -> list[Core]:
    """One process's share of a machine's cores: whole nodes where there are enough, else a part of one."""
    nodes = _by_node(topology.cores)

    def first_node(of_rank: int) -> int:
        return of_rank * len(nodes) // ranks

    if ranks <= len(nodes):
        return [core for node in nodes[first_node(rank) : first_node(rank + 1)] for core in node]
    cores = nodes[first_node(rank)]
    sharers = [other for other in range(ranks) if first_node(other) == first_node(rank)]
    place = sharers.index(rank)
    start = len(cores) * place // len(sharers)
    stop = len(cores) * (place + 1) // len(sharers)
    return cores[start : max(stop, start + 1)]
