"""What the process around us means for a team: its CPUs, its size, and whose threads it runs on."""

import os
import warnings
from dataclasses import replace

from intelgemm import _core
from intelgemm._machine import openmp
from intelgemm._machine.openmp import Runtime
from intelgemm._machine.seating import BY_CORES, Seating, choose_seats
from intelgemm._machine.topology import Topology, read_topology

BY_HOST = "as many as the host's OpenMP, and at most one a core"


def allowed_topology() -> Topology:
    """The machine as this process may use it, even if OpenMP has since pinned the calling thread."""
    host = openmp.loaded()
    return read_topology(allowed=os.sched_getaffinity(0) | (host.place_cpus() if host else set()))


def choose_runtime(runtime: str, placed: bool) -> tuple[Runtime | None, str]:
    """The OpenMP runtime to borrow, or None for threads of our own, and why."""
    if runtime == "native":
        return None, "as asked"
    host = openmp.loaded()
    if host and host.name.startswith("libgomp") and openmp.in_forked_child():
        if runtime == "openmp":
            problem = f"using native threads, as {host.name} may hang in a forked child"
            warnings.warn(problem, RuntimeWarning, stacklevel=3)
        return None, f"{host.name} may hang in a forked child"
    if runtime == "openmp":
        return host or openmp.load_intel(), "as asked"
    if placed:
        return None, "nodes or cpus were given"
    return host, "the host uses OpenMP" if host else "the host has loaded no OpenMP runtime"


def sized_like(host: Runtime | None, seating: Seating, topology: Topology, node: int | None) -> Seating:
    """Gives a team of the default size as many threads as the host's OpenMP has, but at most one a core.

    It is for a team that was given no nodes or CPUs. `node` is its `memory_node`.
    """
    if host is None or seating.sized_by != BY_CORES:
        return seating
    # The runtime counted the CPUs when it was loaded, and the process may have lost some since.
    threads = min(host.max_threads(), len(topology.cores), _core.MAX_THREADS)
    return replace(choose_seats(topology, threads, memory_node=node), sized_by=BY_HOST)
