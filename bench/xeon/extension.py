"""Builds the product's extension around the model, and puts it in the place of the real one."""

import ctypes
import importlib.util
import os
import re
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
CPP = ROOT / "cpp"

# Every load and store in these folders passes through the model, which also replaces two of their files.
_TRACED_FOLDERS = ("runtime", "schedule", "program", "ops", "decoder")
_REPLACED_FILES = ("runtime/cpu.cpp", "runtime/thread.cpp")
_UNUSED_BINDINGS = ("c_interface", "measuring")  # unused_parts.cpp stands in for these
_WRAPPED = (
    *("sched_getcpu", "sched_yield", "usleep", "syscall"),
    "_ZNSt6chrono3_V212steady_clock3nowEv",
    "_ZN9intelgemm4Team3runERNS_11StageSourceE",
    "_ZN9intelgemm7Program7restartEPNS_5TraceE",
)
_WRAPPED_IN_VIRTUAL_TIME = ("memcpy", "memmove", "memset")
_INSTRUMENTED = ["-O2", "-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0"]
_KEEP_INLINE = ["-fkeep-inline-functions", "-Wno-tsan"]
# The first keeps the model's own loops from becoming calls of memset, which it would then charge for.
_MODEL_FLAGS = ["-fno-tree-loop-distribute-patterns", "-O2", "-fno-semantic-interposition", "-Wall"]


def _write_shadow(folder: Path) -> None:
    """A header that is found before the product's, for the one thing that no macro in hooks.h can reach."""
    lines, count = re.subn(
        r'asm volatile\("prefetchw.*', "xeon_prefetch(address, true);", (CPP / "runtime/lines.h").read_text()
    )
    if count != 1:
        raise SystemExit("runtime/lines.h no longer has the one prefetchw that the simulator replaces")
    (folder / "runtime").mkdir(parents=True, exist_ok=True)
    (folder / "runtime/lines.h").write_text(lines)


def _is_stale(target: Path) -> bool:
    """By the list of sources and headers that the compiler left beside it."""
    if not target.exists():
        return True
    sources = [Path(word) for word in target.with_suffix(".d").read_text().split()[1:] if word != "\\"]
    own = [path for path in sources if not path.is_relative_to(target.parents[1])]
    own += [CPP / "runtime/lines.h", Path(__file__)]
    return any(not path.exists() or path.stat().st_mtime > target.stat().st_mtime for path in own)


def build(folder: Path, real_time: bool) -> Path:
    own, shared = folder / ("real" if real_time else "virtual"), folder / "shared"
    _write_shadow(folder / "include")
    includes = [folder / "include", CPP, pybind11.get_include(), sysconfig.get_paths()["include"]]
    compiler = ["g++", "-std=c++17", "-fPIC", "-MMD", "-include", HERE / "hooks.h"]
    compiler += [f"-I{path}" for path in includes]

    def compiled(source: Path, to: Path, flags: list[str]) -> Path:
        to.mkdir(exist_ok=True)
        target = to / f"{source.parent.name}-{source.stem}.o"
        if _is_stale(target):
            subprocess.run([*compiler, *flags, "-c", source, "-o", target], check=True)
        return target

    traced = [path for name in _TRACED_FOLDERS for path in sorted((CPP / name).glob("*.cpp"))]
    traced = [path for path in traced if not any(map(path.match, _REPLACED_FILES))]
    bindings = [path for path in sorted((CPP / "api").glob("*.cpp")) if path.stem not in _UNUSED_BINDINGS]
    plain = [*bindings, HERE / "unused_parts.cpp"]
    plain += sorted((CPP / "formats").glob("*.cpp"))
    hidden = "-fvisibility=hidden"
    tracing = [hidden, *(["-O3"] if real_time else _INSTRUMENTED)]
    # The traced files come first, so that the linker keeps their copies of inline functions.
    jobs = [(path, own, tracing) for path in traced]
    jobs += [(HERE / "inline_parts.cpp", own, [*tracing, *_KEEP_INLINE])]
    jobs += [(path, shared, [hidden, "-O0" if path.parent.name != "formats" else "-O2"]) for path in plain]
    jobs += [(HERE / "machine.cpp", own, _MODEL_FLAGS + ["-DXEON_REAL_TIME"] * real_time)]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        objects = list(pool.map(lambda job: compiled(*job), jobs))

    library = own / "_core.so"
    if not library.exists() or any(each.stat().st_mtime > library.stat().st_mtime for each in objects):
        wrapped = _WRAPPED + (() if real_time else _WRAPPED_IN_VIRTUAL_TIME)
        flags = ["-shared", "-Wl,-Bsymbolic", *(f"-Wl,--wrap={name}" for name in wrapped)]
        subprocess.run(["g++", *flags, *objects, "-o", library], check=True)
    return library


def install(library: Path) -> ctypes.CDLL:
    """From now on `import intelgemm` gives this checkout's package, on that extension."""
    spec = importlib.util.spec_from_file_location("intelgemm._core", library)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    sys.path.insert(0, str(ROOT))
    return ctypes.CDLL(str(library))
