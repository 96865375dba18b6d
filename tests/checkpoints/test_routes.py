"""Loading a model with some `bits`, and converting it to them first, give one model."""

import json
import tracemalloc

import gguf
import models
import networks
import numpy as np
import pytest
import torch
import transformers
from helpers import command
from reference import F32, assert_same_bits, random_rows, relative_error

import intelgemm as ig
import intelgemm.torch

SIZES = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def test_a_latent_model_at_4_bits(tmp_path):
    models.small("deepseek_v3").save_pretrained(source := tmp_path / "source")
    out = tmp_path / "out"
    assert command("convert", source, out, "--bits", 4).returncode == 0
    loaded, converted = (
        networks.load(source, bits=4, group_size=32, activations="int8x2"),
        networks.load(out, activations="int8x2"),
    )
    assert_same_bits(*(networks.all_logits(net, networks.tokens(20)) for net in (loaded, converted)))
    loaded, converted = intelgemm.torch.from_pretrained(source, bits=4), intelgemm.torch.from_pretrained(out)
    assert np.array_equal(models.logits(loaded), models.logits(converted))
    assert loaded.lm_head.first_layer().bits == 8


def test_the_embedding_of_a_fast_4_bit_decoder_takes_a_byte(tmp_path):
    config = networks.CONFIG | {"hidden_size": 96, "vocab_size": 30000}
    tensors = networks.tensors_of(config)
    for name in [name for name in tensors if name.endswith(("o_proj.weight", "down_proj.weight"))]:
        tensors[name][:] = 0  # so that the logits show the embedding alone
    networks.write(tmp_path, config, tensors)
    four, eight = (networks.load(tmp_path, bits=bits) for bits in (4, 8))
    assert eight.nbytes - four.nbytes == pytest.approx(30000 * 96 * (4 - 1.125), rel=0.02)
    assert 0 < relative_error(*(networks.all_logits(net, [0, 7, 29999]) for net in (four, eight))) < 0.01


def test_convert_keeps_all_but_other_weights(tmp_path):
    source = networks.write(tmp_path / "source")
    kept = ["README.md", "tekken.json", "1_Pooling/config.json", "2_Dense/model.safetensors", "code/model.py"]
    for name in [
        *kept,
        "pytorch_model.bin",
        "original/consolidated.pth",
        ".git/HEAD",
        "quantize_config.json",
    ]:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    out = tmp_path / "out"
    assert command("convert", source, out).returncode == 0
    found = {str(path.relative_to(out)) for path in out.rglob("*") if path.is_file()}
    assert found == {*kept, "config.json", "model.safetensors"}


def test_a_gguf_files_neighbours_are_not_its_own(tmp_path):
    tensors = {"blk.0.ffn_up.weight": random_rows(4, 32, F32)}
    vocabulary = {"tokenizer_model": "llama", "token_list": ["a", "b"], "token_scores": [0.0, 1.0]}
    models.gguf_file(tmp_path / "m.gguf", "llama", tensors, **vocabulary)
    (tmp_path / "tokenizer.json").write_text("{}")
    assert command("convert", tmp_path / "m.gguf", tmp_path / "out").returncode == 0
    assert json.loads((tmp_path / "out/tokenizer.json").read_text())["model"]["vocab"] == {"a": 0, "b": 1}


def test_groups_are_packed_a_few_panels_at_a_time(tmp_path):
    weight = random_rows(40_000, 1024, np.float16)
    layers = ig.load(networks.write(tmp_path, tensors={"a.weight": weight}), team=ig.Team(1), bits=4)
    tracemalloc.start()
    layer = layers["a"]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < weight.size / 4
    assert_same_bits(layer.to_float()[-2000:], ig.Linear(weight[-2000:], bits=4).to_float())


def with_a_loud_group(path, kind, ratio):
    weight = random_rows(32, 512, F32)
    weight[:, 0] = 2.5 * ratio
    models.gguf_file(path, "any", {"a.weight": weight}, kind)
    return weight


@pytest.mark.parametrize(("kind", "ratio"), [("Q8_0", 1e3), ("Q4_0", 1e4)])
def test_groups_that_would_be_rounded_coarsely_are_refused(tmp_path, kind, ratio):
    with_a_loud_group(tmp_path / "m.gguf", kind, ratio)
    with pytest.raises(ValueError, match="too far below its largest to be held; pass bits=8"):
        ig.load(tmp_path / "m.gguf", group_size=32)["a"]
    assert ig.load(tmp_path / "m.gguf", bits=8)["a"].bits == 8


