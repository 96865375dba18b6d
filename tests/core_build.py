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
LAYERS = [
    "base",
    "formats",
    "kernels",
    "runtime",
    "schedule",
    "program",
    "ops",
    "decoder",
    "measure",
    "loading",
    "api",
]
PROGRAMS = sorted((TESTS / "core").glob("*.cpp"))
ON_X86 = platform.machine() == "x86_64"
FLAGS = json.loads((CPP / "flags.json").read_text())


def family_flags(source, compiler):
    """What a file needs if it is named after a kernel family."""
    if source.stem not in FLAGS["x86_64"]:
        return []
    return FLAGS["x86_64"][source.stem] + ([] if "clang" in compiler else FLAGS["gcc_kernels"])


def core_sources(x86):
    """All that the programs need, with the slow kernels first."""
    parts = sorted(LAYERS[: LAYERS.index("measure")], key=lambda part: part != "kernels")
    sources = [path for part in parts for path in sorted((CPP / part).rglob("*.cpp"))]
    return [path for path in sources if x86 or path.stem not in FLAGS["x86_64"]]


def build(folder, compiler="g++", options=(), x86=ON_X86):
    """Leaves each of the programs in the folder."""
    common = [compiler, "-std=c++17", "-fPIC", f"-I{CPP}", *FLAGS["all"], "-Werror", "-DINTELGEMM_ASSERTS"]

    def compile_one(source):
        target = folder / f"{source.parent.name}-{source.stem}.o"
        flags = [*family_flags(source, compiler), *options]
        subprocess.run([*common, *flags, "-c", source, "-o", target], check=True)
        return target

    sources = core_sources(x86)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        objects = list(pool.map(compile_one, [*sources, *PROGRAMS]))
    core = objects[: len(sources)]
    for program, main in zip(PROGRAMS, objects[len(sources) :], strict=True):
        subprocess.run([compiler, "-pthread", *options, main, *core, "-o", folder / program.stem], check=True)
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
    return dict(re.findall(r"^(\w+) ([0-9a-f ]{84})\s*$", said, re.MULTILINE))
