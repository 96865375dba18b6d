"""What a rank holds of a model, and the tokens/s made from its timings."""

import json

import networks
import pytest
from helpers import command, team

from intelgemm._bench import layers, token
from intelgemm._bench.blocks import describe
from intelgemm._bench.models import decoder_blocks, open_model
from intelgemm._layers.options import LayerOptions


def table(config, tp):
    return [(block.layers, describe(block)) for block in decoder_blocks(config, tp)]


def test_the_built_in_models():
    assert table(open_model("DeepSeek-R1")[0], 6) == [
        (61, "ic7168oc1536+576"),
        (61, "ic1536oc4224"),  # 22 heads
        (61, "ic512oc5632"),
        (61, "ic2816oc7168"),
        (58, "8 of 256 7168x352 + 7168x352"),
        (3, "7168x3072"),
    ]
    assert table(open_model("llama-3.1-8b")[0], 3) == [
        (32, "ic4096oc1408+384+384"),
        (32, "ic1408oc4096"),
        (32, "4096x4800"),
    ]
    assert table(open_model("qwen3-30b-a3b")[0], 1) == [
        (48, "ic2048oc4096+512+512"),
        (48, "ic4096oc2048"),
        (48, "8 of 128 2048x768"),
    ]


def test_gpt2_has_no_gate():
    config = {"model_type": "gpt2", "n_embd": 768, "n_head": 12, "n_layer": 12, "n_inner": None}
    assert table(config, 1)[2:] == [(12, "ic768oc3072"), (12, "ic3072oc768")]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{", "not valid JSON"),
        ("[]", "JSON object"),
        ("{}", "no num_hidden_layers"),
        ('{"n_layer": "2"}', "must be an integer"),
    ],
)
def test_a_bad_config(tmp_path, text, words):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=words):
        decoder_blocks(open_model(str(tmp_path))[0], 1)


def test_an_mlp_that_may_lack_a_gate_is_counted_right_or_refused():
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 1}
    sizes |= {"hidden_act": "relu2"}
    blocks = decoder_blocks(sizes | {"model_type": "arcee"}, 1)
    assert sum(block.ic * sum(block.ocs) for block in blocks) == 4 * 64 * 64 + 2 * 64 * 256
    with pytest.raises(ValueError, match="may lack a gate"):
        decoder_blocks(sizes | {"model_type": "other"}, 1)


def test_tokens_a_second_come_from_all_the_layers(tmp_path):
    config = {
        "num_hidden_layers": 5,
        "hidden_size": 1024,
        "num_attention_heads": 16,
        "intermediate_size": 512,
    }
    config |= {"num_local_experts": 8, "num_experts_per_tok": 2, "n_shared_experts": 1}
    (tmp_path / "config.json").write_text(json.dumps({"text_config": config}), encoding="utf-8-sig")
    done = command("bench", "--model", tmp_path / "config.json", "--tp", 2, "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert [row["bytes"] for row in report["results"]] == [1024 * 1536, 512 * 1024, 3 * 3 * 1024 * 256]
    assert report["tokens_per_second"] == pytest.approx(1e6 / 5 / sum(row["us"] for row in report["results"]))


def test_a_table_of_speeds(tmp_path):
    model, table = networks.write(tmp_path / "model"), tmp_path / "results.csv"
    flags = ["--threads", "1,2", "--context", "4990,0", "--prompt", 64, "--all-nodes", "--seconds", 0.05]
    done = command("bench", "--model", model, *flags, "--csv", table, "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    cases = [(row["threads"], row["context"], row["prompt"]) for row in report["speeds"]]
    assert cases == [(1, 4990, 10), (1, 0, 64), (2, 4990, 10), (2, 0, 64)]
    assert report["speeds"][2]["tokens_per_second"] == report["token"]["tokens_per_second"]
    heading, first = (line.split(",") for line in table.read_text().splitlines()[:2])
    assert heading[-2:] == ["prompt_threads2_context0", "decode_threads2_context0"]
    assert float(first[-2]) == report["speeds"][3]["prompt_tokens_per_second"]


def test_a_prompts_time_is_scaled_to_all_the_layers(monkeypatch):
    monkeypatch.setattr(layers, "cold_bytes", lambda team: 1)
    model = layers.RandomLayers(
        networks.LATENT | {"num_hidden_layers": 31, "first_k_dense_replace": 3}, 1, LayerOptions(team(1))
    )
    monkeypatch.setattr(token, "prompt_parts", lambda *_: {"head": 1e6, "attention": 4000, "MLP": 1})
    assert model.prompt_us(0, 8, 0) == 31 * 1000 + 3


@pytest.mark.parametrize("name", ["HYBRID", "INDEXED", "SINKS", "SHARED_KEYS"])
@pytest.mark.parametrize("tp", [1, 2])
def test_a_few_layers_of_any_family_stand_for_all(name, tp, monkeypatch):
    monkeypatch.setattr(layers, "cold_bytes", lambda team: 1)
    config = getattr(networks, name)
    lists = {key: 6 * value for key, value in config.items() if isinstance(value, list)}
    config = config | lists | {"num_hidden_layers": 6 * config["num_hidden_layers"]}
    model = layers.RandomLayers(config, tp, LayerOptions(team(1)))
    assert model._built.keys() == model._declared.keys()
    assert 4 <= model._layers_run < config["num_hidden_layers"]
    assert model.prompt_us(0, 8, 0) > 0
