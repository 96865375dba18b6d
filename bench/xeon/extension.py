"""Builds the product's extension around the model, and puts it in the place of the real one."""

import ctypes
import importlib.util
import os
import re
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pybind11

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
CPP = ROOT / "cpp"

# Every load and store in these folders passes through the model, which also replaces two of their files.
_TRACED_FOLDERS = ("runtime", "schedule", "program", "ops", "decoder")
_REPLACED_FILES = ("runtime/cpu.cpp", "runtime/thread.cpp")
_UNUSED_BINDINGS = ("c_interface", "loading", "measuring")  # unused_parts.cpp stands in for these
# The linker sends calls of these to the model, but only calls from one source file into another.
_WRAPPED = (
    *("sched_getcpu", "sched_yield", "usleep", "syscall"),
    "_ZNSt6chrono3_V212steady_clock3nowEv",  # std::chrono::steady_clock::now
    "_ZN9intelgemm4Team3runERNS_11StageSourceE",  # Team::run
    "_ZN9intelgemm7Program7restartEPNS_5TraceE",  # Program::restart
)
_WRAPPED_IN_VIRTUAL_TIME = ("memcpy", "memmove", "memset")
_HIDDEN = "-fvisibility=hidden"
_INSTRUMENTED = ("-O2", "-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0")
_KEEP_INLINE = ("-fkeep-inline-functions", "-Wno-tsan")
# The first keeps the model's own loops from becoming calls of memset, which it would then charge for.
_MODEL_FLAGS = ("-fno-tree-loop-distribute-patterns", "-O2", "-fno-semantic-interposition", "-Wall")


def _write_shadow(folder: Path) -> None:
    """Writes a header that is found before the product's, for the one thing that hooks.h cannot reach."""
    lines, count = re.subn(
        r'asm volatile\("prefetchw.*', "xeon_prefetch(address, true);", (CPP / "runtime/lines.h").read_text()
    )
    if count != 1:
        raise SystemExit("runtime/lines.h no longer has the one prefetchw that the simulator replaces")
    (folder / "runtime").mkdir(parents=True, exist_ok=True)
    (folder / "runtime/lines.h").write_text(lines)


@dataclass(frozen=True)
class _Unit:
    """A source file, and how to compile it."""

    source: Path
    folder: Path
    flags: tuple[str, ...]

    @property
    def target(self) -> Path:
        return self.folder / f"{self.source.parent.name}-{self.source.stem}.o"


def _is_stale(target: Path) -> bool:
    """Whether a file has changed that the compiler listed beside the object."""
    if not target.exists():
        return True
    listed = [Path(word) for word in target.with_suffix(".d").read_text().split()[1:] if word != "\\"]
    # The shadow header is written anew each time, so the header that it comes from counts in its place.
    inputs = [path for path in listed if not path.is_relative_to(target.parents[1])]
    inputs += [CPP / "runtime/lines.h", Path(__file__)]
    return any(not path.exists() or path.stat().st_mtime > target.stat().st_mtime for path in inputs)


def _sources_in(name: str) -> list[Path]:
    return sorted((CPP / name).glob("*.cpp"))


def _list_units(clock_folder: Path, shared_folder: Path, real_time: bool) -> list[_Unit]:
    """Lists what to compile, in the order of linking. Both clocks use the objects in `shared_folder`."""
    traced = [path for name in _TRACED_FOLDERS for path in _sources_in(name)]
    traced = [path for path in traced if not any(map(path.match, _REPLACED_FILES))]
    bindings = [path for path in _sources_in("api") if path.stem not in _UNUSED_BINDINGS]
    bindings.append(HERE / "unused_parts.cpp")
    tracing = (_HIDDEN, "-O3") if real_time else (_HIDDEN, *_INSTRUMENTED)
    model = (*_MODEL_FLAGS, "-DXEON_REAL_TIME") if real_time else _MODEL_FLAGS
    return [
        # The traced files come first, so that the linker keeps their copies of inline functions.
        *(_Unit(path, clock_folder, tracing) for path in traced),
        _Unit(HERE / "inline_parts.cpp", clock_folder, (*tracing, *_KEEP_INLINE)),
        *(_Unit(path, shared_folder, (_HIDDEN, "-O0")) for path in bindings),
        *(_Unit(path, shared_folder, (_HIDDEN, "-O2")) for path in _sources_in("formats")),
        _Unit(HERE / "machine.cpp", clock_folder, model),
    ]


def _compile(unit: _Unit, shadow_folder: Path) -> Path:
    unit.folder.mkdir(exist_ok=True)
    if _is_stale(unit.target):
        includes = [shadow_folder, CPP, pybind11.get_include(), sysconfig.get_paths()["include"]]
        compiler = ["g++", "-std=c++17", "-fPIC", "-MMD", "-include", str(HERE / "hooks.h")]
        compiler += [f"-I{path}" for path in includes]
        subprocess.run([*compiler, *unit.flags, "-c", unit.source, "-o", unit.target], check=True)
    return unit.target


def _link(objects: list[Path], library: Path, real_time: bool) -> None:
    if library.exists() and all(each.stat().st_mtime <= library.stat().st_mtime for each in objects):
        return
    wrapped = _WRAPPED if real_time else _WRAPPED + _WRAPPED_IN_VIRTUAL_TIME
    flags = ["-shared", "-Wl,-Bsymbolic", *(f"-Wl,--wrap={name}" for name in wrapped)]
    subprocess.run(["g++", *flags, *objects, "-o", library], check=True)


def build(folder: Path, real_time: bool) -> Path:
    """Builds what is out of date in the folder, and returns the extension's path."""
    clock_folder = folder / ("real" if real_time else "virtual")
    shadow_folder = folder / "include"
    _write_shadow(shadow_folder)
    units = _list_units(clock_folder, folder / "shared", real_time)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        objects = list(pool.map(lambda unit: _compile(unit, shadow_folder), units))
    library = clock_folder / "_core.so"
    _link(objects, library, real_time)
    return library


def install(library: Path) -> ctypes.CDLL:
    """From now on `import intelgemm` gives this checkout's package, on that extension."""
    spec = importlib.util.spec_from_file_location("intelgemm._core", library)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    sys.path.insert(0, str(ROOT))
    return ctypes.CDLL(str(library))
