"""`bits` without `group_size`: the sample, the sections that it runs through, and where the bits go."""

import hashlib

import networks
import numpy as np
import pytest
from helpers import team
from networks import CONFIG, all_logits, tokens
from reference import assert_same_bits, relative_error
from safetensors.numpy import load_file, save_file

from intelgemm._base.progress import no_bar
from intelgemm._bench.models import MODELS as REAL_SIZES
from intelgemm._cli import main
from intelgemm._files import names
from intelgemm._graph import trial
from intelgemm._graph.settings import Settings
from intelgemm._layers.layer import matrices_of
from intelgemm._layers.options import LayerOptions
from intelgemm._models.calibrating import reference_logits
from intelgemm._models.loading import declaration_of
from intelgemm._models.opening import open_checkpoint
from intelgemm._models.registry import declare
from intelgemm._weights.parameters import Role
from intelgemm._weights.recipe import FAST, Recipe

MODELS = {
    "dense": CONFIG,
    "latent": networks.INDEXED,
    "hybrid": networks.HYBRID,
    "biased experts": networks.SINKS,
    "tied": networks.GEMMA,
    "shared keys": networks.SHARED_KEYS,
    "norms afterwards": {name: value for name, value in networks.SIZES.items() if name != "head_dim"}
    | {"model_type": "olmo2", "hidden_size": 96},
}
TEXT = tokens(60)


@pytest.mark.parametrize("model", MODELS)
def test_sections_give_the_bits_of_the_whole_network(model, tmp_path, monkeypatch):
    monkeypatch.setattr(trial, "_needs_two_planes", lambda *samples: True)  # as a section has
    checkpoint = open_checkpoint(networks.write(tmp_path, MODELS[model]))
    got = reference_logits(declaration_of(checkpoint), checkpoint, team(2), [TEXT, TEXT[:9]], no_bar)
    wanted = all_logits(networks.load(tmp_path), TEXT)
    assert_same_bits(got, np.concatenate([wanted, wanted[:9]]))


def median_error(got, wanted):
    """A router may choose another expert for a few tokens."""
    return np.median(np.linalg.norm(got - wanted, axis=1) / np.linalg.norm(wanted, axis=1))


@pytest.mark.parametrize("activations", ["int8+", "int8x2"])
@pytest.mark.parametrize("model", MODELS)
def test_each_bit_brings_it_closer(model, activations, tmp_path):
    tensors = networks.tensors_of(MODELS[model])
    rng = np.random.default_rng(0)
    for values in tensors.values():
        if values.ndim == 2:  # a bell curve, as real weights are
            values[:] = rng.standard_normal(values.shape) * values.std()
    folder = networks.write(tmp_path, MODELS[model], tensors)
    wanted = all_logits(networks.load(folder, activations="int8x2"), TEXT)
    errors = {}
    for bits in (4, 6):
        net = networks.load(folder, activations=activations, bits=bits)
        assert {matrix.format.traits.name for matrix in matrices_of(net)} == {"int8", f"{bits}-bit levels"}
        errors[bits] = median_error(all_logits(net, TEXT), wanted)
    grouped = median_error(all_logits(networks.load(folder, bits=4, group_size=32), TEXT), wanted)
    assert errors[6] < 0.5 * errors[4] < 0.6 * grouped


@pytest.mark.parametrize("factor", [1 / 4096, 4096])
@pytest.mark.parametrize(
    ("maker", "reader"),
    [("mlp.up_proj", "mlp.down_proj"), ("post_attention_layernorm", "mlp.gate_proj mlp.up_proj")],
)
def test_inputs_that_their_columns_make_up_for(maker, reader, factor, tmp_path):
    tensors = networks.tensors_of(CONFIG)
    plain = networks.write(tmp_path / "plain", CONFIG, tensors)
    tensors[f"model.layers.0.{maker}.weight"][3:9] *= factor
    for name in reader.split():
        tensors[f"model.layers.0.{name}.weight"][:, 3:9] /= factor
    scaled = networks.write(tmp_path / "scaled", CONFIG, tensors)
    wanted = all_logits(networks.load(plain, activations="int8x2"), TEXT)
    usual, got = (
        relative_error(all_logits(networks.load(each, bits=5), TEXT), wanted) for each in (plain, scaled)
    )
    assert got < 1.25 * usual


