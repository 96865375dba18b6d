"""Builds the programs in core/ against the C++ core, with the flags that setup.py uses."""

import json
import os
import platform
import subprocess
from concurrent.futures import ThreadPoolExecutor

from helpers import ROOT, TESTS

CPP = ROOT / "cpp"
ON_X86 = platform.machine() == "x86_64"
FLAGS = json.loads((CPP / "flags.json").read_text())


def build(folder, compiler="g++", options=(), x86=ON_X86):
    """Leaves `check` and `soak` in the folder."""

    def compile_one(source):
        own = FLAGS["x86_64"].get(f"{source.parent.name}/{source.name}", [])
        own = [*own, *FLAGS["gcc_kernels"]] if own and "clang" not in compiler else own
        target = folder / f"{source.stem}.o"
        line = [
            compiler,
            "-std=c++17",
            "-fPIC",
            f"-I{CPP}",
            *FLAGS["all"],
            "-Werror",
            *own,
            *options,
            "-c",
            source,
            "-o",
            target,
        ]
        subprocess.run(line, check=True)
        return target

    sources = [path for part in ("kernels", "runtime", "ops") for path in sorted((CPP / part).glob("*.cpp"))]
    sources = [path for path in sources if x86 or f"kernels/{path.name}" not in FLAGS["x86_64"]]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        *core, check, soak = pool.map(
            compile_one, [*sources, TESTS / "core/check.cpp", TESTS / "core/soak.cpp"]
        )
    for program in (check, soak):
        subprocess.run(
            [compiler, "-pthread", *options, program, *core, "-o", program.with_suffix("")], check=True
        )
    return folder
