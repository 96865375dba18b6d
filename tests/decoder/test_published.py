"""Files as their makers publish them give the bits of the clean ones."""

from types import SimpleNamespace

import gguf
import models
import networks
import numpy as np
import pytest
from networks import SIZES, all_logits, load, tokens
from reference import assert_same_bits

from intelgemm._files.gguf import translate
from intelgemm._models.registry import declare, gguf_layout, text_settings

TEXT, LLAMA = tokens(40), SIZES | {"model_type": "llama"}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1250}


def assert_same_model(one, other):
    assert_same_bits(all_logits(load(one), TEXT), all_logits(load(other), TEXT))


@pytest.mark.parametrize(
    ("clean", "published", "context"),
    [
        ({"rope_scaling": YARN}, {"rope_scaling": YARN | {"attn_factor": 0.878}}, 5000),
        ({}, {"dual_chunk_attention_config": {"chunk_size": 512, "local_size": 64}}, 512),
        (
            {"rope_scaling": {"type": "linear", "factor": 4.0}},
            {"rope_scaling": {"type": "linear", "factor": 4.0}, "max_position_embeddings": 16},
            64,
        ),
    ],
)
def test_settings(clean, published, context, tmp_path):
    folders = [networks.write(tmp_path / name, LLAMA | own) for name, own in (("a", clean), ("b", published))]
    assert_same_model(*folders)
    assert load(folders[1]).context == context


def test_biases_of_zero_that_the_model_does_not_have(tmp_path):
    tensors = networks.tensors_of(LLAMA)
    zeros = {
        name.replace("weight", "bias"): 0 * each[:, 0] for name, each in tensors.items() if "_proj" in name
    }
    assert_same_model(
        networks.write(tmp_path / "a", LLAMA), networks.write(tmp_path / "b", LLAMA, tensors | zeros)
    )
    with pytest.raises(ValueError, match="no use for the tensor"):
        load(
            networks.write(tmp_path / "c", LLAMA, tensors | {name: each + 1 for name, each in zeros.items()})
        )


def test_a_tied_model_that_stores_only_its_head(tmp_path):
    config = LLAMA | {"tie_word_embeddings": True}
    tensors = networks.tensors_of(config)
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    assert_same_model(networks.write(tmp_path / "a", config), networks.write(tmp_path / "b", config, tensors))
    with pytest.raises(ValueError, match="lacks model"):
        load(networks.write(tmp_path / "c", LLAMA, tensors))


@pytest.mark.parametrize(
    ("joins", "settings"),
    [
        (True, {}),
        (False, {"rope_scaling_yarn_attn_factor": 0.878}),
        (False, {"expert_shared_feed_forward_length": 0, "rope_freq_base": 1e4}),
    ],
)
def test_gguf_files(joins, settings, tmp_path):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    tensors = {names.get_name(name, [".weight"]): each for name, each in networks.tensors_of(LLAMA).items()}
    sizes = {"block_count": 2, "embedding_length": 80, "feed_forward_length": 100, "context_length": 256}
    sizes |= {"head_count": 6, "head_count_kv": 2, "key_length": 24}
    sizes |= {"rope_scaling_type": gguf.RopeScalingType.YARN, "rope_scaling_factor": 4.0}
    models.gguf_file(tmp_path / "a.gguf", "llama", tensors, "F32", **sizes)
    for block in ("blk.0", "blk.1")[: 2 * joins]:
        tensors[f"{block}.attn_qkv.weight"] = np.vstack(
            [tensors.pop(f"{block}.attn_{part}.weight") for part in "qkv"]
        )
    models.gguf_file(tmp_path / "b.gguf", "llama", tensors, "F32", **sizes | settings)
    assert_same_model(tmp_path / "a.gguf", tmp_path / "b.gguf")


@pytest.mark.parametrize("kind", ["qwen2", "qwen3"])
def test_a_window_that_is_off_may_have_no_bound(kind, tmp_path):
    config = SIZES | {"model_type": kind}
    published = config | {"use_sliding_window": False, "sliding_window": 0, "max_window_layers": -1}
    assert_same_model(networks.write(tmp_path / "a", config), networks.write(tmp_path / "b", published))
    with pytest.raises(ValueError, match="max_window_layers must be from 0"):
        load(networks.write(tmp_path / "c", published | {"use_sliding_window": True, "sliding_window": 8}))


