"""The decoder against transformers, on small random models in which each setting matters."""

import json
import re

import models
import numpy as np
import pytest
import torch
from families import DEEPSEEK, GROWING, QWEN, YARN, assert_close, build, logits_of, ours
from reference import assert_same_bits, relative_error
from safetensors.torch import load_file, save_file

import intelgemm.torch

LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
WINDOW = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 0}


def deepseek(others=DEEPSEEK, **changes):
    return "deepseek_v3", DEEPSEEK | changes, others


GEMMA = {
    "head_dim": 32,
    "sliding_window": 11,
    "layer_types": ["sliding_attention", "full_attention"],
    "query_pre_attn_scalar": 400,  # its norms multiply by 1 + w, so the scores are large
}
GEMMA_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
}


def gemma(others=GEMMA, **changes):
    return "gemma3_text", GEMMA | changes, others


def gemma_rope(layer_type):
    return gemma(rope_parameters={layer_type: GEMMA_ROPE[layer_type]})


GRANITE = {"attention_multiplier": 0.15}  # the default of 1 gives large scores, which magnify rounding


def granite(others=GRANITE, **changes):
    return "granite", GRANITE | changes, others


def granitemoe(others=GRANITE, **changes):
    return "granitemoe", GRANITE | changes, others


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
    "growing queries": ("ministral3", *rope(GROWING, llama_4_scaling_beta=0.1)),
    "yarn untruncated": ("llama", *rope(YARN, truncate=False)),
    "window": ("mistral", {"sliding_window": 7}, {"sliding_window": 8}),
    "no window": ("mistral", {"sliding_window": None}, {"sliding_window": 70}),
    "later windows": ("qwen2", WINDOW | {"max_window_layers": 1}, WINDOW),
    "unused window": ("qwen2", WINDOW | {"use_sliding_window": False}, WINDOW),
    "layer types": ("qwen3", WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}, WINDOW),
    "head norms": ("qwen3", {"attention_bias": True, "head_dim": 32}, {"head_dim": 32}),
    "mixtral": ("mixtral", {"num_local_experts": 5}, {"num_local_experts": 5, "num_experts_per_tok": 3}),
    "mixtral's window": ("mixtral", {"sliding_window": 9}, {}),
    "normalized scores": ("qwen3_moe", QWEN | {"norm_topk_prob": True}, QWEN),
    "raw scores": ("qwen3_moe", QWEN, QWEN | {"norm_topk_prob": True}),
    "a dense layer": ("qwen3_moe", QWEN | {"mlp_only_layers": [1]}, None),
    "every other layer": ("qwen3_moe", QWEN | {"decoder_sparse_step": 2, "attention_bias": True}, None),
    "one group": deepseek(topk_group=1),
    "no groups": deepseek(None, n_group=1, topk_group=1, first_k_dense_replace=0),
    "scaled experts": deepseek(routed_scaling_factor=1.0),
    "raw sigmoids": deepseek(norm_topk_prob=False),
    "two shared experts": deepseek(None, n_shared_experts=2),
    "whole queries": deepseek(None, q_lora_rank=None, num_attention_heads=52, num_key_value_heads=52),
    "latent biases": deepseek(attention_bias=True),
    "halves turn": deepseek(rope_interleave=False),
    "latent epsilon": deepseek(rms_norm_eps=0.3),
    "latent yarn": deepseek(rope_parameters=YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}),
    "gemma's window": gemma(sliding_window=5),
    "gemma's scale": gemma(query_pre_attn_scalar=150),
    "gemma's sliding rope": gemma_rope("sliding_attention"),
    "gemma's full rope": gemma_rope("full_attention"),
    "gemma's soft cap": gemma(final_logit_softcapping=2.0),
    "gemma's activation": gemma(hidden_activation="silu"),
    "gemma's biases": gemma(attention_bias=True, tie_word_embeddings=False),
    "olmo": ("olmo2", {"attention_bias": True}, {}),
    "olmo's rope": ("olmo2", *rope({"rope_type": "default"}, rope_theta=50.0)),
    "olmo's epsilon": ("olmo2", {"rms_norm_eps": 0.3}, {}),
    "granite's embedding": granite(embedding_multiplier=12),
    "granite's residual": granite(residual_multiplier=0.22),
    "granite's scale": granite(attention_multiplier=0.015625),
    "granite's logits": granite(logits_scaling=8),
    "granite's attention biases": granite(attention_bias=True),
    "granite's MLP biases": granite(mlp_bias=True),
    "granite's epsilon": granite(rms_norm_eps=0.3),
    "granite's activation": granite(hidden_act="gelu"),
    "granite's rope": granite(rope_parameters={"rope_type": "default", "rope_theta": 50.0}),
    "granite's tied head": granite(
        None, tie_word_embeddings=True, embedding_multiplier=12, residual_multiplier=0.22, logits_scaling=8
    ),
    "granitemoe's experts": granitemoe(None, num_local_experts=5),
    "granitemoe's chosen experts": granitemoe(num_experts_per_tok=4),
    "granitemoe's width": granitemoe(None, intermediate_size=40),
    "granitemoe's activation": granitemoe(hidden_act="gelu"),
}


@pytest.mark.parametrize("case", CASES)
def test_each_setting(case, tmp_path):
    kind, settings, others = CASES[case]
    (model := build(kind, settings)).save_pretrained(tmp_path)
    assert_close(ours(tmp_path), model)
    if others is not None:
        (other := build(kind, others)).load_state_dict(model.state_dict(), strict=False)
        assert relative_error(logits_of(other), logits_of(model)) > 0.04


