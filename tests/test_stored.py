"""Pickles that released versions wrote. The files in data/ never change, and every release must open them."""

import pickle

import numpy as np
import reference as ref
import torch
from helpers import TESTS
from torch import nn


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


def test_torch_modules_in_format_1():
    """An embedding, a fused MLP, a Conv1D and a tied head."""
    stored = torch.load(TESTS / "data/modules-v1.pt", weights_only=False)
    model = stored["model"]
    assert torch.equal(model(stored["tokens"]), stored["result"])
    model.load_state_dict(model.state_dict())
    assert torch.equal(model(stored["tokens"]), stored["result"])