def test_keys_that_older_llamas_have(tmp_path):
    older = LLAMA | {"max_sequence_length": 2048, "_from_model_config": True}
    assert_same_model(networks.write(tmp_path / "a", LLAMA), networks.write(tmp_path / "b", older))


@pytest.mark.parametrize(
    "added",
    [
        {"mlx_version": "0.31.2", "base_model": "owner/name", "converted_by": "a script", "source_url": "x"},
        {"n_embd": 80, "num_layers": 2, "hidden_activation": "silu", "norm_eps": 1e-6},
        {"rope_scaling": {"rope_type": "default", "max_position_embeddings": 256}},
        {
            "use_qk_norm": False,
            "enable_engram": False,
            "num_mamba_layers": 0,
            "adapters": [],
            "pooler": "none",
        },
    ],
    ids=["origin", "repeats", "repeats in a group", "off"],
)
def test_settings_that_are_harmless_by_rule(added, tmp_path):
    config = LLAMA | {"max_position_embeddings": 256, "rms_norm_eps": 1e-6}
    assert_same_model(networks.write(tmp_path / "a", config), networks.write(tmp_path / "b", config | added))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("attention_version", 2),
        ("n_embd", 96),
        ("enable_engram", True),
        ("use_rope", False),
        ("is_causal", False),
        ("scale_attn_weights", False),
        ("disable_engram", False),
        ("engram_multiplier", 0),
        ("rope_scaling.novel", 3),
    ],
)
def test_any_other_setting_is_refused_with_a_way_out_that_works(name, value, tmp_path):
    group, _, inner = name.rpartition(".")
    added = {group: {inner: value}} if group else {name: value}
    folder = networks.write(tmp_path / "a", LLAMA, **added)
    with pytest.raises(ValueError, match=f'settings={{"{name}": None}} or --set {name}=null'):
        load(folder)
    clean = load(networks.write(tmp_path / "b", LLAMA))
    assert_same_bits(all_logits(load(folder, settings={name: None}), TEXT), all_logits(clean, TEXT))


def test_switching_off_what_an_architecture_does_is_refused(tmp_path):
    published = networks.HYBRID | {"output_gate_type": "swish", "attn_output_gate": True}
    assert_same_model(
        networks.write(tmp_path / "a", networks.HYBRID), networks.write(tmp_path / "b", published)
    )
    for name, value in {"attn_output_gate": False, "output_gate_type": "sigmoid"}.items():
        with pytest.raises(ValueError, match=name):
            load(tmp_path / "b", settings={name: value})


def test_glm_5_2s_gguf_without_its_list_of_indexers(tmp_path):
    keys = {"block_count": 11, "context_length": 1 << 20, "rope.dimension_count": 16, "expert_used_count": 2}
    keys |= {"attention.key_length": 48, "attention.value_length": 32, "attention.head_count_kv": 1}
    keys |= {
        "embedding_length": 64,
        "attention.head_count": 4,
        "attention.q_lora_rank": 32,
        "expert_count": 4,
    }
    config, _ = translate(
        {f"glm-dsa.{name}": value for name, value in keys.items()},
        gguf_layout("glm-dsa"),
        {"model.embed_tokens.weight": SimpleNamespace(shape=(7, 64))},
    )
    declaration = declare(text_settings("a file", config))
    selecting = [each.module.split(".")[2] for each in declaration.needs().matrices if "wq_b" in each.module]
    assert selecting == ["0", "1", "2", "6", "10"]
    assert "model.layers.3.self_attn.indexer" in map(str, declaration.model.skipped)


def test_olmo3s_gguf_has_yarns_whole_factor():
    own = {"block_count": 4, "attention.sliding_window": 9, "rope.scaling.type": "yarn"}
    own |= {"rope.scaling.factor": 8.0, "rope.scaling.attn_factor": 1.2079}
    metadata = {"general.architecture": "olmo2"} | {f"olmo2.{name}": value for name, value in own.items()}
    config, left = translate(
        metadata, gguf_layout("olmo2"), {"model.embed_tokens.weight": SimpleNamespace(shape=(7, 8))}
    )
    assert (config["rope_parameters"]["full_attention"]["attention_factor"], left) == (1.2079, {})
