"""Builds the extension. Each kernel family gets its own instruction set, chosen at run time."""

import json
import os
import platform
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pybind11.setup_helpers import Pybind11Extension, build_ext
from setuptools import setup

# The tests build the core with the same flags. "all" follows CFLAGS, so it wins: a fused or
# reordered float operation would change the bits.
TABLE = json.loads(Path("cpp/flags.json").read_text())
X86_FLAGS = TABLE["x86_64"]  # for the files that are named after a family, in any folder
FLAGS = [*TABLE["all"], "-g0", *os.environ.get("INTELGEMM_FLAGS", "").split()]


class Build(build_ext):
    """Compiles the files side by side, each with its own flags."""

    def build_extensions(self):
        compile_files = self.compiler.compile
        macros = subprocess.run(
            [self.compiler.compiler_so[0], "-dM", "-E", "-x", "c", os.devnull],
            capture_output=True,
            text=True,
            check=False,
        ).stdout
        # Without this, GCC moves accumulators between registers inside the inner loops.
        kernel_flags = [] if "__clang__" in macros else TABLE["gcc_kernels"]

        def compile_each(sources, *, extra_postargs, **options):
            def compile_one(source):
                family = Path(source).stem
                own = [*X86_FLAGS[family], *kernel_flags] if family in X86_FLAGS else []
                return compile_files([source], extra_postargs=[*extra_postargs, *own], **options)[0]

            with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
                return list(pool.map(compile_one, sources))

        self.compiler.compile = compile_each
        super().build_extensions()


if platform.system() != "Linux":
    raise SystemExit(f"intelgemm runs on Linux only, and this is {platform.system()}")

sources = sorted(map(str, Path("cpp").rglob("*.cpp")))
if platform.machine() != "x86_64":
    sources = [source for source in sources if Path(source).stem not in X86_FLAGS]

setup(
    ext_modules=[
        Pybind11Extension(
            "intelgemm._core",
            sources,
            depends=[*sorted(map(str, Path("cpp").rglob("*.h"))), "intelgemm/include/intelgemm.h"],
            include_dirs=["cpp", "intelgemm/include"],
            cxx_std=17,
            extra_compile_args=FLAGS,
            extra_link_args=["-pthread"],
        )
    ],
    cmdclass={"build_ext": Build},
)
