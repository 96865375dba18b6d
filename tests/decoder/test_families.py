"""This year's families against transformers: their own settings, their wrappers and their published files."""

import json
import re

import models
import numpy as np
import pytest
import torch
import transformers
from families import FAMILIES, SIZES, TEXT, assert_close, build, logits_of, ours
from helpers import ROOT
from reference import assert_same_bits, relative_error
from safetensors.torch import load_file, save_file

import intelgemm as ig
from intelgemm._models import registry


def saved(folder, family, **changes):
    kind, settings = FAMILIES[family]
    (model := build(kind, settings | changes)).save_pretrained(folder)
    return model


def edit(folder, *without, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps({name: config[name] for name in config if name not in without} | changes)
    )
    return folder


# The default arithmetic's median error is under 0.04, except in these models, which magnify rounding more.
DEFAULT_ERRORS = {
    "deepseek_v32": 0.055,
    "gemma3": 0.05,
    "gemma4_unified": 0.08,
    "glm_moe_dsa": 0.05,
    "gpt_oss": 0.055,
    "olmo3": 0.05,
    "qwen3_5": 0.055,
    "qwen3_5_moe": 0.065,
    "qwen3_next": 0.09,
}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(family, tmp_path, monkeypatch):
    model = saved(tmp_path, family)
    assert_close(precise := ours(tmp_path), model)
    if family == "gemma3":  # its norms multiply by 1 + w, and such large scores would magnify any rounding
        precise = ours(edit(tmp_path, query_pre_attn_scalar=4000))
    fast = ours(tmp_path, "int8+")
    assert np.median(list(map(relative_error, fast, precise))) < DEFAULT_ERRORS.get(family, 0.04)

    monkeypatch.setenv("INTELGEMM_ISA", "portable")
    net = ig.Decoder.load(tmp_path, team=ig.Team(5), context=len(TEXT))
    net(TEXT[:100] + TEXT[:30], cache := net.new_cache())
    cache.truncate(40)
    assert_same_bits(net(TEXT[40:], cache, all_logits=True), fast[40:])


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("phi3", {"original_max_position_embeddings": 256}),
        ("granite 4", {"position_embedding_type": None}),
        ("smollm3", {"no_rope_layers": [0, 1, 1, 0]}),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 5}),
        ("qwen2_moe", {"norm_topk_prob": True}),
        ("qwen2_moe", {"use_sliding_window": True, "sliding_window": 5}),
        ("glm4_moe", {"use_qk_norm": False, "partial_rotary_factor": 0.25}),
        ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense"]}),
        ("deepseek_v32", {"index_topk": 9}),
        ("glm_moe_dsa", {"indexer_types": None, "index_topk_pattern": "FFS"}),
        ("qwen3_5", {"linear_conv_kernel_dim": 2, "linear_num_value_heads": 2}),
        ("gemma4", {"num_kv_shared_layers": 1, "attention_bias": True}),
        ("gpt_oss", {"swiglu_limit": 0.5}),
        ("gpt_oss", {"swiglu_alpha": 0.5}),
    ],
    ids=str,
)
@pytest.mark.thorough
def test_other_settings(family, changes, tmp_path):
    model = saved(tmp_path, family, **changes)
    assert_close(ours(tmp_path), model)
    assert relative_error(logits_of(model), logits_of(build(*FAMILIES[family]))) > 0.04


