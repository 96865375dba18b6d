"""Calls through intelgemm.h, with rows that are int8 already, and outputs of another dtype."""

import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from c_caller import Caller, rows_of
from helpers import ROOT, guarded, run_python
from reference import BF16, DTYPES, F32, assert_same_bits, random_rows, random_weights

import intelgemm as ig

X = random_rows(21, 300, F32)
ROUTING = np.arange(42).reshape(21, 2) % 4 - 1, random_rows(21, 2, F32)


def linear(oc, ic, seed=0):
    return ig.Linear.from_int8(*random_weights(oc, ic, seed))


def mlp(seed=0):
    return ig.GatedMLP(linear(50, 300, seed), linear(50, 300, seed + 9), linear(70, 50, seed))


LAYERS = {
    "Linear": lambda: linear(70, 300),
    "4 bits": lambda: ig.Linear(random_rows(70, 300), bits=4, activations="int8x2"),
    "MultiLinear": lambda: ig.MultiLinear([linear(53, 300), linear(17, 300)]),
    "GatedMLP": mlp,
    "MoE": lambda: ig.MoE([mlp(1), mlp(2), mlp(3)], mlp()),
}


@pytest.fixture(scope="module")
def call(tmp_path_factory):
    return Caller(tmp_path_factory.mktemp("c")).start()


@pytest.fixture(params=LAYERS)
def case(request):
    """A layer, its routing, and the same as one function of x."""
    layer = LAYERS[request.param]()
    routing = ROUTING if request.param == "MoE" else ()

    def in_python(x, **options):
        y = layer(x, *routing, **options)
        return np.concatenate(y, axis=1) if isinstance(y, tuple) else y

    return layer, routing, in_python


def test_pythons_bits_from_several_threads(call, case):
    layer, routing, in_python = case

    def check(index):
        x = np.zeros((21, 333), DTYPES[index % 3])[:, 5:305]
        x[:] = X * index
        out = guarded(np.ones((21, 90), x.dtype))
        assert call(layer.handle, rows_of(x), rows_of(out[:, 20:]), *routing, times=20) is None
        assert_same_bits(out[:, 20:], in_python(x))
        assert (out[:, :20] == 1).all()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(12)))


def test_given_rows_and_another_dtype(call, case):
    layer, routing, in_python = case
    q, scales = ig.quantize_rows(X)
    q = guarded(q)
    got = in_python(q, scales=scales)
    out = np.empty((21, 70), BF16)
    if layer.activations == "int8":
        assert_same_bits(got, in_python(X))
    assert_same_bits(in_python(q, scales=scales[:, None], out_dtype=BF16), got.astype(BF16))
    assert call(layer.handle, rows_of(q, scales), rows_of(out), *routing) is None
    assert_same_bits(out, got.astype(BF16))


def test_given_rows_may_hold_minus_128(isa):
    weight, scale, _ = random_weights(20, 130)
    q = np.random.default_rng(0).choice(np.int8([-128, -128, 127, 0]), (3, 130))
    wanted = (q.astype(np.int32) @ weight.T).astype(F32) * F32(0.5) * scale
    assert_same_bits(ig.Linear.from_int8(weight, scale)(q, scales=np.full(3, 0.5)), wanted)


def test_out_sets_the_dtype():
    layer = linear(70, 300)
    assert_same_bits(layer(X.astype(BF16), out=np.empty((21, 70), F32)), layer(X.astype(BF16).astype(F32)))
    with pytest.raises(TypeError, match="int8 needs its scales"):
        layer(X.astype(np.int8))
    with pytest.raises(ValueError, match=r"scales must have shape \[21\]"):
        layer(X.astype(np.int8), scales=np.ones(20))


def test_in_place(call):
    layer = linear(300, 300)
    x = X.copy()
    assert call(layer.handle, rows_of(x), rows_of(x)) is None
    assert_same_bits(x, layer(X))


@pytest.mark.parametrize(
    ("x", "out", "words"),
    [
        ({"columns": 299}, {}, "x must have shape [..., 300]"),
        ({}, {"columns": 71}, "out must have shape [..., 70]"),
        ({"rows": -1}, {"rows": -1}, "rows"),
        ({}, {"rows": 20}, "21 and 20"),
        ({"dtype": 9}, {}, "dtype"),
        ({}, {"dtype": 3}, "float type"),
        ({"dtype": 3}, {}, "scales are null"),
        ({"data": None}, {}, "x's data is null"),
        ({}, {"stride": 69}, "out's stride"),
    ],
)
def test_a_mistake_is_an_error(call, x, out, words):
    layer = linear(70, 300)
    y = np.zeros((21, 70), F32)
    assert words in call(layer.handle, rows_of(X, **x), rows_of(y, **out))
    assert not y.any()


def test_a_wrong_handle_is_an_error(call):
    y = np.zeros((21, 70), F32)
    x = rows_of(X)
    out = rows_of(y)
    moe = LAYERS["MoE"]()
    plain = mlp()
    stale = linear(70, 300).handle
    assert "alive" in call(stale, x, out)
    assert "needs ids" in call(moe.handle, x, out)
    assert "takes no ids" in call(plain.handle, x, out, *ROUTING)
    assert "ids must be from 0 to 2" in call(moe.handle, x, out, ROUTING[0] + 1, ROUTING[1])
    assert not y.any()


def test_a_newer_header_or_no_import(tmp_path):
    header = Path(ig.get_include(), "intelgemm.h").read_text()
    (tmp_path / "intelgemm.h").write_text(header.replace("IG_VERSION 1", "IG_VERSION 99"))
    call = Caller(tmp_path, tmp_path)
    with pytest.raises(ImportError, match="version 99"):
        call.start()
    assert "ig_import" in call(1, rows_of(X), rows_of(X))


@pytest.mark.thorough
def test_the_torch_extension(tmp_path):
    code = f"""
        import os, torch, torch.utils.cpp_extension, intelgemm as ig
        os.environ["PATH"] += os.pathsep + {sysconfig.get_path("scripts")!r}  # for ninja
        extension = torch.utils.cpp_extension.load(
            "example", [{str(ROOT / "examples/torch_extension.cpp")!r}], ["-O0"],
            extra_include_paths=[ig.get_include()], build_directory={str(tmp_path)!r},
        )
        weight, scales = torch.randint(-128, 128, (704, 512), dtype=torch.int8), torch.rand(704)
        layer, x = ig.Linear.from_int8(weight, scales), ig.quantize_rows(torch.randn(4, 512))
        same = torch.equal(extension.linear(*x, layer.handle, 704), extension.own_linear(*x, weight, scales))
        print(same, layer.team.runtime)
    """
    assert run_python(code, timeout=600) == "True openmp"


def test_out_may_overlap_the_scales_in_a_call_of_several_passes(call):
    layer = linear(32, 64)
    out = np.ones((1100, 32), F32)
    x = random_weights(1100, 64)[0]
    scales = out.reshape(-1)[:1100]
    wanted = layer(x, scales=scales)
    assert call(layer.handle, rows_of(x, scales), rows_of(out)) is None
    assert_same_bits(out, wanted)
