"""Runs the kernel tests again, under emulation, for the families that this CPU lacks."""

import platform
import re
import subprocess
import sys

import pytest
from helpers import EMULATED, ROOT, TESTS

import intelgemm as ig

UNAVAILABLE = 77


@pytest.mark.skipif(EMULATED, reason="already emulated")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="only the portable kernels are built here")
def test_the_families_that_this_cpu_lacks():
    missing = [family for family in ("amx", "vnni", "avx512") if family not in ig.isas()]
    if not missing:
        pytest.skip("this CPU runs every family itself")
    files = ["tests/test_bits.py", "tests/test_amx.py"]
    arguments = [*files, "--isa", ",".join(missing)]
    if "avx512" in missing:
        line = [sys.executable, TESTS / "bochs-guest/run.py", "--", *arguments]
    else:
        line = [TESTS / "xeon-emulator/run", sys.executable, "-m", "pytest", "-q", *arguments]
    done = subprocess.run(line, cwd=ROOT, capture_output=True, text=True)
    if done.returncode == UNAVAILABLE:
        pytest.skip(f"{', '.join(missing)} could not be tested: {done.stderr.strip()}")
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) >= 25 * len(missing)
