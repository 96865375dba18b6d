"""The simulated Xeon in bench/xeon. Its times are virtual, so they do not depend on the load."""

import json
import subprocess
import sys

import pytest
from core_build import ON_X86
from helpers import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not ON_X86, reason="its fibers are written for x86-64"),
]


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


def test_guesses_on_one_node(simulate):
    figures = json.loads(simulate("llama8", "43", "--guesses", "2", "--kept", "0.5", "--json"))
    assert figures["tokens_per_pass"] == 1.75
    assert 1.3 < figures["tokens_per_second"] / figures["plain_tokens_per_second"] < 1.75


def test_the_stages_of_a_layer(simulate):
    kinds = [line.split()[0] for line in simulate("llama8", "43", "--stages").splitlines() if line.strip()]
    assert kinds[2:-1] == ["multiply", "attend", "multiply", "multiply", "multiply"]


@pytest.mark.parametrize(
    ("model", "context", "stages", "attending", "far_lines", "fraction"),
    [
        ("r1", "32", 11, 30, 25_000, 0.85),
        ("r1", "1536", 12, 250, 140_000, 0.85),
        ("qwen30", "1536", 8, 90, 15_000, 0.53),
        ("llama8", "1536", 6, 190, 20_000, 0.85),
    ],
)
def test_the_counts_of_a_layer_on_the_whole_machine(
    simulate, model, context, stages, attending, far_lines, fraction
):
    """Each stage is a barrier of the whole machine."""
    figures = json.loads(simulate(model, "256", context, "--json"))
    assert figures["stages"] <= stages
    assert figures["busy_cores"] > (170 if model == "qwen30" else 225)
    assert figures["attending_cores"] > attending
    assert figures["far_lines"] < far_lines
    assert figures["remote_share"] < 0.01
    assert fraction < figures["fraction"] < 1


@pytest.mark.parametrize(
    ("flags", "fraction"),
    [(["--rows", "4"], 0.8), (["--rows", "32"], 0.5), (["--prompt", "64"], 0.2), (["--bits", "4"], 0.75)],
)
def test_batches_prompts_and_groups(simulate, flags, fraction):
    assert fraction < json.loads(simulate("llama8", "256", "1536", "--json", *flags))["fraction"] < 1
