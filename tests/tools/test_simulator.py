"""The simulated Xeon in bench/xeon. Its times are virtual, so they do not depend on the load."""

import json
import subprocess
import sys

import pytest
from core_build import ON_X86
from helpers import ROOT

pytestmark = pytest.mark.skipif(not ON_X86, reason="its fibers are written for x86-64")


@pytest.fixture(scope="module")
def simulate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("xeon")

    def run(*arguments):
        line = [sys.executable, ROOT / "bench/xeon/run.py", *arguments, "--build", folder]
        done = subprocess.run(line, capture_output=True, text=True, timeout=1200)
        assert done.returncode == 0, done.stderr[-3000:]
        return done.stdout

    return run


def test_one_node_reads_near_its_roofline(simulate):
    figures = json.loads(simulate("llama8", "43", "1536", "--json"))
    assert 0.9 < figures["fraction"] < 1
    # 7.5 GB of weights and 0.1 of keys and values, at 233 GB/s.
    assert figures["ms"] * figures["fraction"] == pytest.approx(32.64, abs=0.05)


def test_slower_lines_make_a_slower_token(simulate):
    fast, slow = (
        json.loads(simulate("qwen30", "256", "--json", "--costs", each)) for each in ("fast", "slow")
    )
    assert slow["ms"] > 1.2 * fast["ms"]


def test_the_stages_of_a_layer(simulate):
    kinds = [line.split()[0] for line in simulate("llama8", "43", "--stages").splitlines() if line.strip()]
    assert kinds[2:-1] == ["multiply", "attend", "multiply", "multiply", "multiply"]
