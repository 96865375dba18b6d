"""How much memory is left, and what Linux says of the pages that we have."""

import re
from collections import Counter
from collections.abc import Iterable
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
    _CgroupFiles(limit="memory.limit_in_bytes", used="memory.usage_in_bytes", stat_prefix="total_"),
)


def _sizes(path: Path) -> Counter[str]:
    """The fields of a meminfo file, in bytes."""
    return Counter({name: int(kb) << 10 for name, kb in re.findall(r"(\S+):\s+(\d+) kB", read_text(path))})


def _room_on_node(root: Path, node: int) -> int | None:
    sizes = _sizes(root / f"sys/devices/system/node/node{node}/meminfo")
    if not sizes:
        return None
    free = sizes["MemFree"] + sizes["Active(file)"] + sizes["Inactive(file)"] - sizes["Dirty"]
    return free - _RESERVE_BYTES - int(_RESERVE_SHARE * sizes["MemTotal"])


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
    """The bytes that the machine and every cgroup above us can still give."""
    sizes = _sizes(root / "proc/meminfo")
    rooms = [sizes["MemAvailable"] + sizes["SwapFree"]] if "MemAvailable" in sizes else []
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
        if node >= 0:
            require(f"node {node}", size, _room_on_node(root, node))
    require("this process", sum(needs.values()), room_in_process(root))


def placement_by_mapping(ranges: Iterable[tuple[int, int]]) -> dict[int, int]:
    """Estimates the bytes on each node of some (address, size) ranges, for hosts that refuse move_pages.

    Each range is taken to lie as its whole mapping does.
    """
    lines = read_text(Path("/proc/self/numa_maps")).splitlines()
    mappings = [(int(line.split()[0], 16), line) for line in lines]
    totals: Counter[int] = Counter()
    for address, size in ranges:
        _, line = max(((start, line) for start, line in mappings if start <= address), default=(0, ""))
        pages = {int(node): int(count) for node, count in re.findall(r"\bN(\d+)=(\d+)", line)} or {0: 1}
        totals.update({node: size * count // sum(pages.values()) for node, count in pages.items()})
    return dict(sorted(totals.items()))


def huge_share(address: int) -> float:
    """The part of the mapping at this address that is resident in huge pages."""
    pattern = r"(?P<start>\w+)-(?P<end>\w+).*?\nRss:\s+(?P<resident>\d+).*?\nAnonHugePages:\s+(?P<huge>\d+)"
    for entry in re.split(r"\n(?=[0-9a-f]+-)", read_text(Path("/proc/self/smaps"))):
        found = re.match(pattern, entry, re.DOTALL)
        if found and int(found["start"], 16) <= address < int(found["end"], 16):
            return int(found["huge"]) / max(int(found["resident"]), 1)
    return 0.0


def huge_page_mode() -> str:
    found = re.search(r"\[(\w+)\]", read_text(Path("/sys/kernel/mm/transparent_hugepage/enabled")))
    return found[1] if found else "unavailable"
