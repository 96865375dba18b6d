"""Fuzzing, sanitizers, other compilers and the long soak.

All but a short fuzz are slow: `./run test -m slow`.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig

import models
import numpy as np
import pytest
from core_build import ON_X86, build
from helpers import ROOT, TESTS
from reference import F32, random_rows
from safetensors.numpy import save
from test_emulated import digests, output
from test_tuning import version_1

from intelgemm._measure.models import MODELS

slow = pytest.mark.slow


def installed(*programs):
    if not (found := next(filter(None, map(shutil.which, programs)), None)):
        pytest.skip(f"needs {programs[0]}")
    return found


def seeds(target, folder):
    int8, scale = np.ones((4, 8), np.int8), np.ones((4, 1), F32)
    if target == "gguf":
        tensors = {
            "blk.0.attn_q.weight": random_rows(4, 32, F32),
            "blk.0.ffn_up_exps.weight": random_rows(4, 32, F32).reshape(2, 2, 32),
        }
        models.gguf_file(folder / "made", "llama", tensors, head_count=1, token_list=["a"])
        return []
    return {
        "safetensors": [
            save(
                {
                    "a.weight": int8,
                    "a.weight_scale": scale,
                    "a.weight_zero_point": int8[:, :1].copy(),
                    "a.bias": scale[:, 0],
                }
            ),
            save(
                {
                    "a.weight_packed": int8.view(np.int32),
                    "a.weight_shape": np.array([4, 8]),
                    "a.weight_scale": scale,
                }
            ),
            save(
                {
                    "a.weight": int8,
                    "a.SCB": scale[:, 0],
                    "a.weight_format": np.array(0, np.uint8),
                    "c_fc.weight": scale,
                }
            ),
        ],
        "shapes": [b'mb1ic2oc3\n1x2:2x3_n"a"\n', b'sep=;\nmb;ic;oc;shape\n1;"7.168";3;x # y\n'],
        "tuning": [version_1().encode()],
        "sysfs": [b"0-42,256-298\n"],
        "report": [(TESTS / "data/roofline-v1.json").read_bytes()],
        "config": [json.dumps(config).encode() for config in MODELS.values()],
    }[target]


@pytest.mark.skipif(not ON_X86, reason="atheris is built for x86-64")
@pytest.mark.parametrize("limit", ["-runs=3000", pytest.param("-max_total_time=40", marks=slow)])
@pytest.mark.parametrize("target", ["safetensors", "gguf", "shapes", "tuning", "sysfs", "report", "config"])
def test_fuzzing(target, limit, tmp_path):
    (corpus := tmp_path / "corpus").mkdir()
    for index, seed in enumerate(seeds(target, corpus)):
        (corpus / str(index)).write_bytes(seed)
    strict = ["-Werror::RuntimeWarning"] if "time" in limit else []  # the long run minds NumPy's warnings too
    flags = [limit, "-seed=1", "-timeout=60", "-malloc_limit_mb=300", f"-artifact_prefix={tmp_path}/"]
    done = subprocess.run(
        [sys.executable, *strict, TESTS / "fuzz.py", target, corpus, *flags],
        capture_output=True,
        text=True,
        errors="replace",
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-1500:]
    assert re.search(r"Done \d+ runs", done.stderr)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return build(tmp_path_factory.mktemp("plain"))


@slow
def test_ten_million_calls(plain):
    print(said := output(plain / "soak", "10000000"))
    calls, early, late = map(int, re.findall(r"\d+", said))
    assert (calls >= 10_000_000, late <= early + 8) == (True, True)


@slow
def test_thread_sanitizer(tmp_path):
    # Without address randomization, since newer kernels spread mappings beyond what it expects.
    build(tmp_path, options=["-fsanitize=thread", "-O1", "-g"])
    assert "calls" in output("setarch", "-R", tmp_path / "soak", "30000")


@slow
def test_clang_gives_the_same_bits(plain, tmp_path):
    build(tmp_path, installed("clang++", *(f"clang++-{version}" for version in range(22, 13, -1))))
    assert digests(tmp_path / "check", "500") == digests(plain / "check", "500") != {}


@slow
def test_aarch64_gives_the_same_bits(plain, tmp_path):
    build(tmp_path, installed("aarch64-linux-gnu-g++"), ["-static"], x86=False)
    assert (
        digests(installed("qemu-aarch64"), tmp_path / "check", "500")
        == digests(plain / "check", "500", "portable")
        != {}
    )


@slow
def test_address_and_undefined_behaviour_sanitizers(tmp_path):
    flags = "-fsanitize=address,undefined -fno-sanitize-recover=all"
    shutil.copytree(ROOT / "intelgemm", tmp_path / "intelgemm", ignore=shutil.ignore_patterns("*.so"))
    line = [
        sys.executable,
        "setup.py",
        "build_ext",
        f"--build-lib={tmp_path}",
        f"--build-temp={tmp_path}/objects",
    ]
    subprocess.run(
        line, cwd=ROOT, check=True, env=os.environ | {"INTELGEMM_FLAGS": f"{flags} -O1", "LDFLAGS": flags}
    )
    libraries = [output("g++", f"-print-file-name={name}").strip() for name in ("libasan.so", "libstdc++.so")]
    environment = {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0",
        "PYTHONPATH": str(tmp_path),
    }
    assert b"__asan_" in (tmp_path / f"intelgemm/_core{sysconfig.get_config_var('EXT_SUFFIX')}").read_bytes()
    files = [TESTS / f"test_{name}.py" for name in ("bits", "arrays", "fused", "team", "numba", "amx")]
    # The sanitizer's own allocator maps memory, and can deadlock across a fork.
    line = [sys.executable, "-m", "pytest", "-q", *files, "-k", "not few_mappings and not forked"]
    done = subprocess.run(line, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
