"""Another library's rounding or flushing changes no bit of ours, and is left as it was."""

import ctypes
import platform
from contextlib import contextmanager

import numpy as np
import pytest
import reference as ref
from helpers import forced
from reference import F32, assert_same_bits, random_rows, random_weights
from safetensors.numpy import save_file

import intelgemm as ig

pytestmark = [
    pytest.mark.skipif(platform.machine() != "x86_64", reason="it sets MXCSR"),
    pytest.mark.parametrize("mode", [0x9FC0, 0x7F80, 0x3F80], ids=["flush", "truncate", "down"]),
]


@contextmanager
def foreign(mode):
    libm, saved, state = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)(), (ctypes.c_uint32 * 8)()
    libm.fegetenv(saved)
    state[:] = [*saved[:7], mode]
    libm.fesetenv(state)
    try:
        yield
        libm.fegetenv(state)
    finally:
        libm.fesetenv(saved)
    assert state[7] & ~0x3F == mode


def assert_mode_changes_nothing(mode, compute):
    with foreign(mode):
        results = compute()
    for got, want in zip(results, compute(), strict=True):
        assert_same_bits(got, want)


def test_calls(isa, mode):
    weight, scale, _ = random_weights(70, 130)
    scale, x = scale * F32(1e-38), random_rows(3, 130, F32)
    want, want_scale = ref.linear(x, weight, scale), ref.quantize(x)[2]
    assert (np.abs(want) < np.finfo(F32).tiny).any()
    with foreign(mode):  # the new team's threads inherit it
        layer = forced(ig.Linear.from_int8(weight, scale, team=ig.Team(3, runtime="native")), 3, threads=3)
        got, got_scale = [layer(x) for _ in range(20)], ig.quantize_rows(x)[1]
    assert_same_bits(got_scale, want_scale)
    for y in got:
        assert_same_bits(y, want)


def test_layers_built_from_float64(isa, mode):
    weight, bias = random_rows(40, 40, np.float64), random_rows(1, 40, np.float64, 1)[0]
    x, shares = random_rows(3, 40, F32), random_rows(3, 2, np.float64)

    def compute():
        team = ig.Team(2, runtime="native")
        parts = [ig.Linear(weight, bias, team=team)] * 2
        parts.append(ig.Linear.from_int8(parts[0].to_int8()[0], bias, team=team))
        mlp = ig.GatedMLP(*parts)
        return *ig.MultiLinear(parts)(x), mlp(x), ig.MoE([mlp])(x, np.zeros((3, 2), int), shares)

    assert_mode_changes_nothing(mode, compute)


def test_checkpoints(mode, tmp_path):
    weight, scale, bias = random_weights(40, 40)
    tensors = {"a.weight": weight, "a.SCB": scale, "a.bias": random_rows(1, 40, np.float64)[0]}
    tensors |= {"b.weight": weight, "b.weight_scale": bias, "b.weight_zero_point": weight[0]}
    save_file(tensors, tmp_path / "model.safetensors")
    x = random_rows(3, 40, F32)
    assert_mode_changes_nothing(mode, lambda: [layer(x) for layer in ig.load(tmp_path).values()])
