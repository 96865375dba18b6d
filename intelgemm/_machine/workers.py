"""A team's threads and the nodes that hold its weights, started in the extension."""

import ctypes
from collections import Counter, defaultdict
from collections.abc import Iterable
from time import monotonic

from intelgemm import _core
from intelgemm._base.objects import once
from intelgemm._machine import first_touch, host, memory
from intelgemm._machine.seating import choose_seats, homes_of, node_of_each_cpu, seat_of_each_cpu

# A check for room asks for this much more, which then serves small layers for this long.
_SPARE_BYTES = 32 << 20
_SPARE_SECONDS = 0.1


def _as_table(by_cpu: dict[int, int]) -> list[int]:
    """A list that is indexed by CPU, with -1 for those that have no entry."""
    return [by_cpu.get(cpu, -1) for cpu in range(max(by_cpu, default=0) + 1)]


class Workers:
    """A team's running threads, and where they and its weights lie. It takes the arguments of `Team`."""

    def __init__(
        self,
        threads: int | None,
        nodes: Iterable[int] | None,
        cpus: Iterable[int] | None,
        memory_node: int | None,
        runtime: str,
        lookahead: bool,
    ) -> None:
        self._spare_bytes = 0
        self._spare_until = 0.0
        self._crowded_nodes: set[int] = set()  # where making room has failed, and is not tried again
        placed = nodes is not None or cpus is not None
        topology = host.allowed_topology()
        here = ctypes.CDLL(None).sched_getcpu()
        seating = choose_seats(topology, threads, nodes, cpus, memory_node=memory_node, near=here)
        self.openmp, self.runtime_reason = host.choose_runtime(runtime, placed)
        if not placed:
            seating = host.sized_like(self.openmp, seating, topology, memory_node)
        self.topology = topology
        self.seating = seating
        self.lookahead = lookahead
        self.cpus = self.seating.cpus

        # A lone thread is not pinned, or every single-threaded process would queue for the first core.
        runs_anywhere = len(self.cpus) == 1 and not placed
        # Threads that are not pinned may be anywhere, so one node is no better for them than Linux's choice.
        roams = runs_anywhere or bool(self.openmp and not placed and len(self.seating.nodes) == 1)
        self.binds = len(topology.nodes) > 1 and not (roams and memory_node is None)
        try:
            self.executor = self._start(runs_anywhere)
        except OSError as error:
            message = f"a team of {len(self.cpus)} threads {error.strerror}; ask for fewer or raise the limit"
            raise OSError(error.errno, message) from None

    def _start(self, runs_anywhere: bool) -> _core.Executor:
        topology = self.topology
        seating = self.seating
        follows_host = False
        if self.openmp:
            follows_host = seating.sized_by == host.BY_HOST or self.openmp.max_threads() == len(self.cpus)
            # The runtime would end the process for want of a thread, where this raises OSError.
            _core.try_threads((self.openmp.max_threads() if follows_host else len(self.cpus)) - 1)
        seat_of = dict.fromkeys(topology.cpus, 0) if runs_anywhere else seat_of_each_cpu(topology, self.cpus)
        return _core.Executor(
            cpus=self.cpus,
            seat_of_cpu=_as_table(seat_of),
            node_ends=seating.node_ends,
            node_of_cpu=_as_table(node_of_each_cpu(topology, seating)),
            homes=[(node if self.binds else -1, near) for node, near in homes_of(topology, seating)],
            lookahead_bytes=topology.l2_bytes * 7 // 8,
            lookahead=self.lookahead,
            crowded=len(set(self.cpus)) < len(self.cpus),
            openmp=self.openmp.entry_points() if self.openmp else [0] * 4,
            follows_host=follows_host,
        )

    @property
    def llc_bytes(self) -> int:
        """The part of the last-level caches that holds the memory of the team's nodes."""
        topology = self.topology
        return topology.llc_bytes * len(self.seating.nodes) // len({core.node for core in topology.cores})

    @once
    def _unbound_homes(self) -> dict[int, first_touch.Home]:
        """By node, those of the team's homes to which Linux will not bind pages."""
        homes = (first_touch.Home(*home) for home in homes_of(self.topology, self.seating))
        return {home.node: home for home in homes if self.binds and _core.bind_error(home.node)}

    def make_room(self, size: int, what: str) -> None:
        """As `require_room`, for weights. It also sees to it that their pages will land on their nodes."""
        self.require_room(size, what)
        for node, needed in self._needs(size).items():
            home = self._unbound_homes.get(node)
            if home and node not in self._crowded_nodes and not first_touch.make_room(home, needed):
                self._crowded_nodes.add(node)

    def bring_home(self, matrices: Iterable[_core.Matrix]) -> None:
        """Checks where new weights have landed, and moves those that are on the wrong node."""
        if not self._unbound_homes:
            return
        ranges = defaultdict(list)
        for matrix in set(matrices):
            for index, span in zip(matrix.nodes(), matrix.ranges(), strict=True):
                ranges[self.seating.nodes[index].memory_node].append(span)
        for node, home in self._unbound_homes.items():
            first_touch.bring_home(home, ranges[node])

    def require_room(self, size: int, what: str) -> None:
        """Raises MemoryError unless the team's nodes can hold `size` more bytes of `what`.

        Asking Linux takes as long as loading a small layer, so one answer serves several for a moment.
        """
        if size <= self._spare_bytes and monotonic() < self._spare_until:
            self._spare_bytes -= size
        elif self.has_room(size + _SPARE_BYTES):
            self._spare_bytes = _SPARE_BYTES
            self._spare_until = monotonic() + _SPARE_SECONDS
        else:
            self._spare_bytes = 0
            self._ask_for_room(size, what)

    def has_room(self, size: int) -> bool:
        try:
            self._ask_for_room(size, "spare bytes")
        except MemoryError:
            return False
        return True

    def _ask_for_room(self, size: int, what: str) -> None:
        memory.require_room(self._needs(size), what)

    def _needs(self, size: int) -> Counter[int]:
        """Each node's part of so many bytes."""
        needs: Counter[int] = Counter()
        for node in self.seating.nodes:
            needs[node.memory_node if self.binds else -1] += size * len(node.cpus) // len(self.cpus)
        return needs
