"""The kernel families that this CPU lacks, and the CPUs that lack what this one has."""

import platform
import re
import shutil
import subprocess
import sys

import pytest
from core_build import build
from helpers import ROOT, TESTS

import intelgemm as ig

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="only the portable kernels are built here"
)

UNAVAILABLE = 77
MISSING = [family for family in ("amx", "vnni", "avx512") if family not in ig.isas()]


def output(*line):
    done = subprocess.run(line, cwd=ROOT, capture_output=True, text=True)
    if done.returncode == UNAVAILABLE:
        pytest.skip(f"{', '.join(MISSING)} could not be tested this way: {done.stderr.strip()}")
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]
    return done.stdout


def digests(*line):
    return dict(re.findall(r"^(\w+) ([0-9a-f]{16})\s*$", output(*line), re.MULTILINE))


@pytest.fixture(scope="module")
def core(tmp_path_factory):
    return build(tmp_path_factory.mktemp("core"))


@pytest.mark.skipif(not MISSING, reason="this CPU runs every family itself")
def test_the_shipped_kernels_under_the_emulator():
    files = ["tests/test_bits.py", "tests/test_fused.py", "tests/test_amx.py"]
    said = output(
        TESTS / "xeon-emulator/run", sys.executable, "-m", "pytest", "-q", *files, "--isa", ",".join(MISSING)
    )
    assert int(re.search(r"(\d+) passed", said)[1]) >= 25 * len(MISSING)


@pytest.mark.skipif("avx512" not in MISSING, reason="this CPU can run xeon-emulator itself")
def test_the_core_in_bochs(core):
    want = digests(core / "check", "120", "portable")["portable"]
    assert digests(
        sys.executable, TESTS / "bochs-guest/run.py", core / "check", "120", *MISSING
    ) == dict.fromkeys(MISSING, want)


@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-user")
@pytest.mark.parametrize(("cpu", "families"), [("Haswell", ["avx2", "portable"]), ("core2duo", ["portable"])])
def test_the_core_on_an_older_cpu(core, cpu, families):
    want = digests(core / "check", "200", "portable")["portable"]
    assert digests("qemu-x86_64", "-cpu", cpu, core / "check", "200") == dict.fromkeys(families, want)


def test_a_short_soak(core):
    assert int(output(core / "soak", "50000").split()[0]) >= 50000
