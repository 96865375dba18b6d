"""The threads that run layers, and the nodes that hold their weights."""

import ctypes
import os
import warnings
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NoReturn

from intelgemm import _checks, _core, _memory, _openmp
from intelgemm._plans import Planner
from intelgemm._seating import BY_CORES, choose_seats, seat_of_each_cpu
from intelgemm._topology import Topology, read_topology


def _as_table(by_cpu: dict[int, int]) -> list[int]:
    return [by_cpu.get(cpu, -1) for cpu in range(max(by_cpu) + 1)]


def allowed_topology() -> Topology:
    host = _openmp.loaded()
    return read_topology(allowed=os.sched_getaffinity(0) | (host.place_cpus() if host else set()))


def _choose_runtime(runtime: str, placed: bool) -> tuple[_openmp.Runtime | None, str]:
    """The OpenMP runtime to borrow, or None for threads of our own, and why."""
    if runtime == "native":
        return None, "as asked"
    host = _openmp.loaded()
    if host and host.name.startswith("libgomp") and _openmp.in_forked_child():
        if runtime == "openmp":
            warnings.warn(
                f"using native threads, as {host.name} may hang in a forked child",
                RuntimeWarning,
                stacklevel=3,
            )
        return None, f"{host.name} may hang in a forked child"
    if runtime == "openmp":
        return host or _openmp.load_intel(), "as asked"
    if placed:
        return None, "nodes or cpus were given"
    return host, "the host uses OpenMP" if host else "the host has loaded no OpenMP runtime"


class Team:
    """Resident threads, one for each allowed physical core unless told otherwise.

    Args:
        threads: how many. More than there are CPUs is allowed, and slow.
        nodes: run on these NUMA nodes, and keep the weights there.
        cpus: run on these CPUs.
        memory_node: keep all the weights on this node instead.
        runtime: "native" for pinned threads of our own, "openmp" to borrow the process's OpenMP
            threads, or "auto" to borrow them if the host uses OpenMP and no place is given.
        lookahead: let idle threads load the layer that came next the last time.
    """

    def __init__(
        self,
        threads: int | None = None,
        *,
        nodes: Iterable[int] | None = None,
        cpus: Iterable[int] | None = None,
        memory_node: int | None = None,
        runtime: str = "auto",
        lookahead: bool = True,
    ) -> None:
        _checks.choice("runtime", runtime, ("auto", "native", "openmp"))
        if not isinstance(lookahead, bool):
            raise TypeError(f"lookahead must be True or False, got {lookahead!r}")
        placed = nodes is not None or cpus is not None
        self._topology = topology = allowed_topology()
        seating = choose_seats(
            topology, threads, nodes, cpus, memory_node, near=ctypes.CDLL(None).sched_getcpu()
        )
        self._openmp, self._runtime_reason = _choose_runtime(runtime, placed)
        if self._openmp and seating.sized_by == BY_CORES and not placed:
            # libgomp ends and starts threads whenever a region's size differs from the last one's.
            hosts = min(self._openmp.max_threads(), _core.MAX_THREADS)
            seating = replace(
                choose_seats(topology, hosts, memory_node=memory_node),
                sized_by="as many as the host's OpenMP",
            )
        self._seating = seating
        self._lookahead = lookahead and self._openmp is None
        self._planner = Planner(seating.group_ends, topology.l2_bytes, topology.llc_bytes)

        seat_of = seat_of_each_cpu(topology, seating.cpus)
        if len(seating.cpus) == 1 and not placed:
            # Else every single-threaded process on the machine would queue for the first core.
            seat_of = dict.fromkeys(topology.cpus, 0)
        # Threads that are not pinned may be anywhere, so one node is no better for them than Linux's choice.
        roams = (
            not placed
            and memory_node is None
            and len(seating.groups) == 1
            and bool(self._openmp or len(seating.cpus) == 1)
        )
        self._binds = len(topology.nodes) > 1 and not roams
        homes = []
        for group in seating.groups:
            on_that_node = [core.cpus[0] for core in topology.cores if core.node == group.memory_node]
            near = group.cpus if group.memory_node == topology.nearest_memory(group.node) else on_that_node
            homes.append((group.memory_node if self._binds else -1, near))
        group_of = {
            cpu: index
            for index, group in enumerate(seating.groups)
            for cpu in topology.nodes[group.node].cpus
        }
        try:
            self._executor = _core.Executor(
                cpus=seating.cpus,
                seat_of_cpu=_as_table(seat_of),
                group_ends=seating.group_ends,
                group_of_cpu=_as_table({0: -1} | group_of),
                homes=homes,
                lookahead_bytes=topology.l2_bytes * 7 // 8,
                lookahead=lookahead,
                crowded=len(set(seating.cpus)) < len(seating.cpus),
                openmp=self._openmp.entry_points() if self._openmp else [0] * 3,
            )
        except OSError as error:
            message = (
                f"a team of {len(seating.cpus)} threads {error.strerror}; ask for fewer, or raise the limit"
            )
            raise OSError(error.errno, message) from None

    @property
    def cpus(self) -> list[int]:
        """The CPU of each thread."""
        return self._seating.cpus

    @property
    def runtime(self) -> str:
        """Either "native" or "openmp"."""
        return "openmp" if self._openmp else "native"

    def __repr__(self) -> str:
        return (
            f"<intelgemm.Team of {len(self.cpus)} {self.runtime} threads on CPUs {_checks.spans(self.cpus)}>"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "Team":
        return self

    def __copy__(self) -> "Team":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Team belongs to its process and cannot be pickled; its layers can")

    def _require_room(self, size: int, what: str) -> None:
        needs: Counter[int] = Counter()
        for group in self._seating.groups:
            needs[group.memory_node if self._binds else -1] += size * len(group.cpus) // len(self.cpus)
        _memory.require_room(needs, what)


_default: dict[str, Team] = {}


def team_or_default(team: Team | None) -> Team:
    if team is None:  # setdefault picks one winner among racing threads, with no lock to outlive a fork
        return _default.get("team") or _default.setdefault("team", Team())
    if not isinstance(team, Team):
        raise TypeError(f"team must be an intelgemm.Team or None, got {type(team).__name__} {team!r}")
    return team
