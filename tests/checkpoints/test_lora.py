"""An adapter beside its model is merged, or refused."""

import json

import networks
import numpy as np
import pytest
from helpers import command
from networks import CONFIG, all_logits, load
from reference import relative_error
from safetensors.numpy import save_file

import intelgemm as ig

TENSORS, TEXT = networks.tensors_of(CONFIG), networks.tokens(20)
MODULES = "model.layers.0.self_attn.q_proj", "model.layers.1.mlp.down_proj", "lm_head"
SETTINGS = {
    "peft_type": "LORA",
    "r": 4,
    "lora_alpha": 8,
    "bias": "none",
    "use_dora": False,
    "init_lora_weights": True,
}


def with_an_adapter(folder, more_tensors=None, **settings):
    """Returns each module's lora_B @ lora_A."""
    networks.write(folder, tensors=TENSORS)
    random, tensors, products = np.random.default_rng(0), more_tensors or {}, {}
    for module in MODULES:
        oc, ic = TENSORS[f"{module}.weight"].shape
        down, up = (random.standard_normal(shape, np.float32) / 8 for shape in ((4, ic), (oc, 4)))
        tensors |= {
            f"base_model.model.{module}.lora_A.weight": down,
            f"base_model.model.{module}.lora_B.weight": up,
        }
        products[module] = up @ down
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(SETTINGS | settings))
    return products


@pytest.mark.parametrize(
    ("settings", "scales"),
    [({}, (2, 2, 2)), ({"use_rslora": True}, (4, 4, 4)), ({"alpha_pattern": {"down_proj": 2}}, (2, 0.5, 2))],
    ids=str,
)
def test_it_is_merged(tmp_path, settings, scales):
    products = with_an_adapter(tmp_path / "adapted", **settings)
    merged = {
        f"{name}.weight": TENSORS[f"{name}.weight"] + scale * products[name]
        for name, scale in zip(MODULES, scales, strict=True)
    }
    folders = (
        tmp_path / "adapted",
        networks.write(tmp_path / "merged", tensors=TENSORS | merged),
        networks.write(tmp_path / "base"),
    )
    adapted, wanted, base = (all_logits(load(folder, activations="int8x2"), TEXT) for folder in folders)
    assert relative_error(adapted, wanted) < 0.01 < 0.2 < relative_error(base, wanted)


def test_convert_writes_the_merged_model(tmp_path):
    with_an_adapter(tmp_path / "adapted")
    assert command("convert", tmp_path / "adapted", tmp_path / "out").returncode == 0
    got, wanted = (
        all_logits(load(tmp_path / name, activations="int8x2"), TEXT) for name in ("out", "adapted")
    )
    assert (got == wanted).all()


@pytest.mark.parametrize(
    ("tensors", "settings", "cause"),
    [
        ({}, {"use_dora": True}, "use_dora"),
        ({}, {"init_lora_weights": "pissa"}, "pissa"),
        ({}, {"peft_type": "IA3"}, "peft_type"),
        ({"base_model.model.model.norm.weight": np.ones(80, np.float32)}, {}, "model.norm.weight"),
        ({f"other.lora_{half}.weight": np.ones((4, 4), np.float32) for half in "AB"}, {}, "no matrix other"),
    ],
)
def test_what_cannot_be_merged_is_refused(tmp_path, tensors, settings, cause):
    with_an_adapter(tmp_path, tensors, **settings)
    with pytest.raises(ValueError, match=f"adapter.*{cause}"):
        load(tmp_path)


def test_an_adapter_alone_is_no_model(tmp_path):
    with_an_adapter(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ValueError, match="only an adapter"):
        ig.load(tmp_path)
