"""How much memory is left, and what Linux says of the pages that we have."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from intelgemm._machine.topology import cgroup_folders, read_text

# Linux keeps a reserve on each node, and an arena fills by whole huge pages.
_RESERVE_BYTES, _RESERVE_SHARE = 16 << 20, 0.01


def _sizes(path: Path) -> Counter[str]:
    return Counter({name: int(kb) << 10 for name, kb in re.findall(r"(\S+):\s+(\d+) kB", read_text(path))})


def _room_on_node(root: Path, node: int) -> int | None:
    sizes = _sizes(root / f"sys/devices/system/node/node{node}/meminfo")
    if not sizes:
        return None
    free = sizes["MemFree"] + sizes["Active(file)"] + sizes["Inactive(file)"] - sizes["Dirty"]
    return free - _RESERVE_BYTES - int(_RESERVE_SHARE * sizes["MemTotal"])


def room_in_process(root: Path = Path("/")) -> int | None:
    """The bytes that the machine and every cgroup above us can still give."""
    sizes = _sizes(root / "proc/meminfo")
    rooms = [sizes["MemAvailable"] + sizes["SwapFree"]] if "MemAvailable" in sizes else []
    for folder in cgroup_folders(root, "memory"):
        for limit_file, used_file in (("max", "current"), ("limit_in_bytes", "usage_in_bytes")):
            if (limit := read_text(folder / f"memory.{limit_file}")).isdecimal():
                prefix = "" if limit_file == "max" else "total_"  # version 1 counts the children apart
                stat = read_text(folder / "memory.stat")
                cached = re.findall(rf"(?m)^{prefix}(?:in)?active_file (\d+)", stat)
                used = int(read_text(folder / f"memory.{used_file}") or 0)
                rooms.append(int(limit) - used + sum(map(int, cached)))
    return min(rooms) - _RESERVE_BYTES if rooms else None


def require_room(needs: dict[int, int], what: str, root: Path = Path("/")) -> None:
    """Raises MemoryError where touching the pages would bring the OOM killer. Node -1 is any node."""
    places = [(f"node {node}", size, _room_on_node(root, node)) for node, size in needs.items() if node >= 0]
    for place, size, room in [*places, ("this process", sum(needs.values()), room_in_process(root))]:
        if room is not None and size > room:
            left = max(room, 0) / 1e6
            raise MemoryError(f"{what} need {size / 1e6:.1f} MB, but {place} has room for {left:.1f} MB")


def placement_by_mapping(ranges: Iterable[tuple[int, int]]) -> dict[int, int]:
    """For hosts that refuse move_pages: each range is taken to lie as its whole mapping does."""
    lines = read_text(Path("/proc/self/numa_maps")).splitlines()
    mappings = [(int(line.split()[0], 16), line) for line in lines]
    totals: Counter[int] = Counter()
    for address, size in ranges:
        _, line = max((mapping for mapping in mappings if mapping[0] <= address), default=(0, ""))
        pages = {int(node): int(count) for node, count in re.findall(r"\bN(\d+)=(\d+)", line)} or {0: 1}
        totals.update({node: size * count // sum(pages.values()) for node, count in pages.items()})
    return dict(sorted(totals.items()))


def huge_share(address: int) -> float:
    """The part of the mapping at this address that is resident in huge pages."""
    for entry in re.split(r"\n(?=[0-9a-f]+-)", read_text(Path("/proc/self/smaps"))):
        found = re.match(r"(\w+)-(\w+).*?\nRss:\s+(\d+).*?\nAnonHugePages:\s+(\d+)", entry, re.DOTALL)
        if found and int(found[1], 16) <= address < int(found[2], 16):
            return int(found[4]) / max(int(found[3]), 1)
    return 0.0


def huge_page_mode() -> str:
    found = re.search(r"\[(\w+)\]", read_text(Path("/sys/kernel/mm/transparent_hugepage/enabled")))
    return found[1] if found else "unavailable"
