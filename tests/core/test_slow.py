"""Sanitizers, other compilers and the long soak: `./run test -m slow`."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig

import pytest
from core_build import build, digests, output
from helpers import ROOT, TESTS

pytestmark = pytest.mark.slow


def installed(*programs):
    if not (found := next(filter(None, map(shutil.which, programs)), None)):
        pytest.skip(f"needs {programs[0]}")
    return found


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return build(tmp_path_factory.mktemp("plain"))


def test_ten_million_calls(plain):
    print(said := output(plain / "soak", "10000000"))
    calls, early, late = map(int, re.findall(r"\d+", said))
    assert (calls >= 10_000_000, late <= early + 8) == (True, True)


def test_thread_sanitizer(tmp_path):
    # Without address randomization, since newer kernels spread mappings beyond what it expects.
    build(tmp_path, options=["-fsanitize=thread", "-Og", "-g1"])
    assert "calls" in output("setarch", "-R", tmp_path / "soak", "30000")


def test_clang_gives_the_same_bits(plain, tmp_path):
    build(tmp_path, installed("clang++", *(f"clang++-{version}" for version in range(22, 13, -1))))
    assert digests(output(tmp_path / "check", "500")) == digests(output(plain / "check", "500")) != {}


def test_aarch64_gives_the_same_bits(plain, tmp_path):
    build(tmp_path, installed("aarch64-linux-gnu-g++"), ["-static"], x86=False)
    assert (
        digests(output(installed("qemu-aarch64"), tmp_path / "check", "500"))
        == digests(output(plain / "check", "500", "portable"))
        != {}
    )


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
        line,
        cwd=ROOT,
        check=True,
        env=os.environ | {"INTELGEMM_FLAGS": f"{flags} -Og -DINTELGEMM_ASSERTS", "LDFLAGS": flags},
    )
    libraries = [output("g++", f"-print-file-name={name}").strip() for name in ("libasan.so", "libstdc++.so")]
    environment = {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0",
        "PYTHONPATH": str(tmp_path),
    }
    assert b"__asan_" in (tmp_path / f"intelgemm/_core{sysconfig.get_config_var('EXT_SUFFIX')}").read_bytes()
    names = [
        "kernels",
        "layers",
        "machine/test_team.py",
        "adapters/test_numba.py",
        "decoder/test_same_bits.py",
        "decoder/test_exchange.py",
    ]
    files = [TESTS / name for name in [*names, "decoder/test_refusals.py", "checkpoints/test_low_bit.py"]]
    # The sanitizer's own allocator maps memory, and can deadlock across a fork.
    line = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--thorough",
        *files,
        "-k",
        "not few_mappings and not forked",
    ]
    done = subprocess.run(line, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
