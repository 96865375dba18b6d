"""Builds and runs the programs in core/ with the flags that setup.py uses and with assertions."""

import json
import os
import platform
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

from helpers import ROOT, TESTS

CPP = ROOT / "cpp"
# Each folder may include only itself and those before it.
LAYERS = ["base", "formats", "kernels", "runtime", "schedule", "program", "ops", "decoder", "measure", "api"]
PROGRAMS = sorted((TESTS / "core").glob("*.cpp"))
ON_X86 = platform.machine() == "x86_64"
FLAGS = json.loads((CPP / "flags.json").read_text())


def build(folder, compiler="g++", options=(), x86=ON_X86):
    """Leaves each of the programs in the folder."""

    def compile_one(source):
        own = FLAGS["x86_64"].get(source.stem, [])
        own = [*own, *FLAGS["gcc_kernels"]] if own and "clang" not in compiler else own
        target = folder / f"{source.stem}.o"
        line = [
            compiler,
            "-std=c++17",
            "-fPIC",
            f"-I{CPP}",
            *FLAGS["all"],
            "-Werror",
            "-DINTELGEMM_ASSERTS",
            *own,
            *options,
            "-c",
            source,
            "-o",
            target,
        ]
        subprocess.run(line, check=True)
        return target

    sources = [
        path for part in LAYERS[: LAYERS.index("measure")] for path in sorted((CPP / part).rglob("*.cpp"))
    ]
    sources = [path for path in sources if x86 or path.stem not in FLAGS["x86_64"]]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        objects = list(pool.map(compile_one, [*sources, *PROGRAMS]))
    core = objects[: len(sources)]
    for program in objects[len(sources) :]:
        subprocess.run(
            [compiler, "-pthread", *options, program, *core, "-o", program.with_suffix("")], check=True
        )
    return folder


class EmulatorMissingError(Exception):
    pass


def output(*line):
    done = subprocess.run(line, cwd=ROOT, capture_output=True, text=True)
    if done.returncode == 77:
        raise EmulatorMissingError(done.stderr.strip())
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]
    return done.stdout


def digests(said):
    """What `check` printed, by family."""
    return dict(re.findall(r"^(\w+) ([0-9a-f ]{67})\s*$", said, re.MULTILINE))
