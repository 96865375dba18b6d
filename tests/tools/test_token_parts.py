"""Where a token's time is said to go, on a made-up clock, so that the right answer is known."""

import networks
import numpy as np
import pytest

from intelgemm._bench import stages, token
from intelgemm._bench.probe import Probe
from intelgemm._bench.report import page
from intelgemm._engine.decoder import runner_of

STEP_US = {"embedding": 1, "q, k, v": 20, "attention": 300, "o": 40, "MLP": 500, "head": 60}
PYTHON_US = 7


@pytest.mark.thorough
def test_each_kind_gets_the_time_of_its_steps(tmp_path, monkeypatch):
    net = networks.load(networks.write(tmp_path))
    now = [0.0]
    times = np.array([STEP_US[part.kind] for part in runner_of(net).network.parts])

    def step(tokens, caches):
        runner_of(net).step_ns += 1000 * times
        now[0] += (times.sum() + PYTHON_US) / 1e6

    monkeypatch.setattr(net, "step", step)
    monkeypatch.setattr(token, "perf_counter", lambda: now[0])
    measured = token.measure(net, Probe(net.team), 8, mb=1, seconds=0.1)
    parts = {part["part"]: part["us"] for part in measured["parts"]}
    twice = {kind: 2 * us for kind, us in STEP_US.items()}  # two layers, and two tables to embed with
    assert parts == pytest.approx(twice | {"head": 60, "Python and planning": PYTHON_US})


def test_the_extension_times_every_step_once(tmp_path):
    """Steps do not overlap, so together they take less than the call."""
    net = networks.load(networks.write(tmp_path, networks.LATENT))
    runner_of(net).step_ns = np.zeros(len(runner_of(net).network.parts), np.int64)
    start = token.perf_counter()
    net(networks.tokens(40), net.new_cache())
    assert runner_of(net).step_ns.min() > 0
    assert runner_of(net).step_ns.sum() < (token.perf_counter() - start) * 1e9


@pytest.mark.thorough
def test_a_tokens_stages(tmp_path):
    net = networks.load(networks.write(tmp_path, networks.LATENT | {"hidden_size": 1024}), 2)
    rows = stages.measure(net, 100)
    experts = [row["stage"] for row in rows if row["part"] == "experts"]
    assert experts == ["multiply"] * 4 + ["mix"]  # the router, the shared gate and up, and the routed ones
    assert {row["count"] for row in rows if row["part"] == "attention"} == {2}
    head, check = (row for row in rows if row["part"] == "head")
    assert check["stage"] == "check"
    assert head["bytes"] == pytest.approx(224 * 1024, rel=0.01)  # its 211 channels fill 14 panels
    assert all(0 < row["waited_us"] < row["us"] for row in rows)
    assert all(row["waited_us"] >= row["us"] / 2 for row in rows if row["threads"] == 1)
    whole = token.measure(net, Probe(net.team), 8, mb=1, seconds=0.1)
    assert "<td>mix</td>" in page._token(whole | {"threads": 2, "stages": rows}, "A title", "A summary.")
