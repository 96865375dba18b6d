"""The same model with uneven columns is about as accurate."""

import networks
import numpy as np
import pytest
from networks import CONFIG, all_logits, load, tokens
from reference import relative_error

TEXT, TENSORS = tokens(100), networks.tensors_of(CONFIG)


def growth_of_the_error(folder, changed):
    plain, uneven = (networks.write(folder / str(len(own)), tensors=TENSORS | own) for own in ({}, changed))
    wanted = all_logits(load(plain, activations="int8x2"), TEXT)
    before, after = (relative_error(all_logits(load(each), TEXT), wanted) for each in (plain, uneven))
    return after / before


@pytest.mark.parametrize("norm", ["input_layernorm", "post_attention_layernorm"])
def test_small_columns_that_meet_large_inputs(norm, tmp_path):
    factors = np.where(np.arange(80) % 8, 1, 16).astype(np.float32)
    readers = ("q_proj", "k_proj", "v_proj") if norm == "input_layernorm" else ("gate_proj", "up_proj")
    changed = {name: each / factors for name, each in TENSORS.items() if name.split(".")[-2] in readers}
    changed |= {name: each * factors for name, each in TENSORS.items() if norm in name}
    assert growth_of_the_error(tmp_path, changed) < 1.3


def test_a_few_loud_units_of_an_mlp(tmp_path):
    factors = np.where(np.arange(100) % 40, 1, 32).astype(np.float32)
    changed = {name: each * factors[:, None] for name, each in TENSORS.items() if "up_proj" in name}
    changed |= {name: each / factors for name, each in TENSORS.items() if "down_proj" in name}
    assert growth_of_the_error(tmp_path, changed) < 1.3


@pytest.mark.parametrize("factor", [300, 1 / 300])
@pytest.mark.parametrize(
    ("norm", "readers"),
    [
        ("input_layernorm", ("q_proj", "k_proj", "v_proj", "kv_a_proj_with_mqa")),
        ("post_attention_layernorm", ("gate_proj", "up_proj", "gate", "shared_expert_gate")),
        ("model.norm", ("lm_head",)),
    ],
)
@pytest.mark.parametrize("config", [CONFIG, networks.LATENT], ids=["dense", "mixture"])
def test_a_norm_with_a_few_extreme_weights(config, norm, readers, factor, tmp_path):
    tensors = networks.tensors_of(config)
    factors = np.where(np.arange(config["hidden_size"]) % 37 == 3, factor, 1).astype(np.float32)
    changed = {
        name: each / factors
        for name, each in tensors.items()
        if name.split(".")[-2] in readers and each.ndim == 2
    }
    changed |= {name: each * factors for name, each in tensors.items() if norm in name}
    plain, uneven = (networks.write(tmp_path / str(len(own)), config, tensors | own) for own in ({}, changed))
    wanted = all_logits(load(plain, activations="int8x2"), TEXT)
    errors = [
        np.median(list(map(relative_error, all_logits(load(each), TEXT), wanted))) for each in (plain, uneven)
    ]
    assert errors[1] < 1.5 * errors[0]


@pytest.mark.parametrize("factor", [300, 1 / 300])
@pytest.mark.parametrize(
    ("maker", "reader", "period"), [("up_proj", "down_proj", 40), ("v_proj", "o_proj", 24)]
)
def test_extreme_rows_that_the_next_matrix_makes_up_for(maker, reader, period, factor, tmp_path):
    def factors(count):
        return np.where(np.arange(count) % period == 3, factor, 1).astype(np.float32)

    changed = {name: each * factors(len(each))[:, None] for name, each in TENSORS.items() if maker in name}
    changed |= {name: each / factors(each.shape[1]) for name, each in TENSORS.items() if reader in name}
    assert growth_of_the_error(tmp_path, changed) < 1.3
