"""The machine as Linux describes it, cut down to what this process may use."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

_MAX_ID = 1 << 16
_DEFAULT_L2, _DEFAULT_LLC = 1 << 20, 32 << 20


@dataclass(frozen=True)
class Core:
    cpus: tuple[int, ...]  # its allowed hardware threads
    node: int
    socket: int


@dataclass(frozen=True)
class Node:
    cpus: tuple[int, ...]  # allowed or not
    socket: int | None  # None without CPUs
    has_memory: bool  # that this process may use
    distances: dict[int, int]


@dataclass(frozen=True)
class Topology:
    cores: tuple[Core, ...]  # by node, then by number
    nodes: dict[int, Node]
    numa: bool  # False if Linux lists no nodes, and one is assumed
    quota: float | None  # CPUs' worth of time
    l2_bytes: int  # a core's part of its L2
    llc_bytes: int  # of all the last-level caches that the allowed cores use

    @property
    def cpus(self) -> list[int]:
        return sorted(cpu for core in self.cores for cpu in core.cpus)

    @property
    def clusters_per_socket(self) -> int:
        """More than 1 under sub-NUMA clustering."""
        sockets = [node.socket for node in self.nodes.values() if node.socket is not None]
        return max(map(sockets.count, sockets), default=1)

    def within_quota(self, threads: int, processes: int = 1) -> int:
        """As many of these threads as each process's part of the CPU quota pays for."""
        return threads if self.quota is None else max(min(threads, int(self.quota / processes)), 1)

    def nearest_memory(self, node: int) -> int:
        distances = self.nodes[node].distances
        with_memory = [number for number, other in self.nodes.items() if other.has_memory]
        return min(with_memory, key=lambda other: (other != node, distances.get(other, 255)), default=node)


def parse_list(text: str) -> list[int]:
    """Linux's `0-3,8`."""
    numbers: set[int] = set()
    for part in filter(None, text.strip().split(",")):
        match = re.fullmatch(r"([0-9]{1,6})(?:-([0-9]{1,6}))?", part)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < _MAX_ID:
            raise ValueError(f"{part[:40]!r} is not a number or a range below {_MAX_ID}")
        numbers.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return sorted(numbers)


def read_text(path: Path) -> str:
    """Empty if the file cannot be read, as is usual in a sandbox."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _read_list(path: Path) -> list[int]:
    try:
        return parse_list(read_text(path))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, in version 1 or 2. A limit on any of them binds."""
    for line in read_text(root / "proc/self/cgroup").splitlines() or ["0::/"]:
        _, controllers, path = [*line.split(":", 2), "", ""][:3]
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            relative = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (relative, *relative.parents))


def _quota(root: Path) -> float | None:
    quotas = []
    for folder in cgroup_folders(root, "cpu"):
        words = read_text(folder / "cpu.max").split()
        words = words or [read_text(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def _caches(cpu: Path) -> Iterator[tuple[int, int, str]]:
    """The level, bytes and sharers of each data cache."""
    for index in cpu.glob("cache/index*"):
        size, level = re.fullmatch(r"([0-9]+)([KM])", read_text(index / "size")), read_text(index / "level")
        if size and level.isdecimal() and read_text(index / "type") != "Instruction":
            shift = 10 if size[2] == "K" else 20
            yield int(level), int(size[1]) << shift, read_text(index / "shared_cpu_list")


def _socket(system: Path, cpu: int) -> int:
    text = read_text(system / f"cpu/cpu{cpu}/topology/physical_package_id")
    return int(text) if text.isdecimal() else 0


def _nodes(root: Path) -> dict[int, Node]:
    system = root / "sys/devices/system"
    online = _read_list(system / "node/online")
    usable = set(_read_list(system / "node/has_memory") or online)
    if cpuset := re.search(r"(?m)^Mems_allowed_list:\s*(\S+)", read_text(root / "proc/self/status")):
        usable &= set(parse_list(cpuset[1]))
    nodes = {}
    for number in online:
        cpus = _read_list(system / f"node/node{number}/cpulist")
        distances = map(int, re.findall("[0-9]+", read_text(system / f"node/node{number}/distance")))
        socket = _socket(system, cpus[0]) if cpus else None
        by_node = dict(zip(online, distances, strict=False))
        nodes[number] = Node(tuple(cpus), socket, number in usable, by_node)
    return nodes


def read_topology(root: Path = Path("/"), allowed: Iterable[int] | None = None) -> Topology:
    """Reads `sys` and `proc` under `root`. `allowed` defaults to the affinity, which obeys the cpuset."""
    system = root / "sys/devices/system"
    cpus = set(os.sched_getaffinity(0) if allowed is None else allowed)
    cpus = cpus & set(_read_list(system / "cpu/online")) or cpus
    listed = _nodes(root)
    nodes = listed or {0: Node(tuple(sorted(cpus)), 0, True, {0: 10})}
    node_of = {cpu: number for number, node in nodes.items() for cpu in node.cpus}

    cores, taken = [], set[int]()
    for cpu in sorted(cpus):
        if cpu not in taken:  # core_id repeats on each socket, so a core is known by its threads
            on_core = _read_list(system / f"cpu/cpu{cpu}/topology/thread_siblings_list")
            siblings = {cpu, *on_core} & cpus - taken
            taken |= siblings
            cores.append(Core(tuple(sorted(siblings)), node_of.get(cpu, min(nodes)), _socket(system, cpu)))
    cores.sort(key=lambda core: core.node)

    caches = {cache for core in cores for cache in _caches(system / f"cpu/cpu{core.cpus[0]}")}
    last_level = max((level for level, _, _ in caches), default=0)
    threads_a_core = max(len(_read_list(system / f"cpu/cpu{min(cpus)}/topology/thread_siblings_list")), 1)
    l2s = [(size, len(parse_list(users)) // threads_a_core) for level, size, users in caches if level == 2]
    l2_bytes = min((size // max(sharing, 1) for size, sharing in l2s), default=_DEFAULT_L2)
    llc_bytes = sum(size for level, size, _ in caches if level == last_level) or _DEFAULT_LLC
    topology = Topology(tuple(cores), nodes, bool(listed), _quota(root), l2_bytes, llc_bytes)
    # Linux lists one L3 for a socket, but under sub-NUMA clustering a cluster uses only its own part.
    if (count := sum(level == last_level for level, _, _ in caches)) == len({core.socket for core in cores}):
        used = len({core.node for core in cores}) / (count * topology.clusters_per_socket)
        return replace(topology, llc_bytes=int(llc_bytes * used))
    return topology
