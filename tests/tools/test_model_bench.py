"""What a rank holds of a model, and the tokens/s made from its timings."""

import csv
import json

import networks
import pytest
import talkers
from helpers import command, team

from intelgemm._bench import random_layers, token
from intelgemm._bench.models import open_model, rank_config
from intelgemm._bench.random_layers import RandomLayers
from intelgemm._layers.options import LayerOptions

MIXTURE = {
    "model_type": "mixtral",
    "num_hidden_layers": 5,
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "intermediate_size": 512,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}
QUICK = ["--context", 0, "--prompt", 8, "--seconds", 0.05]


@pytest.fixture
def anything_is_cold(monkeypatch):
    monkeypatch.setattr(random_layers, "cold_bytes", lambda team: 1)


@pytest.mark.parametrize(
    ("model", "tp", "sizes"),
    [
        (
            "DeepSeek-R1",
            6,
            {"num_attention_heads": 22, "moe_intermediate_size": 352, "intermediate_size": 3072},
        ),
        ("llama-3.1-8b", 3, {"num_attention_heads": 12, "num_key_value_heads": 3, "intermediate_size": 4800}),
        ("llama-3.1-8b", 4, {"num_attention_heads": 8, "head_dim": 128, "hidden_size": 4096}),
        ("qwen3-30b-a3b", 1, {"num_attention_heads": 32, "num_experts": 128, "moe_intermediate_size": 768}),
    ],
)
def test_a_rank_of_a_built_in_model(model, tp, sizes):
    rank = rank_config(open_model(model)[0], tp)
    assert {name: rank[name] for name in sizes} == sizes


@pytest.mark.parametrize("kind", ["gpt2", "llama4_text", "jamba"])
@pytest.mark.thorough
def test_a_model_that_the_decoder_cannot_run_is_refused_by_name(tmp_path, kind):
    (tmp_path / "config.json").write_text(json.dumps(MIXTURE | {"model_type": kind}))
    done = command("bench", "--model", tmp_path / "config.json")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert f"its model_type is '{kind}', and the decoder runs" in done.stderr


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{", "not valid JSON"),
        ("[]", "JSON object"),
        ("{}", "model_type is missing"),
        (json.dumps(MIXTURE | {"num_hidden_layers": "2"}), "must be an integer"),
    ],
)
def test_a_bad_config(tmp_path, text, words):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=words):
        rank_config(open_model(str(tmp_path))[0], 1)


@pytest.mark.thorough
def test_tokens_a_second_come_from_all_the_layers(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"text_config": MIXTURE}), encoding="utf-8-sig")
    done = command("bench", "--model", tmp_path / "config.json", "--tp", 2, *QUICK, "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    parts = {part["part"]: part for part in report["layers"]["parts"]}
    assert (parts["q, k, v"]["bytes"], parts["o"]["bytes"]) == (5 * 1024 * 1536, 5 * 512 * 1024)
    assert "head" not in parts
    (speed,) = report["speeds"]
    assert speed["tokens_per_second"] == pytest.approx(1e6 / sum(part["us"] for part in parts.values()))


@pytest.mark.thorough
def test_one_table_is_printed_and_the_parts_on_request(tmp_path):
    model = networks.write(tmp_path)
    plain = command("bench", "--model", model, *QUICK).stdout
    assert plain.splitlines()[1].split("  ")[-3:] == ["prompt tokens/s", "decode tokens/s", "fraction"]
    assert "attention" not in plain
    assert "attention" in command("bench", "--model", model, *QUICK, "--parts").stdout


@pytest.mark.thorough
def test_a_table_of_speeds(tmp_path):
    model = networks.write(tmp_path / "model")
    table = tmp_path / "results.csv"
    flags = ["--threads", "1,2", "--context", "4990,0", "--prompt", 64, "--all-nodes", "--seconds", 0.05]
    done = command("bench", "--model", model, *flags, "--csv", table, "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    cases = [(row["threads"], row["context"], row["prompt"]) for row in report["speeds"]]
    assert cases == [(1, 4990, 10), (1, 0, 64), (2, 4990, 10), (2, 0, 64)]
    assert report["speeds"][2]["tokens_per_second"] == report["token"]["tokens_per_second"]
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert [{key: float(row[key]) for key in report["speeds"][0]} for row in rows] == report["speeds"]


def test_a_prompts_time_is_scaled_to_all_the_layers(anything_is_cold, monkeypatch):
    config = rank_config(networks.LATENT | {"num_hidden_layers": 31, "first_k_dense_replace": 3}, 1)
    model = RandomLayers(config, LayerOptions(team(1)))
    monkeypatch.setattr(token, "prompt_parts", lambda *_: {"head": 1e6, "attention": 4000, "MLP": 1})
    assert model.prompt_us(0, 8, 0) == 31 * 1000 + 3


def test_just_enough_layers_are_run_for_their_weights_to_be_cold(monkeypatch):
    """Routed experts do not count, since a token reads only some of them."""
    attention = 4 * 1024 * 1024
    monkeypatch.setattr(random_layers, "cold_bytes", lambda team: int(5.5 * attention))
    model = RandomLayers(rank_config(MIXTURE | {"num_hidden_layers": 40}, 1), LayerOptions(team(1)))
    assert model.layers_run == 6


@pytest.mark.parametrize("name", ["HYBRID", "INDEXED", "SINKS", "SHARED_KEYS"])
@pytest.mark.parametrize("tp", [1, 2])
def test_a_few_layers_of_any_family_stand_for_all(name, tp, anything_is_cold):
    config = getattr(networks, name)
    lists = {key: 6 * value for key, value in config.items() if isinstance(value, list)}
    config = config | lists | {"num_hidden_layers": 6 * config["num_hidden_layers"]}
    model = RandomLayers(rank_config(config, tp), LayerOptions(team(1)))
    assert model.steps_run.keys() == model.steps.keys()
    assert 4 <= model.layers_run < config["num_hidden_layers"]
    assert model.prompt_us(0, 8, 0) > 0


def test_a_drafter_is_timed_on_questions(tmp_path):
    folder = talkers.write(tmp_path / "model", eos_token_id=[])
    flags = ["bench", "--model", folder, "--drafter", folder, *QUICK]
    rows = json.loads(command(*flags, "--json").stdout)["drafts"]
    assert [(row["questions"], row["temperature"]) for row in rows] == [
        (kind, temperature) for temperature in (0, 0.7) for kind in ("chat", "code", "arithmetic")
    ]
    for row in rows:
        assert min(row["gain"], row["tokens_per_second"], row["plain_tokens_per_second"]) > 0
        assert 1 <= row["tokens_per_pass"] <= 16
    assert "tokens a pass" in command(*flags).stdout
    assert (
        "needs a model with weights"
        in command("bench", "--model", "llama-3.1-8b", "--drafter", folder).stderr
    )
