"""The threads that run layers, and the nodes that hold their weights."""

from collections.abc import Iterable
from typing import NoReturn

from intelgemm._base import checks
from intelgemm._base.objects import Unchanging
from intelgemm._machine.workers import Workers
from intelgemm._planning.plans import Planner


class Team(Unchanging):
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
        checks.choice("runtime", runtime, ("auto", "native", "openmp"))
        checks.flag("lookahead", lookahead)
        workers = Workers(threads, nodes, cpus, memory_node, runtime, lookahead)
        self._workers = workers
        self._planner = Planner(
            workers.seating.node_ends,
            l2_bytes=workers.topology.l2_bytes,
            llc_bytes=workers.llc_bytes,
            borrowed=workers.openmp is not None,
        )

    @property
    def cpus(self) -> list[int]:
        """The CPU of each thread."""
        return self._workers.seating.cpus

    @property
    def runtime(self) -> str:
        """Either "native" or "openmp"."""
        return "openmp" if self._workers.openmp else "native"

    def __repr__(self) -> str:
        threads = f"{len(self.cpus)} {self.runtime} threads"
        return f"<intelgemm.Team of {threads} on CPUs {checks.spans(self.cpus)}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Team belongs to its process and cannot be pickled; its layers can")


# The rest of the package reaches into a team only through these two, so that Team's own names stay few.
def workers_of(team: Team) -> Workers:
    return team._workers


def planner_of(team: Team) -> Planner:
    return team._planner


_default: dict[str, Team] = {}


def team_or_default(team: Team | None) -> Team:
    """Checks a `team` argument. None stands for one shared team, which starts when it is first needed."""
    if team is None:  # setdefault picks one winner among racing threads, with no lock to outlive a fork
        return _default.get("team") or _default.setdefault("team", Team())
    if not isinstance(team, Team):
        raise TypeError(f"team must be an intelgemm.Team or None, got {type(team).__name__} {team!r}")
    return team
