"""Files that released versions wrote. The files in data/ never change, and every release must open them."""

import pickle

import numpy as np
import reference as ref
import torch
from helpers import TESTS
from torch import nn

import intelgemm as ig
from intelgemm._planning import tuning


class Gated(nn.Module):
    """data/modules-v1.pt names this class."""

    def forward(self, x):
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


def test_layers_in_format_1():
    stored = pickle.loads((TESTS / "data/layers-v1.pickle").read_bytes())
    x, routing = stored["x"], (np.array([[1, 0]]), np.float32([[0.25, 0.75]]))
    ref.assert_same_bits(stored["linear"](x), stored["results"]["linear"])
    ref.assert_same_bits(np.hstack(stored["multi"](x)), stored["results"]["multi"])
    ref.assert_same_bits(stored["mlp"](x), stored["results"]["mlp"])
    ref.assert_same_bits(stored["moe"](x, *routing), stored["results"]["moe"])


def test_layers_with_groups_in_format_1():
    """Each number of bits, and a layer with offsets and reordered columns."""
    stored = pickle.loads((TESTS / "data/groups-v1.pickle").read_bytes())
    assert [layer.bits for layer in stored["layers"]] == [4, 5, 6, 8, 4]
    for layer, result in zip(stored["layers"], stored["results"], strict=True):
        ref.assert_same_bits(layer(stored["x"]), result)


def test_torch_modules_in_format_1():
    """An embedding, a fused MLP, a Conv1D and a tied head."""
    stored = torch.load(TESTS / "data/modules-v1.pt", weights_only=False)
    model = stored["model"]
    assert torch.equal(model(stored["tokens"]), stored["result"])
    model.load_state_dict(model.state_dict())
    assert torch.equal(model(stored["tokens"]), stored["result"])


def test_converted_experts_in_format_1():
    stored = torch.load(TESTS / "data/experts-v1.pt", weights_only=False)
    assert torch.equal(stored["experts"](*stored["arguments"]), stored["result"])


def test_a_plan_in_format_1():
    stored = pickle.loads((TESTS / "data/plan-v1.pickle").read_bytes())
    plan = stored["plan"]
    assert (type(plan), str(plan), plan.shares) == (ig.Plan, stored["text"], stored["shares"])
    assert pickle.loads(pickle.dumps(plan)) == plan


def test_a_converted_checkpoint_in_format_1():
    layers, results = ig.load(TESTS / "data/converted-v1"), np.load(TESTS / "data/converted-v1.npz")
    assert set(layers) == set(results)
    for name, layer in layers.items():
        ref.assert_same_bits(layer(np.linspace(-1, 2, layer.ic, dtype=np.float32)), results[name])


def test_a_tuning_file_in_format_1():
    ((key, entry),) = tuning.parse((TESTS / "data/tuning-v1.json").read_bytes()).items()
    ((case, knobs),) = entry.knobs.items()
    assert key == ("AMD EPYC (family 25, model 1)", "2")
    assert (round(entry.costs.team_gbps, 2), round(entry.costs.rates["avx2"].products, 2)) == (8.13, 11.08)
    assert (case, knobs["hint"], knobs["distance"], len(knobs)) == (
        tuning.Case(4, 7168, 160, "int8", "avx2", "int8"),
        "nta",
        2048,
        11,
    )
