"""Preparing a network's weights gives plain data, from which packing makes the decoder that loading does."""

import pickle

import networks
import pytest
from networks import CONFIG, all_logits, tokens
from reference import assert_same_bits

import intelgemm as ig
from intelgemm._engine.decoder import decoder_around
from intelgemm._layers.options import LayerOptions
from intelgemm._models.generation import TokenRules
from intelgemm._models.loading import declaration_of, prepare_into
from intelgemm._models.opening import open_checkpoint
from intelgemm._weights.parameters import Role
from intelgemm._weights.recipe import Recipe
from intelgemm._weights.stores import PlainWeights

MODELS = {
    "dense": CONFIG | {"hidden_size": 96},
    "latent": networks.INDEXED,
    "hybrid": networks.HYBRID,
    "biased experts": networks.SINKS,
    "tied": networks.GEMMA,
}


def prepared(folder, activations="int8+", bits=None):
    checkpoint = open_checkpoint(folder)
    recipe = Recipe.of_decoder(LayerOptions.of(None, activations, bits, None), checkpoint)
    declaration = declaration_of(checkpoint)
    weights = PlainWeights(activations)
    prepare_into(weights, declaration, checkpoint, recipe)
    return declaration, weights


@pytest.mark.parametrize("options", [{}, {"activations": "int8x2"}, {"bits": 4}], ids=str)
@pytest.mark.parametrize("model", MODELS)
def test_the_same_bits_without_the_checkpoint(model, options, tmp_path):
    tensors = networks.tensors_of(MODELS[model])
    if model == "dense":  # a loud unit, which is balanced after its matrix has been rounded once
        tensors["model.layers.0.mlp.up_proj.weight"][3] *= 50
    folder = networks.write(tmp_path, MODELS[model], tensors)
    wanted = all_logits(networks.load(folder, **options), tokens(40))

    declaration, weights = prepared(folder, **options)
    stored = pickle.dumps(weights)  # so it holds no open file, no function and no team
    (folder / "model.safetensors").unlink()
    team = ig.Team(3)
    network = declaration.bind(pickle.loads(stored).packed(team))
    net = decoder_around(network, LayerOptions(team, weights.activations), TokenRules())
    assert_same_bits(all_logits(net, tokens(40)), wanted)


def test_how_a_fast_decoder_holds_each_role(tmp_path):
    _, weights = prepared(networks.write(tmp_path, networks.LATENT))
    held = {
        (matrix.role, type(each.values).__name__, getattr(each.values, "is_rotated", False), each.activations)
        for matrix, each in weights.matrices.items()
    }
    assert held == {
        (Role.EMBEDDING, "Table", False, "int8+"),
        (Role.LAYER, "Int8Rows", True, "int8+"),
        (Role.LATENT, "Int8Rows", False, "int8+"),
        (Role.ROUTER, "TwiceRounded", False, "int8x2"),
        (Role.HEAD, "Int8Rows", True, "int8x2"),
    }