@pytest.mark.parametrize(
    "case", ["biases", "one key head", "wide heads", "window", "raw scores", "latent yarn", "gemma's window"]
)
def test_the_default_arithmetic(case, tmp_path):
    """Small random models magnify its rounding to about 0.03."""
    (model := build(*CASES[case][:2])).save_pretrained(tmp_path)
    assert np.median(list(map(relative_error, ours(tmp_path, "int8+"), logits_of(model)))) < 0.045


@pytest.mark.parametrize("activations", ["int8+", "int8x2"])
def test_large_key_biases(tmp_path, activations):
    """Qwen2 has them in the channels that turn most slowly."""
    model, errors = build("qwen2", {"head_dim": 64, "rope_parameters": {"rope_theta": 1e6}}), []
    for bias in (0, 100):
        for layer in model.model.layers:
            layer.self_attn.k_proj.bias.data.view(-1, 64)[:, [30, 31, 62, 63]] = bias
        model.save_pretrained(tmp_path)
        errors.append(relative_error(ours(tmp_path, activations), logits_of(model)))
    assert errors[1] < (1.5 * errors[0] if activations == "int8+" else 0.02)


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


def test_gemma_as_it_was_published(tmp_path):
    changes = {"num_hidden_layers": 4, "layer_types": None, "sliding_window_pattern": 3}
    (model := build("gemma3_text", GEMMA | changes | {"rope_parameters": GEMMA_ROPE})).save_pretrained(
        tmp_path
    )
    config = json.loads((tmp_path / "config.json").read_text())
    for name in ("layer_types", "rope_parameters", "tie_word_embeddings", "_sliding_window_pattern"):
        del config[name]
    config |= {"rope_theta": 900.0, "rope_local_base_freq": 30.0, "sliding_window_pattern": 3}
    config |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "cache_implementation": "hybrid"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_close(ours(tmp_path), model)


def test_granites_defaults(tmp_path):
    build("granite", {}).save_pretrained(tmp_path)
    wanted, config = ours(tmp_path), json.loads((tmp_path / "config.json").read_text())
    for name in ("embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling"):
        del config[name]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_same_bits(ours(tmp_path), wanted)


def test_granitemoes_defaults(tmp_path):
    build("granitemoe", {}).save_pretrained(tmp_path)
    wanted, config = ours(tmp_path), json.loads((tmp_path / "config.json").read_text())
    for name in ("num_local_experts", "num_experts_per_tok", "hidden_act"):
        del config[name]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_same_bits(ours(tmp_path), wanted)


def test_granitemoe_under_the_names_of_its_modules(tmp_path):
    (model := build("granitemoe", GRANITE)).save_pretrained(tmp_path / "published")
    model.save_pretrained(tmp_path / "renamed", save_original_format=False)
    assert_same_bits(ours(tmp_path / "renamed"), ours(tmp_path / "published"))


@pytest.mark.parametrize("case", ["mixtral", "normalized scores"])
def test_a_mixture_from_gguf(case, tmp_path):
    """Float32, so that it must give the bits of the folder."""
    (model := build(*CASES[case][:2])).save_pretrained(tmp_path)
    assert_same_bits(ours(models.write_gguf_mixture(model, tmp_path / "model.gguf")), ours(tmp_path))


@pytest.mark.parametrize("format", models.FORMATS)
def test_each_format(format, tmp_path):
    write, error, _ = models.FORMATS[format]
    write(model := models.small("llama"), tmp_path)
    assert relative_error(ours(tmp_path), logits_of(model)) < 2.5 * error


@pytest.mark.parametrize("format", ["bfloat16", "fp8", "w8a8"])
@pytest.mark.parametrize("case", ["mixtral", "normalized scores", "latent yarn"])
@pytest.mark.thorough
def test_a_mixture_in_each_format(case, format, tmp_path):
    (model := build(*CASES[case][:2])).save_pretrained(tmp_path)
    tensors, meant = load_file(tmp_path / "model.safetensors"), {}
    for name, value in list(tensors.items()):
        if format == "bfloat16" or not re.search(r"(_proj|_mqa|\.w\d)\.weight", name):
            tensors[name] = meant[name] = value.bfloat16()
        elif format == "fp8":
            scale = value.abs().max() / 448 * (1 + torch.rand(-(-len(value) // 32), -(-value.shape[1] // 32)))
            spread = torch.kron(scale, torch.ones(32, 32))[: len(value), : value.shape[1]]
            tensors[name], tensors[f"{name}_scale_inv"] = (value / spread).to(torch.float8_e4m3fn), scale
            meant[name] = tensors[name].float() * spread
        else:
            tensors[f"{name}_scale"] = scale = value.abs().amax(1, keepdim=True) / (
                90 + 37 * torch.rand(len(value), 1)
            )
            tensors[name] = (value / scale).round().to(torch.int8)
            meant[name] = tensors[name] * scale
    save_file(
        {name: value.float() for name, value in meant.items()},
        tmp_path / "model.safetensors",
        {"format": "pt"},
    )
    wanted = logits_of(type(model).from_pretrained(tmp_path))
    if case == "latent yarn":  # V3's layer for predicting further ahead
        tensors["model.layers.2.eh_proj.weight"] = torch.ones(4, 4)
    save_file(tensors, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = (
        {"quant_method": "fp8", "weight_block_size": [32, 32]} if format == "fp8" else None
    )
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert np.median(list(map(relative_error, ours(tmp_path), wanted))) < 0.02


def test_a_routers_ties_go_to_the_lower_index(tmp_path):
    model = build("qwen3_moe", QWEN)
    for layer in model.model.layers:
        layer.mlp.gate.weight.data.zero_()
    model.save_pretrained(tmp_path / "all")
    for layer in model.model.layers:
        layer.mlp.experts.down_proj.data[3:] = 0
    model.save_pretrained(tmp_path / "first three")
    assert_same_bits(ours(tmp_path / "all"), ours(tmp_path / "first three"))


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