@pytest.mark.parametrize("zeroed", ["mlp.up_proj", "mlp.down_proj", "self_attn.v_proj", "input_layernorm"])
def test_a_matrix_or_an_input_of_zeros(zeroed, tmp_path):
    tensors = networks.tensors_of(CONFIG)
    tensors[f"model.layers.0.{zeroed}.weight"][:] = 0
    folder = networks.write(tmp_path, CONFIG, tensors)
    wanted = all_logits(networks.load(folder, activations="int8x2"), TEXT)
    assert relative_error(all_logits(networks.load(folder, bits=6), TEXT), wanted) < 0.15


def test_a_source_whose_groups_no_kernel_takes(tmp_path):
    config = CONFIG | {"hidden_size": 96, "intermediate_size": 96, "head_dim": 16}
    source = networks.write(tmp_path / "source", config)
    assert main(["convert", str(source), str(tmp_path / "w4"), "--bits", "4"]) == 0
    tensors = load_file(tmp_path / "w4/model.safetensors")
    for name in [name for name in tensors if name.endswith("weight_scale")]:
        tensors[name] = np.repeat(tensors[name], 2, axis=1)
    wanted = all_logits(networks.load(tmp_path / "w4"), TEXT)
    save_file(tensors, tmp_path / "w4/model.safetensors")
    settings = tmp_path / "w4/config.json"
    settings.write_text(settings.read_text().replace('"group_size": 32', '"group_size": 16'))
    with pytest.raises(ValueError, match="groups of 16"):
        networks.load(tmp_path / "w4")
    assert relative_error(all_logits(networks.load(tmp_path / "w4", bits=6), TEXT), wanted) < 0.2


def test_the_same_bits_on_every_machine_and_with_any_context(tmp_path):
    """Its weights come from raw random bits, which are the same in every release of NumPy."""
    tensors = networks.tensors_of(networks.HYBRID)
    for seed, values in enumerate(tensors.values()):
        values[...] = (np.random.PCG64(seed).random_raw(values.shape) >> 56).astype(np.float32) / 512 - 0.25
    folder = networks.write(tmp_path, networks.HYBRID, tensors)
    text = list(range(3, 200, 17))
    logits = all_logits(networks.load(folder, bits=4), text)
    assert_same_bits(all_logits(networks.load(folder, threads=3, bits=4, context=16), text), logits)
    assert hashlib.sha256(logits.tobytes()).hexdigest()[:16] == "bc2d1cad8e9634b0"


def allotted(name, bits):
    needs = declare(Settings(name, REAL_SIZES[name] | {"vocab_size": 99})).needs()
    recipe = Recipe.of_decoder(LayerOptions.of(None, FAST, bits, None)).for_network(needs)
    layers = [matrix for matrix in needs.matrices if matrix.role is Role.LAYER]
    return {
        matrix: recipe.holding_of_floats(matrix.module, matrix.role).form.traits.bits for matrix in layers
    }


@pytest.mark.parametrize("bits", [4, 5])
@pytest.mark.parametrize("name", ["llama-3.1-8b", "qwen3-30b-a3b"])
def test_the_spare_bits(name, bits):
    found = allotted(name, bits)
    size = sum(matrix.oc * (matrix.ic * its + 32) for matrix, its in found.items())
    assert bits + 0.25 < size / sum(matrix.oc * matrix.ic for matrix in found) < bits + 0.3
    assert all(its > bits for matrix, its in found.items() if matrix.module.endswith("v_proj"))
    if any(names.is_routed_expert(matrix.module) for matrix in found):
        assert {its for matrix, its in found.items() if "self_attn" in matrix.module} == {6}
