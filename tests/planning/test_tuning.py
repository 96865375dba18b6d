"""The tuning file is used when it fits, and ignored with one warning when it does not."""

import json
import os
import subprocess
import sys
import warnings
from dataclasses import replace

import numpy as np
import pytest
import reference as ref
from helpers import command, environment

import intelgemm as ig
from intelgemm._bench.calibrate import fitted
from intelgemm._bench.search import beats_noise
from intelgemm._bench.shapes import HEADLINE, SHORT
from intelgemm._machine.cpu import Cpu, candidate_isas, this_cpu
from intelgemm._planning import planner, tuning
from intelgemm._planning.costs import TARGET, Costs, estimate
from intelgemm._planning.plan import knobs_of


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("INTELGEMM_TUNING", str(tmp_path / "tuning.json"))
    return tmp_path / "tuning.json"


def version_1(cpu=None, team_gbps=2.0, **knobs):
    """Written out in full: every later release must read it."""
    knobs = {
        "isa": candidate_isas()[-1],
        "threads": 3,
        "chunks": 2,
        "split_ic": True,
        "share_rows": False,
        "panels": 3,
        "fold": 2,
        "hint": "nta",
        "distance": 768,
        "depth": 0,
        "block_rows": 64,
        **knobs,
    }
    plan = {
        "max_mb": 2,
        "ic": 300,
        "oc": 70,
        "activations": "int8",
        "among": ",".join(candidate_isas()),
        "knobs": knobs,
    }
    costs = {
        "core_gbps": 1.0,
        "team_gbps": team_gbps,
        "call_us": 1,
        "dispatch_us": 1,
        "thread_us": 0.01,
        "reduce_us": 0.5,
    }
    costs["rates"] = {"portable": {"products": 10, "quantized": 1, "outputs": 1}}
    cpus = {str(cpu or this_cpu()): {"3": {"costs": costs, "plans": [plan]}}}
    return json.dumps({"format": "intelgemm-tuning", "version": 1, "cpus": cpus})


