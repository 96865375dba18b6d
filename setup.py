"""Builds the extension. Each kernel family gets its own instruction set, chosen at run time."""

import json
import os
import platform
import subprocess
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pybind11.setup_helpers import Pybind11Extension, build_ext
from setuptools import setup

CPP = Path("cpp")
# The tests build the core with the same flags. "all" follows CFLAGS, so it wins: a fused or
# reordered float operation would change the bits.
FLAGS = json.loads((CPP / "flags.json").read_text())
FAMILY_FLAGS = FLAGS["x86_64"]  # for the files that are named after a family, in any folder
USER_FLAGS = os.environ.get("INTELGEMM_FLAGS", "").split()


@dataclass(frozen=True)
class Unit:
    """One run of the compiler."""

    name: str
    source: Path
    flags: tuple[str, ...] = ()
    # Of an inline function's copies, the linker keeps the first. So those that may be slower, or need
    # more of the CPU, are linked last.
    links_last: bool = False


class Build(build_ext):
    """Compiles the files side by side, each with its own flags, and prints its progress."""

    def build_extensions(self) -> None:
        self._compile_files = self.compiler.compile
        self.compiler.compile = self._compile_all
        super().build_extensions()

    def _compile_all(self, sources: list[str], *, extra_postargs: list[str], **options: Any) -> list[str]:
        units = self._units([Path(source) for source in sources])

        def compile_unit(number: int, unit: Unit) -> str:
            print(f"[{number}/{len(units)}] {unit.name}\n", end="", flush=True)  # as one write
            flags = [*extra_postargs, *unit.flags, *USER_FLAGS]
            return self._compile_files([str(unit.source)], extra_postargs=flags, **options)[0]

        pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
        try:
            objects = {unit: pool.submit(compile_unit, number, unit) for number, unit in enumerate(units, 1)}
            for future in as_completed(objects.values()):
                future.result()  # the first error ends the build
        finally:
            pool.shutdown(cancel_futures=True)
        return [objects[unit].result() for unit in sorted(units, key=lambda unit: unit.links_last)]

    def _units(self, sources: list[Path]) -> list[Unit]:
        """The slow ones come first, so that no core waits for one at the end."""
        bindings = [path for path in sources if path.is_relative_to(CPP / "api")]
        kernels = [path for path in sources if path.is_relative_to(CPP / "kernels")]
        others = [path for path in sources if path not in bindings + kernels]
        # Without these, GCC moves accumulators between registers inside the inner loops.
        kernel_flags = self._for_gcc("gcc_kernels")

        units = self._binding_units(bindings)
        for path in kernels + others:
            if path.stem in FAMILY_FLAGS:
                units.append(
                    Unit(str(path), path, (*FAMILY_FLAGS[path.stem], *kernel_flags), links_last=True)
                )
            else:
                units.append(Unit(str(path), path))
        return units

    def _binding_units(self, bindings: list[Path]) -> list[Unit]:
        """Two units, since pybind11 costs seconds in each. The hot bindings are those that call a layer."""
        hot = [path for path in bindings if path.stem in FLAGS["hot_bindings"]]
        cold = [path for path in bindings if path not in hot]
        # GCC takes a gigabyte for the cold ones, unless it collects its garbage more often.
        cold_flags = (*FLAGS["cold_bindings_flags"], *self._for_gcc("gcc_cold_bindings"))
        return [
            Unit("cpp/api, the cold bindings", self._join("cold", cold), cold_flags, links_last=True),
            Unit("cpp/api, the hot bindings", self._join("hot", hot)),
        ]

    def _join(self, name: str, sources: list[Path]) -> Path:
        """Writes a file that includes the sources."""
        joined = Path(self.build_temp, f"{name}_bindings.cpp")
        joined.parent.mkdir(parents=True, exist_ok=True)
        joined.write_text("".join(f'#include "{path.relative_to(CPP)}"\n' for path in sources))
        return joined

    def _for_gcc(self, key: str) -> list[str]:
        """Flags that clang does not take."""
        command = [self.compiler.compiler_so[0], "-dM", "-E", "-x", "c", os.devnull]
        macros = subprocess.run(command, capture_output=True, text=True, check=False).stdout
        return [] if "__clang__" in macros else FLAGS[key]


def find_sources() -> list[str]:
    paths = sorted(CPP.rglob("*.cpp"))
    if platform.machine() != "x86_64":
        paths = [path for path in paths if path.stem not in FAMILY_FLAGS]
    return [str(path) for path in paths]


if platform.system() != "Linux":
    raise SystemExit(f"intelgemm runs on Linux only, and this is {platform.system()}")

setup(
    ext_modules=[
        Pybind11Extension(
            "intelgemm._core",
            find_sources(),
            depends=[*sorted(map(str, CPP.rglob("*.h"))), "cpp/flags.json", "intelgemm/include/intelgemm.h"],
            include_dirs=["cpp", "intelgemm/include"],
            cxx_std=17,
            extra_compile_args=[*FLAGS["all"], "-g0"],
            extra_link_args=["-pthread"],
        )
    ],
    cmdclass={"build_ext": Build},
)
