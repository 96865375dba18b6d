"""Keeps weights on their nodes where Linux refuses to bind them, as it does in a default container.

A page then goes to the node of the thread that first touches it, but only while that node has free memory.
Linux drops none of a node's page cache for it as long as another node has some.
"""

import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from intelgemm import _core
from intelgemm._machine import memory

_STEP_BYTES_FOR_A_CPU = 8 << 20
_UNTOUCHED_SHARE = 1 / 32  # well under one node's share, which is a sixth on a Xeon 6980P
_TOLERANCE = 0.02  # of a node's weights
_ATTEMPTS = 2

Range = tuple[int, int]  # an address and a size


class Home(NamedTuple):
    node: int
    cpus: Sequence[int]  # whose first touch puts a page there


def make_room(home: Home, size: int) -> bool:
    """Has Linux drop page cache until so many bytes of the node are free. Returns whether they are.

    No call does that without privileges. So this takes ballast until the other nodes are full too, and Linux
    must drop some. It stops while a safe part of what the process could get is left.
    """
    size += memory.kept_free(home.node)
    start = memory.memory_of_node(home.node)
    if start is None or start.free >= size:
        return True
    # A quarter of the cache at least, so that layers which come one by one seldom need it again.
    wanted = max(size - start.free, start.cached // 4)
    step = _STEP_BYTES_FOR_A_CPU * len(home.cpus)
    floor = int((memory.room_in_process() or 0) * _UNTOUCHED_SHARE) + step
    ballast = []
    now = start
    while start.cached - now.cached < wanted and home.cpus and (memory.room_in_process() or 0) > floor:
        ballast.append(_core.Ballast(step, home.cpus))
        now = memory.memory_of_node(home.node) or now
    return start.free + start.cached - now.cached >= size


def _strays(node: int, ranges: Iterable[Range]) -> tuple[list[Range], float]:
    """The ranges whose mappings have pages on other nodes, and about how many of their bytes lie there."""
    mappings = memory.Mappings()
    away = [((address, size), 1 - mappings.shares_at(address).get(node, 0)) for address, size in ranges]
    return [each for each, share in away if share > 0], sum(size * share for (_, size), share in away)


def bring_home(home: Home, ranges: Sequence[Range]) -> None:
    """Moves weights that have landed on other nodes. No other thread may be using them."""
    total = sum(size for _, size in ranges)
    # A huge page at either end may be shared with others, and stays.
    allowed = _TOLERANCE * total + 2 * _core.HUGE_PAGE
    for attempt in range(_ATTEMPTS + 1):
        strays, size = _strays(home.node, ranges)
        if size <= allowed:
            return
        if attempt < _ATTEMPTS:
            make_room(home, int(size))
            _core.touch_again(strays, home.cpus)
    problem = f"{size / total:.0%} of the weights for node {home.node} lie on other nodes, which slows decode"
    advice = "Allow mbind, as Docker's --cap-add SYS_NICE does, or free that node's memory"
    warnings.warn(f"{problem}. {advice}", RuntimeWarning, stacklevel=2)
