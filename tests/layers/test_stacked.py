"""Experts as SGLang and vLLM hold them, and gpt-oss's activation."""

import pickle
import sys
from subprocess import check_output

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import ROOT, team
from reference import F32, assert_same_bits, random_rows, relative_error

import intelgemm as ig
from intelgemm._layers import stacked

EXPERTS, HIDDEN, WIDTH = 5, 200, 72
RANDOM = np.random.default_rng(0)
W13 = RANDOM.integers(-128, 128, (EXPERTS, 2 * WIDTH, HIDDEN), np.int8)
W2 = RANDOM.integers(-128, 128, (EXPERTS, HIDDEN, WIDTH), np.int8)
S13, S2 = (RANDOM.random((*each.shape[:2], 1), F32) / 500 for each in (W13, W2))
B13, B2 = (RANDOM.random(each.shape[:2], F32) for each in (W13, W2))
CALL = random_rows(3, HIDDEN, F32), np.array([[0, 4], [2, -1], [3, 1]]), np.full((3, 2), 0.5, F32)
HALVES = {False: (slice(WIDTH), slice(WIDTH, None)), True: (slice(0, None, 2), slice(1, None, 2))}


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("wrap", [np.asarray, np.asfortranarray, torch.from_numpy])
def test_int8_gives_the_bits_of_experts_built_one_by_one(interleaved, wrap, monkeypatch):
    monkeypatch.setattr(stacked, "BATCH_WEIGHTS_FOR_A_THREAD", 5000)

    def expert(index):
        rows = [(W13[index, half], S13[index, half], B13[index, half]) for half in HALVES[interleaved]]
        layers = [ig.Linear.from_int8(*each) for each in (*rows, (W2[index], S2[index], B2[index]))]
        return ig.GatedMLP(*layers, activation="gelu")

    options = {"w13_bias": B13, "w2_bias": B2, "interleaved": interleaved, "activation": "gelu"}
    moe = ig.MoE.from_stacked(*map(wrap, (W13, W2, S13, S2[..., 0])), team=team(3), **options)
    assert_same_bits(moe(*CALL), ig.MoE(map(expert, range(EXPERTS)))(*CALL))


@pytest.mark.parametrize("dtype", [F32, ml_dtypes.bfloat16, np.float64])
def test_floats_are_quantized_as_a_linears_are(dtype):
    w13 = (W13 * S13).astype(dtype)
    w2 = (W2 * S2).astype(dtype)
    experts = [
        ig.GatedMLP(*map(ig.Linear, (*np.split(first, 2), second)))
        for first, second in zip(w13, w2, strict=True)
    ]
    assert_same_bits(ig.MoE.from_stacked(w13, w2)(*CALL), ig.MoE(experts)(*CALL))


@pytest.mark.parametrize(
    ("options", "alpha", "limit"), [({}, 1.702, 7), ({"alpha": 0.5, "limit": 1}, 0.5, 1)]
)
def test_gpt_osss_activation(options, alpha, limit):
    weights = W13[0, :WIDTH] * S13[0, :WIDTH] * 4, W13[0, WIDTH:] * S13[0, WIDTH:] * 4, W2[0] * S2[0]
    layers = [ig.Linear(each, activations="int8x2") for each in weights]
    mlp = ig.GatedMLP(*layers, activation="swigluoai", **options)
    x = CALL[0]
    gate = np.minimum(x @ weights[0].T, limit)
    up = np.clip(x @ weights[1].T, -limit, limit)
    assert relative_error(mlp(x), (gate / (1 + np.exp(-alpha * gate)) * (up + 1)) @ weights[2].T) < 0.03
    stored = pickle.dumps(mlp)
    assert b"_layers" not in stored
    assert_same_bits(pickle.loads(stored)(x), mlp(x))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"w13": W13[0]}, "w13 must have shape .experts, oc, ic"),
        ({"w13": W13[:, 2:], "w13_scale": S13[:, 2:]}, r"w13 must have shape \[5, 144, 200\] to go with w2"),
        ({"w2_scale": None}, "w2_scale must be given for int8"),
        ({"w2": W2 * S2}, "w2 is float32"),
        ({"w2_scale": S2[0]}, r"w2_scale must have shape \[5, 200\]"),
        ({"w13_scale": S13 * np.inf}, "w13_scale must be finite"),
        ({"w2": W2 * np.where(np.arange(5) == 3, np.nan, 1)[:, None, None], "w2_scale": None}, "in expert 3"),
        ({"w13": W13.astype(ml_dtypes.float8_e4m3fn)}, "w13 is float8_e4m3fn, and FP8 is not taken"),
        ({"w2": torch.ones(W2.shape).to(torch.float8_e5m2)}, "w2 is torch.float8_e5m2, and FP8 is not"),
        ({"activation": "swigluoai"}, "interleaved must say"),
        ({"limit": 3}, "alpha and limit go with"),
    ],
)
def test_a_mistake_is_named(changes, words):
    with pytest.raises((TypeError, ValueError), match=words):
        ig.MoE.from_stacked(**{"w13": W13, "w2": W2, "w13_scale": S13, "w2_scale": S2} | changes)


def test_the_example():
    assert 0 < float(check_output([sys.executable, ROOT / "examples/sglang_experts.py"]).split()[-1]) < 0.04
