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
