"""The machine as Linux describes it, cut down to what this process may use."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

_MAX_ID = 1 << 16
_DEFAULT_L2 = 1 << 20
_DEFAULT_LLC = 32 << 20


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
        """The most nodes with CPUs that a socket has. It is more than 1 under sub-NUMA clustering."""
        return _clusters_per_socket(self.nodes)

    def within_quota(self, threads: int, processes: int = 1) -> int:
        """As many of these threads as each process's part of the CPU quota pays for."""
        return threads if self.quota is None else max(min(threads, int(self.quota / processes)), 1)

    def nearest_memory(self, node: int) -> int:
        """The node itself if it has memory, or else the nearest that does."""
        distances = self.nodes[node].distances
        with_memory = [number for number, other in self.nodes.items() if other.has_memory]
        return min(with_memory, key=lambda other: (other != node, distances.get(other, 255)), default=node)


class _Cache(NamedTuple):
    level: int
    size: int
    sharers: str  # the CPUs, as Linux lists them


def _clusters_per_socket(nodes: dict[int, Node]) -> int:
    sockets = [node.socket for node in nodes.values() if node.socket is not None]
    return max(map(sockets.count, sockets), default=1)


def parse_list(text: str) -> list[int]:
    """Parses a list of numbers as Linux writes it: `0-3,8`."""
    numbers: set[int] = set()
    for part in filter(None, text.strip().split(",")):
        match = re.fullmatch(r"([0-9]{1,6})(?:-([0-9]{1,6}))?", part)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < _MAX_ID:
            raise ValueError(f"{part[:40]!r} is not a number or a range below {_MAX_ID}")
        numbers.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return sorted(numbers)


def read_text(path: Path) -> str:
    """A system file's text. It is empty if the file cannot be read, as is usual in a sandbox."""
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
        _, _, after_number = line.partition(":")
        controllers, _, path = after_number.partition(":")
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            relative = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (relative, *relative.parents))


def _quota(root: Path) -> float | None:
    """The CPUs' worth of time that the strictest cgroup allows."""
    quotas = []
    for folder in cgroup_folders(root, "cpu"):
        words = read_text(folder / "cpu.max").split()
        if not words:  # version 1
            words = [read_text(folder / "cpu.cfs_quota_us"), read_text(folder / "cpu.cfs_period_us")]
        if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
            quota, period = map(int, words)
            quotas.append(quota / period)
    return min(quotas, default=None)


def _data_caches(system: Path, cpu: int) -> Iterator[_Cache]:
    for index in (system / f"cpu/cpu{cpu}").glob("cache/index*"):
        size = re.fullmatch(r"([0-9]+)([KM])", read_text(index / "size"))
        level = read_text(index / "level")
        if size and level.isdecimal() and read_text(index / "type") != "Instruction":
            shift = 10 if size[2] == "K" else 20
            yield _Cache(int(level), int(size[1]) << shift, read_text(index / "shared_cpu_list"))


def _siblings(system: Path, cpu: int) -> list[int]:
    """The hardware threads of this CPU's core."""
    return _read_list(system / f"cpu/cpu{cpu}/topology/thread_siblings_list")


def _socket(system: Path, cpu: int) -> int:
    text = read_text(system / f"cpu/cpu{cpu}/topology/physical_package_id")
    return int(text) if text.isdecimal() else 0


def _nodes(root: Path) -> dict[int, Node]:
    system = root / "sys/devices/system"
    online = _read_list(system / "node/online")
    usable = set(_read_list(system / "node/has_memory") or online)
    cpuset = re.search(r"(?m)^Mems_allowed_list:\s*(\S+)", read_text(root / "proc/self/status"))
    if cpuset:
        usable &= set(parse_list(cpuset[1]))
    nodes = {}
    for number in online:
        cpus = _read_list(system / f"node/node{number}/cpulist")
        distances = map(int, re.findall("[0-9]+", read_text(system / f"node/node{number}/distance")))
        nodes[number] = Node(
            cpus=tuple(cpus),
            socket=_socket(system, cpus[0]) if cpus else None,
            has_memory=number in usable,
            distances=dict(zip(online, distances, strict=False)),
        )
    return nodes


def _cores(system: Path, cpus: set[int], nodes: dict[int, Node]) -> list[Core]:
    """Groups the CPUs into cores. A core is known by its threads, since core_id repeats on each socket."""
    node_of = {cpu: number for number, node in nodes.items() for cpu in node.cpus}
    cores = []
    left = set(cpus)
    for cpu in sorted(cpus):
        if cpu in left:
            threads = {cpu, *_siblings(system, cpu)} & left
            left -= threads
            cores.append(Core(tuple(sorted(threads)), node_of.get(cpu, min(nodes)), _socket(system, cpu)))
    return sorted(cores, key=lambda core: core.node)


def _l2_bytes(caches: set[_Cache], threads_per_core: int) -> int:
    """The least L2 that a core has, where those that share one divide it."""
    parts = []
    for cache in caches:
        if cache.level == 2:
            sharing_cores = len(parse_list(cache.sharers)) // threads_per_core
            parts.append(cache.size // max(sharing_cores, 1))
    return min(parts, default=_DEFAULT_L2)


def _llc_bytes(caches: set[_Cache], cores: list[Core], nodes: dict[int, Node]) -> int:
    last_level = max((cache.level for cache in caches), default=0)
    sizes = [cache.size for cache in caches if cache.level == last_level]
    total = sum(sizes) or _DEFAULT_LLC
    if len(sizes) != len({core.socket for core in cores}):
        return total
    # Linux lists one L3 for a socket, but under sub-NUMA clustering a cluster uses only its own part.
    used = len({core.node for core in cores}) / (len(sizes) * _clusters_per_socket(nodes))
    return int(total * used)


def read_topology(root: Path = Path("/"), allowed: Iterable[int] | None = None) -> Topology:
    """Reads `sys` and `proc` under `root`. `allowed` defaults to the affinity, which obeys the cpuset."""
    system = root / "sys/devices/system"
    cpus = set(os.sched_getaffinity(0) if allowed is None else allowed)
    online = cpus & set(_read_list(system / "cpu/online"))
    if online:  # a sandbox may list none
        cpus = online
    listed = _nodes(root)
    nodes = listed or {0: Node(cpus=tuple(sorted(cpus)), socket=0, has_memory=True, distances={0: 10})}
    cores = _cores(system, cpus, nodes)
    caches = {cache for core in cores for cache in _data_caches(system, core.cpus[0])}
    threads_per_core = max(len(_siblings(system, min(cpus))), 1)
    return Topology(
        cores=tuple(cores),
        nodes=nodes,
        numa=bool(listed),
        quota=_quota(root),
        l2_bytes=_l2_bytes(caches, threads_per_core),
        llc_bytes=_llc_bytes(caches, cores, nodes),
    )
