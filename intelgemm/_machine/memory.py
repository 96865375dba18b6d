"""How much memory is left, and what Linux says of the pages that we have."""

import mmap
import re
from bisect import bisect
from collections import Counter
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from intelgemm._machine.topology import cgroup_folders, read_text

# Linux keeps a reserve on each node, and an arena fills by whole huge pages.
_RESERVE_BYTES = 16 << 20
_RESERVE_SHARE = 0.01


class _CgroupFiles(NamedTuple):
    limit: str
    used: str
    stat_prefix: str  # of the counts in memory.stat that include the cgroup's children


_CGROUP_VERSIONS = (
    _CgroupFiles(limit="memory.max", used="memory.current", stat_prefix=""),
    # Past this one, Linux slows the process down to a crawl.
    _CgroupFiles(limit="memory.high", used="memory.current", stat_prefix=""),
    _CgroupFiles(limit="memory.limit_in_bytes", used="memory.usage_in_bytes", stat_prefix="total_"),
)


def _sizes(path: Path) -> Counter[str]:
    """The fields of a meminfo file, in bytes."""
    return Counter({name: int(kb) << 10 for name, kb in re.findall(r"(\S+):\s+(\d+) kB", read_text(path))})


@cache
def kept_free(node: int) -> int:
    """The bytes of a node that Linux keeps free. It would rather put a process's pages elsewhere."""
    pages = 0
    for zone in re.split(r"(?m)^(?=Node )", read_text(Path("/proc/zoneinfo"))):
        found = re.match(
            rf"Node {node},.*?\shigh +(\d+).*?managed +(\d+).*?protection: \(([\d, ]+)\)", zone, re.DOTALL
        )
        if found:
            for_lower_zones = max(map(int, found[3].split(",")))
            pages += min(int(found[1]) + for_lower_zones, int(found[2]))
    return pages * mmap.PAGESIZE


class NodeMemory(NamedTuple):
    free: int  # beyond the reserve, so it may be negative
    cached: int  # the page cache that Linux could drop


def memory_of_node(node: int, root: Path = Path("/")) -> NodeMemory | None:
    sizes = _sizes(root / f"sys/devices/system/node/node{node}/meminfo")
    if not sizes:
        return None
    return NodeMemory(
        free=sizes["MemFree"] - _RESERVE_BYTES - int(_RESERVE_SHARE * sizes["MemTotal"]),
        cached=sizes["Active(file)"] + sizes["Inactive(file)"] - sizes["Dirty"],
    )


def _room_in_cgroup(folder: Path, files: _CgroupFiles) -> int | None:
    """None if it has no limit. Its page cache counts as room, since Linux would drop that."""
    limit = read_text(folder / files.limit)
    if not limit.isdecimal():
        return None
    used = int(read_text(folder / files.used) or 0)
    stat = read_text(folder / "memory.stat")
    cached = re.findall(rf"(?m)^{files.stat_prefix}(?:in)?active_file (\d+)", stat)
    return int(limit) - used + sum(map(int, cached))


def room_in_process(root: Path = Path("/")) -> int | None:
    """The bytes that the machine and every cgroup above us can still give. Swap is too slow to count."""
    sizes = _sizes(root / "proc/meminfo")
    rooms = [sizes["MemAvailable"]] if "MemAvailable" in sizes else []
    for folder in cgroup_folders(root, "memory"):
        for files in _CGROUP_VERSIONS:
            room = _room_in_cgroup(folder, files)
            if room is not None:
                rooms.append(room)
    return min(rooms) - _RESERVE_BYTES if rooms else None


def require_room(needs: dict[int, int], what: str, root: Path = Path("/")) -> None:
    """Raises MemoryError where touching the pages would bring the OOM killer.

    `needs` has the bytes for each node, and node -1 is any node.
    """

    def require(place: str, size: int, room: int | None) -> None:
        if room is not None and size > room:
            left = max(room, 0) / 1e6
            raise MemoryError(f"{what} need {size / 1e6:.1f} MB, but {place} has room for {left:.1f} MB")

    for node, size in needs.items():
        found = memory_of_node(node, root) if node >= 0 else None
        if found:
            require(f"node {node}", size, found.free + found.cached)
    require("this process", sum(needs.values()), room_in_process(root))


class Mappings:
    """The nodes of this process's mappings now. Linux tells that even where it refuses NUMA calls."""

    def __init__(self) -> None:
        self._lines = read_text(Path("/proc/self/numa_maps")).splitlines()
        self._starts = [int(line.split()[0], 16) for line in self._lines]
        self._shares: dict[int, dict[int, float]] = {}

    def shares_at(self, address: int) -> dict[int, float]:
        """The part of the mapping's pages that lies on each node."""
        index = bisect(self._starts, address) - 1
        if index not in self._shares:
            found = re.findall(r"\bN(\d+)=(\d+)", self._lines[index] if index >= 0 else "")
            pages = {int(node): int(count) for node, count in found} or {0: 1}
            self._shares[index] = {node: count / sum(pages.values()) for node, count in pages.items()}
        return self._shares[index]


def placement_by_mapping(ranges: Iterable[tuple[int, int]]) -> dict[int, int]:
    """Estimates the bytes on each node of some (address, size) ranges, for hosts that refuse move_pages.

    Each range is taken to lie as its whole mapping does.
    """
    mappings = Mappings()
    totals: Counter[int] = Counter()
    for address, size in ranges:
        totals.update({node: int(size * share) for node, share in mappings.shares_at(address).items()})
    return dict(sorted(totals.items()))


def huge_share(address: int) -> float:
    """The part of the mapping at this address that is resident in huge pages."""
    pattern = r"(?P<start>\w+)-(?P<end>\w+).*?\nRss:\s+(?P<resident>\d+).*?\nAnonHugePages:\s+(?P<huge>\d+)"
    for entry in re.split(r"\n(?=[0-9a-f]+-)", read_text(Path("/proc/self/smaps"))):
        found = re.match(pattern, entry, re.DOTALL)
        if found and int(found["start"], 16) <= address < int(found["end"], 16):
            return int(found["huge"]) / max(int(found["resident"]), 1)
    return 0.0


def numa_balancing(root: Path = Path("/")) -> bool:
    """Whether Linux moves pages between nodes by itself."""
    return read_text(root / "proc/sys/kernel/numa_balancing") in ("1", "3")


def huge_page_mode() -> str:
    found = re.search(r"\[(\w+)\]", read_text(Path("/sys/kernel/mm/transparent_hugepage/enabled")))
    return found[1] if found else "unavailable"