def test_groups_a_little_apart_are_held(tmp_path):
    weight = with_a_loud_group(tmp_path / "m.gguf", "Q8_0", 30)
    got = ig.load(tmp_path / "m.gguf", group_size=32)["a"].to_float()
    stored = gguf.dequantize(gguf.quantize(weight, kind := gguf.GGMLQuantizationType.Q8_0), kind)
    assert relative_error(got[:, 32:], stored[:, 32:]) < 0.003


def test_one_dead_group_in_a_long_row_is_held():
    weight = random_rows(16, 2048, F32)
    weight[:, :32] *= 1e-6
    assert np.abs(ig.Linear(weight, bits=4).to_float()[:, :32]).max() < 1e-4 * np.abs(weight).max()
    weight[:, :128] *= 1e-6
    with pytest.raises(ValueError, match="too far below"):
        ig.Linear(weight, bits=4)


def test_convert_refuses_a_setting_that_it_would_not_write(tmp_path):
    done = command("convert", networks.write(tmp_path / "in"), tmp_path / "out", "--set", "rope_theta=5")
    assert (done.returncode, "lacks rope_theta" in done.stderr) == (2, True)


def test_a_gguf_file_that_config_json_cannot_describe_is_not_converted(tmp_path):
    tensors = {"token_embd.weight": random_rows(4, 32, F32), "blk.0.ffn_up.weight": random_rows(4, 32, F32)}
    models.gguf_file(
        tmp_path / "m.gguf", "llama", tensors | {"rope_freqs.weight": np.ones(8, F32)}, block_count=1
    )
    done = command("convert", tmp_path / "m.gguf", tmp_path / "out")
    assert (done.returncode, "incomplete" in done.stderr, (tmp_path / "out").exists()) == (2, True, False)


def with_images():
    vision = {"model_type": "pixtral", "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    text = SIZES | {"model_type": "mistral", "num_hidden_layers": 1}
    config = transformers.Mistral3Config(text_config=text, vision_config=vision | {"num_hidden_layers": 1})
    return transformers.Mistral3ForConditionalGeneration(config)


def with_joined_tensors():
    experts = {"moe_intermediate_size": 32, "num_experts_per_tok": 2, "num_local_experts": 12}
    heads = {"kv_lora_rank": 32, "linear_head_dim": 16, "linear_num_heads": 4, "num_hidden_layers": 2}
    return transformers.KimiLinearForCausalLM(transformers.KimiLinearConfig(**SIZES, **experts, **heads))


@pytest.mark.parametrize("skip", [(), "lm_head"])
@pytest.mark.parametrize("make", [with_images, with_joined_tensors])
@torch.no_grad()
def test_from_pretrained_loads_what_transformers_saved(tmp_path, make, skip):
    torch.manual_seed(0)
    model, ids = make().eval(), torch.tensor([[5, 9, 100, 7]])
    model.save_pretrained(tmp_path)
    loaded = intelgemm.torch.from_pretrained(tmp_path, skip=skip)
    want = intelgemm.torch.quantize(model, skip=skip)(input_ids=ids, use_cache=False).logits
    assert type(loaded) is type(model)
    assert torch.equal(loaded(input_ids=ids, use_cache=False).logits, want)


def test_from_pretrained_takes_sampling_settings_from_an_older_config(tmp_path):
    networks.write(tmp_path, networks.CONFIG | {"do_sample": True, "temperature": 0.6})
    settings = intelgemm.torch.from_pretrained(tmp_path).generation_config
    assert (settings.do_sample, settings.temperature) == (True, 0.6)


@pytest.mark.parametrize("activations", ["int8", "int8x2"])
def test_a_converted_gguf_file_gives_its_sources_bits(tmp_path, activations):
    models.write_gguf(models.small("llama"), tmp_path / "source")
    assert command("convert", tmp_path / "source", tmp_path / "out").returncode == 0
    nets = (networks.load(tmp_path / name, activations=activations) for name in ("source", "out"))
    assert_same_bits(*(networks.all_logits(net, networks.tokens(20)) for net in nets))


def test_from_pretrained_keeps_the_default_tokens_of_a_wrapped_model(tmp_path):
    with_images().save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    config = json.loads((tmp_path / "config.json").read_text())
    del config["text_config"]["eos_token_id"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert intelgemm.torch.from_pretrained(tmp_path).generation_config.eos_token_id == 2
