"""Finds the process's OpenMP runtime. Two of them would each start a pool, and fight for the cores."""

import ctypes
import os
import re
from dataclasses import dataclass
from pathlib import Path

from intelgemm._base.checks import extra
from intelgemm._machine.topology import read_text

_LIBRARY = re.compile(r"/[^\n]*/lib(?:gomp|iomp5|omp)[-.][^/\n]*$", re.MULTILINE)
_FLAGS_FIELD = 6  # of /proc/self/stat, after the command's name
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC


@dataclass(frozen=True)
class Runtime:
    """An OpenMP library that this process has loaded."""

    name: str
    library: ctypes.CDLL

    def entry_points(self) -> list[int]:
        """The addresses of the functions that the extension calls, with 0 for a missing one."""
        names = "GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads", "omp_get_max_threads"
        return [_address(self.library, name) for name in names]

    def max_threads(self) -> int:
        return int(self.library.omp_get_max_threads())

    def place_cpus(self) -> set[int]:
        """The CPUs that the process was allowed before the runtime pinned the calling thread to one place."""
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
    # Among several, the one whose symbols are global is the one that gets called.
    visible = _address(ctypes.CDLL(None), "GOMP_parallel")
    usable = [runtime for runtime in runtimes if all(runtime.entry_points())]
    return min(usable, key=lambda runtime: runtime.entry_points()[0] != visible, default=None)


def intel_library() -> Path | None:
    """Finds Intel's runtime. Its wheel puts it in the environment's lib folder, outside site-packages."""
    from importlib import metadata

    try:
        files = metadata.files("intel-openmp") or []
    except metadata.PackageNotFoundError:
        return None
    return next((Path(file.locate()).resolve() for file in files if file.name == "libiomp5.so"), None)


def load_intel() -> Runtime:
    path = intel_library()
    if path is None:
        advice = f"import torch first, or get {extra('openmp')}"
        raise ValueError(f"runtime is 'openmp', but no OpenMP runtime is loaded: {advice}")
    # Global, so that libraries loaded later bind to it and start no pool of their own.
    return Runtime(path.name, ctypes.CDLL(str(path), os.RTLD_GLOBAL))


def in_forked_child() -> bool:
    """Whether this process was forked without exec. Linux is asked, as that may precede our import."""
    fields = read_text(Path("/proc/self/stat")).rpartition(")")[2].split()
    return len(fields) > _FLAGS_FIELD and bool(int(fields[_FLAGS_FIELD]) & _FORKED_WITHOUT_EXEC)