def test_version_1_steers_its_team_and_shape_alone(file):
    file.write_text(version_1())
    weights = ref.random_weights(70, 300)
    x = ref.random_rows(2, 300)
    layer = ig.Linear.from_int8(*weights, team=ig.Team(3))
    assert "768 bytes ahead, hint nta" in str(layer.plan(2))
    assert "nta" not in str(layer.plan(1)) + str(ig.plan(2, 300, 70, threads=4))
    assert ig.plan(1, 4096, 4096, threads=3).predicted_us == pytest.approx(4096 * 4096 / 2e3, rel=0.05)
    ref.assert_same_bits(layer(x), ref.linear(x, *weights))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "damaged"),
        (version_1()[:-20], "damaged"),
        ("[" * 100_000, "damaged"),
        ('{"name": "something else"}', "not an intelgemm tuning file"),
        (version_1().replace('"version": 1', '"version": 7'), "version is 7"),
        (version_1(Cpu("Another", "", 6, 1)), "another CPU"),
        (version_1(threads=4), "needs threads"),
        (version_1(panels=17), "panels cannot be 17"),
        (version_1(panels=2.0), r"panels cannot be 2\.0"),
        (version_1(team_gbps=float("nan")), r"Expected `float` >= 1e-06.*team_gbps"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_file_warns_once(file, text, words):
    default = ig.plan(2, 300, 70, threads=3)
    file.write_text(text)
    with pytest.warns(RuntimeWarning, match=f"tuning.json.*{words}"):
        ig.Team(3)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert ig.plan(2, 300, 70, threads=3).predicted_us == default.predicted_us


def test_saving_loses_nothing(file):
    other = Cpu("Another", "", 6, 1)
    file.write_text(version_1(other))
    before = tuning.parse(file.read_bytes())
    assert tuning.save(this_cpu(), (2, 5), Costs(team_gbps=9.0), {}) is None
    after = tuning.parse(file.read_bytes())
    assert after[str(other), "3"] == before[str(other), "3"]
    assert after[str(this_cpu()), "2+3"].costs.team_gbps == 9

    file.write_text("precious")
    assert tuning.save(this_cpu(), (2,), Costs(team_gbps=9.0), {}).read_text() == "precious"
    assert len(list(file.parent.iterdir())) == 2


def test_noise_is_not_a_win():
    standing, other = np.random.default_rng(0).lognormal(0, 0.1, (2, 60))
    assert beats_noise(standing, other / 1.2)
    assert not beats_noise(standing, other / 1.03)
    assert not beats_noise(standing, standing / 1.01)


def test_fitting_recovers_a_faster_machine():
    faster = replace(TARGET, costs=Costs(core_gbps=14 * 1.3, team_gbps=233 * 1.3, call_us=1.5))
    plans = {shape: planner.choose(TARGET, shape.mb, 1, shape.ic, shape.oc)[0] for shape in HEADLINE + SHORT}
    measured = {
        shape: (knobs, estimate(faster, knobs, shape.mb, 1, shape.ic, shape.oc).total)
        for shape, knobs in plans.items()
    }
    costs = fitted(replace(TARGET, costs=Costs(team_gbps=233.0)), 1, measured)
    assert (costs.team_gbps, costs.call_us) == pytest.approx((233 * 1.3, 1.5), rel=0.05)


@pytest.mark.thorough
def test_tune_writes_what_plan_then_uses(file):
    done = command("tune", "mb2ic1024oc1024", "--seconds", 1, "--force", "--threads", 2)
    assert done.returncode == 0, done.stderr
    assert list(tuning.parse(file.read_bytes())) == [(str(this_cpu()), "2")]
    assert f"tuned, from {file}" in command("plan", "mb2ic1024oc1024", "--threads", 2).stdout
    assert "no entry for this team" in command("plan", "mb2ic1024oc1024", "--threads", 43).stdout


def test_knobs_that_won_with_groups_serve_only_those_weights(file):
    among = ",".join(candidate_isas())
    case = tuning.Case(1, 512, 64, "int8+", among, "4-bit in groups of 32")
    tuning.save(
        this_cpu(),
        (2,),
        Costs(team_gbps=9.0),
        {case: {"isa": candidate_isas()[0], "threads": 2, "distance": 64}},
    )
    for bits, is_tuned in ((4, True), (5, False), (8, False)):
        plan = ig.plan(1, 512, 64, threads=2, activations="int8+", bits=bits)
        assert (knobs_of(plan).distance == 64) == is_tuned


@pytest.mark.thorough
def test_tuning_for_groups_keeps_the_constants(file):
    costs = Costs(team_gbps=9.0)
    tuning.save(this_cpu(), (2,), costs, {})
    flags = ["--bits", 4, "--activations", "int8+", "--all-nodes", "--threads", 2]
    done = command("tune", "mb1ic1024oc1024", "--seconds", 0.5, "--force", *flags)
    assert done.returncode == 0, done.stderr
    (saved,) = tuning.parse(file.read_bytes()).values()
    assert saved.costs == costs
    assert all(case.weights == "4-bit in groups of 32" for case in saved.knobs)


@pytest.mark.thorough
def test_tune_saves_nothing_from_a_busy_machine(tmp_path):
    one_cpu = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    file = tmp_path / "tuning.json"
    with subprocess.Popen([*one_cpu, "sh", "-c", "while :; do :; done"]) as neighbour:
        try:
            line = [*one_cpu, sys.executable, "-m", "intelgemm", "tune", "mb1ic512oc512"]
            done = subprocess.run(
                line, env=environment(INTELGEMM_TUNING=str(file)), capture_output=True, text=True
            )
        finally:
            neighbour.kill()
    assert done.returncode == 2
    assert "the machine is busy" in done.stderr
    assert not (file.exists())
