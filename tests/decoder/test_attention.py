"""Attention in 8 bits: what its cache takes, the range of its values, and when it gets a second plane."""

import networks
import numpy as np
import pytest
from networks import CONFIG, LATENT, all_logits, load, tokens
from reference import assert_same_bits, relative_error

TEXT = tokens(100)
LLAMA = {name: value for name, value in CONFIG.items() if "window" not in name} | {
    "model_type": "llama",
    "head_dim": 64,
    "attention_bias": True,
}
ATTENTION = "model.layers.1.self_attn"


@pytest.mark.parametrize(
    ("config", "values"),
    [
        (LLAMA, 2 * 2 * 64),
        (LLAMA | {"head_dim": 128}, 2 * 2 * 128),
        (LATENT | {"kv_lora_rank": 512, "qk_rope_head_dim": 64}, 576),
    ],
)
def test_a_cache_takes_about_a_byte_for_each_value(tmp_path, config, values):
    for activations, size in (("int8+", 1), ("int8x2", 2), ("int8", 2)):
        net = load(networks.write(tmp_path, config), activations=activations)
        net(tokens(128), cache := net.new_cache())
        assert size < cache.nbytes / (128 * 2 * values) < size + 0.04


@pytest.mark.parametrize("activations", ["int8+", "int8x2"])
@pytest.mark.parametrize("power", [-50, 20, 60])
@pytest.mark.parametrize(("scaled", "undone"), [("v_proj", "o_proj"), ("k_proj", "q_proj")])
def test_keys_and_values_of_any_size(tmp_path, activations, power, scaled, undone):
    """A power of two changes no rounding, so the logits keep their bits."""
    config = LLAMA | {"attention_bias": False}
    tensors = networks.tensors_of(config)
    wanted = all_logits(load(networks.write(tmp_path / "plain", config), activations=activations), TEXT)
    tensors[f"{ATTENTION}.{scaled}.weight"] *= 2.0**power
    tensors[f"{ATTENTION}.{undone}.weight"] *= 2.0**-power
    net = load(networks.write(tmp_path / "scaled", config, tensors), activations=activations)
    assert_same_bits(all_logits(net, TEXT), wanted)


@pytest.mark.parametrize("uneven", ["q_proj", "k_proj", "v_proj"])
def test_only_a_layer_with_uneven_heads_gets_a_second_plane(tmp_path, uneven):
    tensors = networks.tensors_of(LLAMA)
    assert "16-bit" not in repr(load(networks.write(tmp_path, LLAMA, tensors)))
    tensors[f"{ATTENTION}.{uneven}.bias"].reshape(-1, 64)[:, 31] = 300
    assert "16-bit attention in 1 of its layers" in repr(load(networks.write(tmp_path, LLAMA, tensors)))


@pytest.mark.parametrize("layer", [0, 1])
@pytest.mark.parametrize("uneven", ["q_proj", "k_proj", "v_proj"])
def test_a_channel_that_no_trial_token_excites_gets_a_second_plane(tmp_path, uneven, layer):
    """Nothing but the embedding of token 1 has an input 5."""
    tensors = networks.tensors_of(LLAMA)
    for name, each in tensors.items():
        if "o_proj" in name or "down_proj" in name:
            each[5] = 0
    tensors["model.embed_tokens.weight"][:, 5] = np.arange(LLAMA["vocab_size"]) == 1
    assert "16-bit" not in repr(load(networks.write(tmp_path, LLAMA, tensors)))
    tensors[f"model.layers.{layer}.self_attn.{uneven}.weight"][31, 5] = 30
    assert "16-bit attention in 1 of its layers" in repr(load(networks.write(tmp_path, LLAMA, tensors)))


def test_a_flat_softmax_over_many_keys_loses_none_of_them(tmp_path):
    config = LLAMA | {"attention_bias": False}
    tensors, text = networks.tensors_of(config), tokens(3000)
    for layer in range(2):
        tensors[f"model.layers.{layer}.self_attn.q_proj.weight"] *= 0.1
        tensors[f"model.layers.{layer}.self_attn.o_proj.weight"] *= 30
    folder = networks.write(
        tmp_path, config, {name: networks.exact_in_int8(each) for name, each in tensors.items()}
    )
    fast, precise = (
        all_logits(load(folder, 2, activations=name), text)[-100:] for name in ("int8+", "int8x2")
    )
    assert np.median(list(map(relative_error, fast, precise))) < 0.06
