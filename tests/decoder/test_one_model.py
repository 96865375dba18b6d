"""Loading, `convert` and `intelgemm.torch` give one model, or say why they cannot."""

import json

import pytest
import talkers
import torch
import transformers
from families import FAMILIES, SIZES, TEXT, build
from networks import all_logits
from reference import assert_same_bits
from safetensors.torch import load_file, save_file

import intelgemm as ig
import intelgemm.torch
from intelgemm._cli import _parse as parse
from intelgemm._cli import bench, score
from intelgemm._cli import convert as convert_command

WHOLE_GROUPS = {"hidden_size": 128, "intermediate_size": 64, "moe_intermediate_size": 32, "head_dim": 32}
WHOLE_GROUPS |= {"shared_expert_intermediate_size": 32, "global_head_dim": 32, "linear_value_head_dim": 32}


def stacked(folder, family):
    kind, settings = FAMILIES[family]
    sizes = {name: size for name, size in WHOLE_GROUPS.items() if name in SIZES | settings}
    build(kind, settings | sizes).save_pretrained(folder, save_original_format=False)
    return folder


def convert(source, out):
    convert_command.run(parse(["convert", str(source), str(out), "--bits", "4"])[1])
    return out


def logits(folder, **options):
    return all_logits(ig.Decoder.load(folder, activations="int8x2", **options), TEXT[:20])


def test_stacked_experts_get_the_bits(tmp_path, capsys):
    source = stacked(tmp_path / "in", "qwen3_5_moe")
    assert_same_bits(logits(convert(source, tmp_path / "out")), logits(source, bits=4, group_size=32))
    assert "stay float" not in capsys.readouterr().out


@pytest.mark.parametrize("family", ["gemma4 with experts", "gpt_oss"])
def test_stacks_that_stay_float_are_said(family, tmp_path, capsys):
    source = stacked(tmp_path / "in", family)
    assert_same_bits(
        logits(convert(source, tmp_path / "out"), bits=4, group_size=32),
        logits(source, bits=4, group_size=32),
    )
    assert "stacked experts stay float" in capsys.readouterr().out


def test_transformers_loads_a_converted_vision_model(tmp_path):
    vision = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = json.loads(json.dumps(SIZES | FAMILIES["gemma3"][1]))
    config = transformers.AutoConfig.for_model("gemma3", text_config=text, vision_config=vision)
    (model := transformers.AutoModelForImageTextToText.from_config(config)).save_pretrained(tmp_path / "in")
    loaded = type(model).from_pretrained(convert(tmp_path / "in", tmp_path / "out"))
    wanted, got = (each.model.vision_tower.state_dict() for each in (model, loaded))
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def test_mxfp4_experts_are_named_where_they_are_not_read(tmp_path):
    tensors = load_file(file := stacked(tmp_path, "gpt_oss") / "model.safetensors")
    name = "model.layers.0.mlp.experts.down_proj"
    save_file(tensors | {f"{name}_blocks": tensors.pop(name).byte()}, file)
    with pytest.raises(ValueError, match="experts in MXFP4, which only"):
        intelgemm.torch.from_pretrained(tmp_path)


def test_use_decoder_takes_stored_buffers(tmp_path):
    model = intelgemm.torch.from_pretrained(stacked(tmp_path, "gemma4"))
    wanted = list(ig.Decoder.load(tmp_path, activations="int8x2").generate(TEXT[:9], max_new_tokens=3))
    got = intelgemm.torch.use_decoder(model).generate(torch.tensor([TEXT[:9]]), max_new_tokens=3)
    assert got[0, 9:].tolist() == wanted


@pytest.mark.parametrize("command", [score, bench], ids=["score", "bench"])
def test_a_context_is_refused_before_the_weights_load(command, tmp_path, monkeypatch):
    monkeypatch.setattr(command, "decoder_of", lambda *_: pytest.fail("it loaded the weights"))
    (text := talkers.write(tmp_path) / "text").write_text("Some words")
    words = ["score", tmp_path, text] if command is score else ["bench", "--model", tmp_path]
    with pytest.raises(ValueError, match=r"--context must be from \d to (4999|5000)"):
        command.run(parse([*map(str, words), "--context", "9999"])[1])


def test_an_adapter_on_a_stack_that_stays_whole_is_refused(tmp_path):
    source = stacked(tmp_path / "in", "gpt_oss")
    module = "base_model.model.model.layers.0.mlp.experts.0.down_proj"
    halves = {f"{module}.lora_A.weight": torch.ones(2, 64), f"{module}.lora_B.weight": torch.ones(128, 2)}
    save_file(halves, source / "adapter_model.safetensors")
    (source / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2}))
    for read in (intelgemm.torch.from_pretrained, lambda source: convert(source, tmp_path / "out")):
        with pytest.raises(ValueError, match="which stays in a stack"):
            read(source)


def test_a_layer_of_gpt_oss_needs_only_its_own_shard(tmp_path):
    build(*FAMILIES["gpt_oss"]).save_pretrained(tmp_path, max_shard_size="500KB")
    shards = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    (tmp_path / shards["model.layers.1.mlp.experts.gate_up_proj"]).unlink()
    layers = ig.load(tmp_path)
    assert layers["model.layers.0.mlp.experts.1.up_proj"].bias is not None
    with pytest.raises(FileNotFoundError, match="lacks the shard"):
        layers["model.layers.1.mlp.experts.1.up_proj"]


def test_the_users_settings_decide_how_experts_are_stacked(tmp_path):
    wanted = logits(stacked(tmp_path, "gpt_oss"))
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": None}))
    assert_same_bits(logits(tmp_path, settings={"model_type": "gpt_oss"}), wanted)
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_local_experts": 5}))
    with pytest.raises(ValueError, match="a matrix for each of 5 experts"):
        ig.load(tmp_path)["model.layers.0.mlp.experts.1.up_proj"]
