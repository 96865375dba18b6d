"""Finds the process's OpenMP runtime. Two of them would each start a pool, and fight for the cores."""

import ctypes
import os
import re
from dataclasses import dataclass
from pathlib import Path

from intelgemm._base.checks import extra
from intelgemm._machine.topology import read_text

_LIBRARY = re.compile(r"/[^\n]*/lib(?:gomp|iomp5|omp)[-.][^/\n]*$", re.MULTILINE)
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC


@dataclass(frozen=True)
class Runtime:
    name: str
    library: ctypes.CDLL

    def entry_points(self) -> list[int]:
        names = "GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads", "omp_get_max_threads"
        return [_address(self.library, name) for name in names]

    def max_threads(self) -> int:
        return int(self.library.omp_get_max_threads())

    def place_cpus(self) -> set[int]:
        """What the process was allowed before the runtime pinned the calling thread to one place."""
        if not hasattr(self.library, "omp_get_place_proc_ids") or not self.library.omp_get_proc_bind():
            return set()
        cpus: set[int] = set()
        for place in range(self.library.omp_get_num_places()):
            ids = (ctypes.c_int * self.library.omp_get_place_num_procs(place))()
            self.library.omp_get_place_proc_ids(place, ids)
            cpus.update(ids)
        return cpus


def _address(library: ctypes.CDLL, symbol: str) -> int:
    return ctypes.cast(getattr(library, symbol, None) or 0, ctypes.c_void_p).value or 0


def loaded() -> Runtime | None:
    """The runtime that the host's parallel code binds to, if it has one."""
    runtimes = []
    for path in dict.fromkeys(_LIBRARY.findall(read_text(Path("/proc/self/maps")))):
        try:
            runtimes.append(Runtime(Path(path).name, ctypes.CDLL(path, os.RTLD_NOLOAD)))
        except OSError:
            continue  # mapped as data, or deleted since
    visible = _address(ctypes.CDLL(None), "GOMP_parallel")
    usable = [runtime for runtime in runtimes if all(runtime.entry_points())]
    return min(usable, key=lambda runtime: runtime.entry_points()[0] != visible, default=None)


def intel_library() -> Path | None:
    """The wheel puts it in the environment's lib folder, outside site-packages."""
    from importlib import metadata

    try:
        files = metadata.files("intel-openmp") or []
    except metadata.PackageNotFoundError:
        return None
    return next((Path(file.locate()).resolve() for file in files if file.name == "libiomp5.so"), None)


def load_intel() -> Runtime:
    if (path := intel_library()) is None:
        advice = f"import torch first, or get {extra('openmp')}"
        raise ValueError(f"runtime is 'openmp', but no OpenMP runtime is loaded: {advice}")
    # Global, so that libraries loaded later bind to it and start no pool of their own.
    return Runtime(path.name, ctypes.CDLL(str(path), os.RTLD_GLOBAL))


def in_forked_child() -> bool:
    """Asks Linux, since the fork may have come before our import."""
    fields = read_text(Path("/proc/self/stat")).rpartition(")")[2].split()
    return len(fields) > 6 and bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)
