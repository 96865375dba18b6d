"""Every reader uses or names each tensor and each quantization setting."""

import json

import models
import networks
import numpy as np
import pytest
import torch
import transformers
from reference import F32, relative_error

import intelgemm as ig
from intelgemm._bench.models import rank_config
from intelgemm._models.opening import open_checkpoint
from intelgemm._weights.convert import Conversion
from intelgemm.torch import from_pretrained

UP = "model.layers.0.mlp.up_proj"
READERS = {
    "load": lambda folder: ig.load(folder)[UP],
    "Decoder": ig.Decoder.load,
    "from_pretrained": from_pretrained,
    "convert": lambda folder: Conversion(open_checkpoint(folder), folder / "out"),
}
every_reader = pytest.mark.parametrize("read", READERS.values(), ids=READERS)


def with_tensor(folder, name):
    return networks.write(folder, tensors=networks.tensors_of(networks.CONFIG) | {name: np.ones(80, F32)})


@every_reader
@pytest.mark.parametrize("part", ["pre_quant_scale", "weight.absmax", "input_quantizer._pre_quant_scale"])
def test_a_tensor_beside_a_matrix(read, part, tmp_path):
    with pytest.raises(ValueError, match=part):
        read(with_tensor(tmp_path, f"{UP}.{part}"))


@every_reader
def test_a_scale_beside_floats(read, tmp_path):
    with pytest.raises(ValueError, match=r"no use for the .*weight_scale_inv"):
        read(with_tensor(tmp_path, f"{UP}.weight_scale_inv"))


@every_reader
@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"transform_config": {"config_groups": {"a": {}}}}, "rotations"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "4-bit"),
    ],
)
def test_a_setting_that_changes_the_weights(read, settings, words, tmp_path):
    with pytest.raises(ValueError, match=words):
        read(networks.write(tmp_path, quantization_config=settings))


@every_reader
def test_an_unknown_setting(read, tmp_path):
    with pytest.raises(ValueError, match=r"novel_idea = 3.*--set novel_idea=null"):
        read(networks.write(tmp_path, quantization_config={"quant_method": "fp8", "novel_idea": 3}))


@every_reader
@pytest.mark.parametrize("method", ["turned", ["fp8"]], ids=str)
def test_an_unknown_method(read, method, tmp_path):
    with pytest.raises(ValueError, match="quant_method"):
        read(networks.write(tmp_path, quantization_config={"quant_method": method}))


def test_settings_override_the_files(tmp_path):
    odd = {"novel_idea": 3, "quantization_config": {"quant_method": "fp8", "other_idea": 1}}
    wanted = networks.all_logits(networks.load(networks.write(tmp_path / "plain", rms_norm_eps=0.5)), [1, 2])
    settings = {"novel_idea": None, "other_idea": None, "rms_norm_eps": 0.5}
    net = networks.load(networks.write(tmp_path / "odd", **odd), settings=settings)
    assert (networks.all_logits(net, [1, 2]) == wanted).all()
    with pytest.raises(ValueError, match="misspelt = 1"):
        networks.load(tmp_path / "plain", settings={"misspelt": 1})


def test_from_pretrained_refuses_what_it_would_leave(tmp_path):
    with pytest.raises(ValueError, match=r"no use for the tensor model\.extra"):
        from_pretrained(with_tensor(tmp_path, "model.extra"))
    with pytest.raises(ValueError, match="Qwen3ForSequenceClassification"):
        from_pretrained(networks.write(tmp_path, architectures=["Qwen3ForSequenceClassification"]))


def test_a_stored_head_wins_over_tying(tmp_path):
    (model := models.small("llama")).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(model.config.to_dict() | {"tie_word_embeddings": True}))
    assert (
        relative_error(models.logits(from_pretrained(tmp_path, skip="lm_head")), models.logits(model)) < 0.02
    )


def test_the_usual_options_of_transformers(tmp_path, monkeypatch):
    monkeypatch.setattr("intelgemm.torch._pretrained.this_cpu_flags", set)
    with pytest.warns(RuntimeWarning, match="pass dtype=torch.float32"):
        model = from_pretrained(
            networks.write(tmp_path),
            torch_dtype=torch.bfloat16,
            attn_implementation="eager",
            device_map="cpu",
        )
    assert (model.dtype, model.config._attn_implementation) == (torch.bfloat16, "eager")
    with pytest.raises(TypeError, match="load_in_8bit"):
        from_pretrained(tmp_path, load_in_8bit=True)


@pytest.mark.parametrize("kind", ["llama4_text", "nemotron_h", "jamba", "mamba2", "gpt2", "gemma2"])
def test_bench_refuses_a_model_that_the_decoder_cannot_run(kind):
    config = {"num_hidden_layers": 2, "num_attention_heads": 8, "intermediate_size": 64}
    with pytest.raises(ValueError, match=kind):
        rank_config(config | transformers.AutoConfig.for_model(kind).to_dict(), 1)


@pytest.mark.parametrize("kind", ["olmo2", "phi3", "qwen2_moe", "mixtral", "deepseek_v3"])
def test_bench_takes_the_usual_architectures(kind):
    config = transformers.AutoConfig.for_model(kind).to_dict()
    assert rank_config(config, 2)["num_attention_heads"] == config["num_attention_heads"] // 2
