"""What `roofline --full` checks and says, and never how fast anything is."""

import json
import os

import numpy as np
import pytest
from helpers import TESTS, command

import intelgemm as ig
from intelgemm._bench import full as measuring
from intelgemm._bench import same_bits
from intelgemm._bench.report import data, full, page
from intelgemm._graph.settings import Settings
from intelgemm._machine.workers import Workers
from intelgemm._models.registry import declare

AGREEING = {
    "bit_checks": [{"isa": "amx", "case": "int8 layers", "is_same": True}],
    "by_threads": [],
    "race": [{"weights": "int8", "rows": 8, "us": {"amx": 100.0, "vnni": 105.0}, "chosen": "vnni"}],
    "costs": [{"name": "A stage on 256 threads", "unit": "µs", "measured": 4.0, "assumed": 3.0}],
    "r1_refusal": "there is no room",
}


@pytest.mark.parametrize(
    ("part", "change", "words"),
    [
        ("bit_checks", {"is_same": False}, "Do not trust amx here: it gives other bits for int8 layers"),
        (
            "race",
            {"us": {"amx": 50.0, "vnni": 105.0}},
            "8 rows of int8 the planner takes vnni, which needs 2.10",
        ),
        ("costs", {"measured": 9.0}, "A stage on 256 threads: 9 µs, and we assumed 3"),
    ],
)
def test_the_page_leads_with_what_to_change(tmp_path, part, change, words):
    assert full.changes(AGREEING) == []
    report = json.loads((TESTS / "data/roofline-v1.json").read_text())
    report["full"] = AGREEING | {part: [AGREEING[part][0] | change]}
    (tmp_path / "r.json").write_text(json.dumps(report))
    text = page.page(data.read(tmp_path / "r.json"))
    assert text.index("What to change") < text.index(words) < text.index("Verdict")


def test_a_family_with_other_bits_is_found(monkeypatch):
    def results(team):
        yield np.float32([os.environ["INTELGEMM_ISA"] == "amx"])

    monkeypatch.setattr(same_bits, "isas", lambda: ["amx", "vnni", "portable"])
    monkeypatch.setattr(same_bits, "CASES", {"a case": results})
    found = {check["isa"]: check["is_same"] for check in same_bits.check(ig.Team(1))}
    assert found == {"amx": False, "vnni": True}


def test_r1_gets_as_many_experts_as_there_is_room_for(monkeypatch):
    monkeypatch.setattr(Workers, "has_room", lambda workers, size: size < 6e9)
    monkeypatch.setattr(Workers, "require_room", lambda *arguments: None)
    monkeypatch.setattr(measuring, "RandomLayers", lambda config, options: config | {"num_hidden_layers": 4})
    config, experts = measuring._r1_layers(ig.Team(1))
    modules = [getattr(each, "module", "") for each in declare(Settings("a test", config)).parameters()]
    assert sum(".experts." in module for module in modules) == 3 * experts == 3 * 32


@pytest.mark.slow
def test_it_runs_to_its_end(tmp_path):
    done = command("roofline", "mb1ic1024oc512", "--full", "--seconds", 0.2, "-o", tmp_path / "r.html")
    assert done.returncode == 0, done.stderr
    measured = data.read(tmp_path / "r.json")["full"]
    assert {check["isa"] for check in measured["bit_checks"] if check["is_same"]} == {*ig.isas()} - {
        "portable"
    }
    assert all(check["is_same"] for check in measured["bit_checks"])
    assert {heat["weights"] for heat in measured["race"]} == {"int8", "4-bit levels", "4-bit groups"}
    assert "Costs, measured and assumed" in (tmp_path / "r.html").read_text()
