"""The decoder against transformers, on small random models in which each setting matters."""

import json

import models
import numpy as np
import pytest
import torch
import transformers
from networks import all_logits, tokens
from reference import assert_same_bits, relative_error

import intelgemm as ig
import intelgemm.torch

TEXT = tokens(150)
SIZES = models.SIZES | {"num_key_value_heads": 2, "max_position_embeddings": 256}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
WINDOW = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 0}


def rope(base, **changes):
    return {"rope_parameters": base | changes}, {"rope_parameters": base}


# The architecture, its settings, and others under which the same weights must give other logits.
CASES = {
    "plain": ("llama", {}, {"hidden_act": "gelu_pytorch_tanh"}),
    "gelu": ("llama", {"hidden_act": "gelu"}, {}),
    "epsilon": ("llama", {"rms_norm_eps": 0.3}, {}),
    "tied head": ("llama", {"tie_word_embeddings": True}, None),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}, {"attention_bias": True}),
    "one key head": ("llama", {"num_key_value_heads": 1, "head_dim": 10}, None),
    "wide heads": ("llama", {"num_key_value_heads": 4, "head_dim": 136}, None),
    "theta": ("llama", *rope({"rope_type": "default"}, rope_theta=50.0)),
    "linear": ("llama", *rope({"rope_type": "linear", "factor": 1.0}, factor=3.0)),
    "llama3": ("llama", *rope(LLAMA3, high_freq_factor=9.0)),
    "yarn": ("qwen2", {"rope_parameters": YARN}, {}),
    "yarn's factor": ("qwen2", *rope(YARN, attention_factor=0.7)),
    "yarn's mscale": ("llama", *rope(YARN, mscale=0.3, mscale_all_dim=1.5)),
    "yarn's betas": ("llama", *rope(YARN, beta_fast=4.0, beta_slow=0.5)),
    "yarn untruncated": ("llama", *rope(YARN, truncate=False)),
    "window": ("mistral", {"sliding_window": 7}, {"sliding_window": 8}),
    "no window": ("mistral", {"sliding_window": None}, {"sliding_window": 70}),
    "later windows": ("qwen2", WINDOW | {"max_window_layers": 1}, WINDOW),
    "unused window": ("qwen2", WINDOW | {"use_sliding_window": False}, WINDOW),
    "layer types": ("qwen3", WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}, WINDOW),
    "head norms": ("qwen3", {"attention_bias": True, "head_dim": 32}, {"head_dim": 32}),
}


def build(kind, settings):
    config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(SIZES | settings)))
    return models.lively(transformers.AutoModelForCausalLM.from_config(config).eval())


@torch.no_grad()
def logits_of(model):
    return model(torch.tensor([TEXT])).logits[0].float().numpy()


def ours(folder, **options):
    return all_logits(ig.Decoder.load(folder, **options), TEXT, [100, 101])


@pytest.mark.parametrize("case", CASES)
def test_each_setting(case, tmp_path):
    kind, settings, others = CASES[case]
    (model := build(kind, settings)).save_pretrained(tmp_path)
    assert relative_error(ours(tmp_path), wanted := logits_of(model)) < 0.005
    if others is not None:
        (other := build(kind, others)).load_state_dict(model.state_dict(), strict=False)
        assert relative_error(logits_of(other), wanted) > 0.04


@pytest.mark.parametrize("key", ["type", "rope_type"])
def test_the_old_spelling(tmp_path, key):
    build("qwen2", {"rope_parameters": YARN | {"rope_theta": 500.0}}).save_pretrained(tmp_path)
    wanted, config = ours(tmp_path), json.loads((tmp_path / "config.json").read_text())
    scaling = config.pop("rope_parameters")
    scaling[key] = scaling.pop("rope_type")
    del config["layer_types"]
    config |= {
        "rope_theta": scaling.pop("rope_theta"),
        "rope_scaling": scaling,
        "torch_dtype": config.pop("dtype"),
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_same_bits(ours(tmp_path), wanted)


@pytest.mark.parametrize("format", models.FORMATS)
def test_each_format(format, tmp_path):
    write, error, _ = models.FORMATS[format]
    write(model := models.small("llama"), tmp_path)
    assert relative_error(ours(tmp_path), logits_of(model)) < 2.5 * error


class TestUseDecoder:
    @pytest.fixture
    def model(self):
        return intelgemm.torch.quantize(build("qwen3", {"head_dim": 32, "attention_bias": True}))

    @pytest.mark.parametrize("options", [{}, {"num_beams": 3}], ids=["greedy", "beams"])
    def test_the_same_tokens(self, model, options):
        prompts = torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10]])
        options = options | {"attention_mask": (prompts > 0).long(), "max_new_tokens": 6, "pad_token_id": 0}
        wanted, calls = model.generate(prompts, **options), []
        model.lm_head.register_forward_hook(lambda *_: calls.append(1))
        assert np.array_equal(intelgemm.torch.use_decoder(model).generate(prompts, **options), wanted)
        assert not calls
        intelgemm.torch.use_decoder(model, False).generate(prompts, **options)
        assert calls

    def test_what_it_cannot_give(self, model):
        with pytest.raises(ValueError, match="output_attentions"):
            intelgemm.torch.use_decoder(model).generate(torch.tensor([[1]]), output_attentions=True)
        with pytest.raises(ValueError, match="c_attn is not one"):
            intelgemm.torch.use_decoder(intelgemm.torch.quantize(models.small("gpt2")))