# What the makers' own config.json leaves out, and what it has in addition.
PUBLISHED = {
    "phi3": ([], {"full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": False, "mlp_bias": False}),
    "granite 4": (
        [],
        {"init_method": "mup", "normalization_function": "rmsnorm", "layer_types": ["attention"] * 2},
    ),
    "smollm3": (["layer_types"], {"max_window_layers": 28, "pretraining_tp": 2}),
    "glm4_moe_lite": (["mlp_layer_types"], {"topk_method": "noaux_tc", "partial_rotary_factor": 1.0}),
    "minimax_m2": (
        ["rope_parameters", "partial_rotary_factor"],
        {
            "attn_type_list": [1, 1],
            "layernorm_mlp_beta": 1.0,
            "mlp_intermediate_size": 8192,
            "num_mtp_modules": 3,
            "qk_norm_type": "per_layer",
            "rope_theta": 5000000,
            "scoring_func": "sigmoid",
            "shared_intermediate_size": 0,
            "shared_moe_mode": "sigmoid",
            "sliding_window": None,
            "use_mtp": True,
            "use_qk_norm": True,
            "use_routing_bias": True,
        },
    ),
    "deepseek_v3": ([], {"model_type": "kimi_k2", "num_nextn_predict_layers": 0}),
    "deepseek_v32": (["layer_types", "mlp_layer_types", "head_dim"], {"ep_size": 1, "moe_layer_freq": 1}),
    "glm_moe_dsa": (
        ["layer_types", "indexer_types"],
        {"indexer_rope_interleave": True, "index_topk_freq": 2, "index_skip_topk_offset": 1, "head_dim": 192},
    ),
    "qwen3_next": (["layer_types"], {"full_attention_interval": 2, "use_sliding_window": False}),
    "qwen3_5": (
        [],
        {
            "attn_output_gate": True,
            "mamba_ssm_dtype": "float32",
            "mlp_only_layers": [],
            "mtp_num_hidden_layers": 1,
            "rope_parameters": {
                "mrope_interleaved": True,
                "mrope_section": [2, 1, 1],
                "partial_rotary_factor": 0.25,
            },
        },
    ),
    "gemma4 with experts": (
        ["per_layer_config"],
        {"global_head_dim": 32, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"},
    ),
    "gpt_oss": (
        ["swiglu_alpha", "rope_parameters"],
        {
            "experts_per_token": 2,
            "initial_context_length": 4096,
            "rope_theta": 150000,
            "rope_scaling": {
                "rope_type": "yarn",
                "factor": 32.0,
                "truncate": False,
                "original_max_position_embeddings": 4096,
            },
        },
    ),
}


@pytest.mark.parametrize("family", PUBLISHED)
def test_as_it_is_published(family, tmp_path):
    saved(tmp_path, family)
    wanted, (without, changes) = ours(tmp_path), PUBLISHED[family]
    assert_same_bits(ours(edit(tmp_path, *without, **changes)), wanted)


def test_ministral_has_a_window_in_some_layers(tmp_path):
    layers = {"head_dim": 48, "sliding_window": 7, "layer_types": ["full_attention", "sliding_attention"]}
    model = build("ministral", layers)
    model.save_pretrained(tmp_path)
    assert_close(ours(tmp_path), model)


def test_gemma4_falls_back_on_the_outer_rope_theta(tmp_path):
    rope = {kind: {"rope_type": "linear", "factor": 2.0} for kind in ("sliding_attention", "full_attention")}
    model = saved(tmp_path, "gemma4", rope_parameters=rope, rope_theta=30.0)
    assert_close(ours(edit(tmp_path, rope_parameters=rope, rope_theta=30.0)), model)


@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
def test_gemmas_context_includes_its_linear_rope(family, tmp_path):
    rope = {"sliding_attention": {}, "full_attention": {"rope_type": "linear", "factor": 8.0}}
    saved(tmp_path, family)
    assert ig.Decoder.load(edit(tmp_path, rope_parameters=rope, max_position_embeddings=300)).context == 300


def test_every_layer_of_qwen3_moe_has_the_window(tmp_path):
    settings = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    model = build("qwen3_moe", settings | {"use_sliding_window": True, "sliding_window": 5})
    model.save_pretrained(tmp_path)
    assert_close(ours(edit(tmp_path, max_window_layers=-1)), model)


VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 192}
INSIDE = {
    "gemma3": (
        ("gemma3_text", FAMILIES["gemma3"][1] | {"head_dim": 32, "final_logit_softcapping": 2.0}),
        VISION,
    ),
    "gemma4": (FAMILIES["gemma4"], VISION),
    "gemma4_unified": (FAMILIES["gemma4_unified"], {"mm_embed_dim": 16, "output_proj_dims": 16}),
    "kimi_k25": (FAMILIES["deepseek_v3"], VISION),
    "mistral3": (("mistral", {}), VISION | {"model_type": "pixtral"}),
    "qwen3_5": (FAMILIES["qwen3_5"], QWEN_VISION),
    "qwen3_5_moe": (FAMILIES["qwen3_5_moe"], QWEN_VISION),
}


@pytest.mark.parametrize("wrapper", INSIDE)
def test_the_text_model_inside_a_wrapper(wrapper, tmp_path):
    (kind, settings), vision = INSIDE[wrapper]
    text = json.loads(json.dumps(SIZES | settings | {"model_type": kind}))
    config = transformers.AutoConfig.for_model(wrapper, text_config=text, vision_config=dict(vision))
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    models.lively(model).save_pretrained(tmp_path)
    assert_close(ours(tmp_path), model)
    with pytest.raises(ValueError, match="does not apply the setting temperament"):
        ours(edit(tmp_path, temperament=3))


def test_every_wrapper_is_tested():
    assert INSIDE.keys() == registry.WRAPPED_FAMILIES.keys()


def test_gpt_oss_in_mxfp4(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model, tensors = saved(tmp_path, "gpt_oss"), load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, ic, oc = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = blocks = torch.randint(
            256, (experts, oc, ic // 32, 16), dtype=torch.uint8
        )
        tensors[f"{name}_scales"] = scales = torch.randint(120, 123, blocks.shape[:3], dtype=torch.uint8)
        model.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(tensors, tmp_path / "model.safetensors")
    edit(tmp_path, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    assert_close(ours(tmp_path), model)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("granite 4", {"layer_types": ["mamba", "attention"]}, "Mamba layers"),
        ("granite 4", {"num_local_experts": 4}, "num_local_experts"),
        (
            "deepseek_v3",
            {"model_type": "deepseek_v4"},
            "'deepseek_v4', and the decoder runs .*gpt_oss.* intelgemm.torch",
        ),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type"),
        ("glm_moe_dsa", {"indexer_types": ["shared"] * 3}, "the first layer"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ("qwen3_5", {"linear_num_key_heads": 4}, "linear_num_value_heads, 6, must be a multiple"),
    ],
    ids=str,
)
def test_what_is_refused_is_named(family, changes, cause, tmp_path):
    saved(tmp_path, family)
    with pytest.raises(ValueError, match=cause):
        ig.Decoder.load(edit(tmp_path, **changes))


def test_the_readme_lists_what_runs():
    section = (ROOT / "README.md").read_text().partition("\n## Models\n")[2].partition("\n## ")[0]
    table = "".join(line for line in section.splitlines() if line.startswith("|"))
    assert set(re.findall(r"`(\w+)`", table)) == set(registry.model_types())


def test_phi_takes_its_short_factors_unless_the_context_is_longer(tmp_path):
    (model := build(*FAMILIES["phi3"])).save_pretrained(tmp_path)
    net = ig.Decoder.load(tmp_path, activations="int8x2")
    wanted = model(torch.tensor([TEXT[:64]])).logits[0].detach().numpy()
    assert (
        net.context,
        relative_error(net(TEXT[:64], net.new_cache(), all_logits=True), wanted) < 0.005,
    ) == (64, True)
    with pytest.raises(ValueError, match=f"context must be from 1 to {model.config.max_position_embeddings}"):
        ig.Decoder.load(tmp_path, context=1 << 20)
