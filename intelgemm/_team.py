"""The threads that run layers, and the nodes that hold their weights."""

import ctypes
from collections import Counter
from collections.abc import Iterable
from typing import Any, NoReturn

from intelgemm import _checks, _core, _host, _memory
from intelgemm._plans import Planner
from intelgemm._seating import choose_seats, group_of_each_cpu, homes_of, seat_of_each_cpu


def _as_table(by_cpu: dict[int, int]) -> list[int]:
    return [by_cpu.get(cpu, -1) for cpu in range(max(by_cpu, default=0) + 1)]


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
        self._topology = topology = _host.allowed_topology()
        seating = choose_seats(
            topology, threads, nodes, cpus, memory_node, near=ctypes.CDLL(None).sched_getcpu()
        )
        self._openmp, self._runtime_reason = _host.choose_runtime(runtime, placed)
        self._seating = seating if placed else _host.sized_like(self._openmp, seating, topology, memory_node)
        self._lookahead = lookahead and self._openmp is None
        self._planner = Planner(self._seating.group_ends, topology.l2_bytes, topology.llc_bytes)

        # Else every single-threaded process on the machine would queue for the first core.
        runs_anywhere = len(self.cpus) == 1 and not placed
        # Threads that are not pinned may be anywhere, so one node is no better for them than Linux's choice.
        roams = runs_anywhere or bool(self._openmp and not placed and len(self._seating.groups) == 1)
        self._binds = len(topology.nodes) > 1 and not (roams and memory_node is None)
        try:
            self._executor = self._start(runs_anywhere)
        except OSError as error:
            message = (
                f"a team of {len(self.cpus)} threads {error.strerror}; ask for fewer, or raise the limit"
            )
            raise OSError(error.errno, message) from None

    def _start(self, runs_anywhere: bool) -> _core.Executor:
        topology, seating = self._topology, self._seating
        if self._openmp:
            _host.try_missing_threads(seating)
        seat_of = dict.fromkeys(topology.cpus, 0) if runs_anywhere else seat_of_each_cpu(topology, self.cpus)
        return _core.Executor(
            cpus=self.cpus,
            seat_of_cpu=_as_table(seat_of),
            group_ends=seating.group_ends,
            group_of_cpu=_as_table(group_of_each_cpu(topology, seating)),
            homes=[(node if self._binds else -1, near) for node, near in homes_of(topology, seating)],
            lookahead_bytes=topology.l2_bytes * 7 // 8,
            lookahead=self._lookahead,
            crowded=len(set(self.cpus)) < len(self.cpus),
            openmp=self._openmp.entry_points() if self._openmp else [0] * 3,
        )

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
