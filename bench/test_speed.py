"""pytest-benchmark's view of the parts, all in cache: ./run test -n0 bench/test_speed.py"""

import numpy as np
import pytest

import intelgemm as ig
from intelgemm._bench.timing import random_layers, random_rows
from intelgemm._layers.options import LayerOptions


def layers(ic, oc, count=1, team=None):
    return list(random_layers(ic, oc, count, LayerOptions(team or ig.Team())))


def timed(benchmark, call, *arguments):
    want = np.array(call(*arguments))
    assert np.array(benchmark(call, *arguments)).tobytes() == want.tobytes()


@pytest.fixture(params=ig.isas())
def family(request, monkeypatch):
    monkeypatch.setenv("INTELGEMM_ISA", request.param)


@pytest.mark.parametrize("mb", [1, 4, 32])
def test_kernel(benchmark, family, mb):
    timed(benchmark, layers(2048, 128, team=ig.Team(1))[0], random_rows(mb, 2048))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_quantizer(benchmark, family, dtype):
    timed(benchmark, lambda x: ig.quantize_rows(x)[0], random_rows(32, 7168).astype(dtype))


@pytest.mark.parametrize("with_out", [False, True])
def test_call_overhead(benchmark, with_out):
    (layer,) = layers(64, 16)
    x = random_rows(1, 64)
    out = layer(x) if with_out else None
    timed(benchmark, lambda: layer(x, out=out))


@pytest.mark.parametrize("kind", ["MultiLinear", "GatedMLP", "MoE"])
def test_fused(benchmark, kind):
    team = ig.Team()
    x = random_rows(1, 1024)
    firsts = layers(1024, 352, 16, team)
    downs = layers(352, 1024, 8, team)
    experts = list(map(ig.GatedMLP, firsts[::2], firsts[1::2], downs))
    routing = np.arange(8)[None], np.full((1, 8), 0.125, np.float32)
    calls = {
        "MultiLinear": (ig.MultiLinear(firsts[:3]), x),
        "GatedMLP": (experts[0], x),
        "MoE": (ig.MoE(experts), x, *routing),
    }
    timed(benchmark, *calls[kind])
