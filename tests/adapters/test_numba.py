"""Compiled code gets the bits of the Python calls, and errors instead of crashes."""

import ctypes
import gc
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding
import numba
import numpy as np
import pytest
from helpers import run_python
from reference import BF16, F32, assert_same_bits, random_rows, random_weights

import intelgemm as ig
import intelgemm.numba

LAYER = ig.Linear.from_int8(*random_weights(96, 96))
MLP = ig.GatedMLP(*(ig.Linear.from_int8(*random_weights(*shape)) for shape in [(50, 96), (50, 96), (96, 50)]))


@numba.njit(nogil=True)
def in_place(handles, x, steps):
    for _ in range(steps):
        for handle in handles:
            intelgemm.numba.linear(handle, x, x)


@pytest.mark.parametrize(("dtype", "view"), [(F32, F32), (BF16, np.uint16)])
@pytest.mark.thorough
def test_a_loop_gives_the_bits_of_python_calls(dtype, view):
    def both_ways(mb):
        x = want = random_rows(mb, 96, dtype)
        for _ in range(3):
            want = MLP(LAYER(want))
        in_place(np.array([LAYER.handle, MLP.handle]), x.view(view), 3)
        assert_same_bits(x, want)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(both_ways, [0, 1, 4, 40]))


@pytest.mark.thorough
def test_any_rank_and_strides():
    x = random_rows(6, 192, F32).reshape(2, 3, 192)[..., ::2]
    out = np.zeros((96, 3, 2), F32).T
    intelgemm.numba.linear(LAYER.handle, x, out)
    assert_same_bits(out, LAYER(x))
    row = np.zeros(96, F32)
    intelgemm.numba.linear(LAYER.handle, x[0, 1], row)
    assert_same_bits(row, out[0, 1])


@pytest.mark.parametrize(
    ("x", "out", "error", "words"),
    [
        (
            np.zeros((2, 95), F32),
            np.zeros((2, 96), F32),
            ValueError,
            r"x must have shape \[..., 96\], got \[..., 95\]",
        ),
        (np.zeros((2, 96), F32), np.zeros((2, 97), F32), ValueError, r"out must have shape \[..., 96\]"),
        (np.zeros((2, 96), F32), np.zeros((3, 96), F32), ValueError, "x's size on axis 0, 2, got 3"),
        (np.zeros((1, 96), F32), np.zeros(96, F32), ValueError, "got 2 and 1 dimensions"),
        (np.zeros(96, F32), np.frombuffer(bytes(384), F32), ValueError, "writeable"),
        (np.zeros(96), np.zeros(96), TypeError, "x must be an array of float32.*got float64"),
    ],
)
def test_bad_arrays(x, out, error, words):
    with pytest.raises(error, match=words):
        intelgemm.numba.linear(LAYER.handle, x, out)


def test_a_stale_handle():
    handle = ig.Linear.from_int8(*random_weights(96, 96)).handle
    gc.collect()
    successor = ig.Linear.from_int8(*random_weights(96, 96))
    assert successor.handle == successor.handle != handle
    for stale in (handle, 0, -1):
        with pytest.raises(ValueError, match="that is alive"):
            in_place(np.array([stale]), np.zeros(96, F32), 1)


@pytest.mark.thorough
def test_cached_code_runs_in_the_next_process(tmp_path):
    (tmp_path / "step.py").write_text(
        "import numba\nfrom intelgemm.numba import linear\n"
        "@numba.njit(cache=True, nogil=True)\ndef step(handle, x, out):\n    linear(handle, x, out)\n"
    )
    code = f"""
        import sys, numpy as np, intelgemm as ig
        sys.path.append({str(tmp_path)!r})
        from step import step
        layer, out = ig.Linear(np.ones((2, 5), "f")), np.zeros(2, "f")
        step(layer.handle, np.ones(5, "f"), out)
        print(round(out[0]), len(step.stats.cache_hits))
    """
    assert [run_python(code, PYTHONWARNINGS="error") for _ in range(2)] == ["5 0", "5 1"]


def test_the_other_kinds_of_layer():
    parts = [ig.Linear.from_int8(*random_weights(oc, ic)) for oc, ic in ((24, 40), (24, 40), (40, 24))]
    x = random_rows(3, 40, F32)
    ids = np.int32([[0], [-1], [0]])
    weights = np.full((3, 1), 0.5, F32)
    multi = ig.MultiLinear(parts[:2])
    moe = ig.MoE([ig.GatedMLP(*parts)])
    both = np.empty((3, 48), np.uint16)
    intelgemm.numba.linear(multi.handle, x, both)
    assert_same_bits(both.view(BF16), np.hstack(multi(x)).astype(BF16))
    out = np.empty_like(x)
    intelgemm.numba.moe(moe.handle, x, ids, weights, out)
    assert_same_bits(out, moe(x, ids, weights))


def test_the_function_that_released_caches_call():
    layer = ig.Linear.from_int8(*random_weights(24, 40))
    x = random_rows(3, 40, F32)
    call = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 7)(
        llvmlite.binding.address_of_symbol("intelgemm_call_by_handle_v1")
    )
    out = np.empty((3, 24), F32)
    widths = np.array([40, 25])
    statuses = [
        call(layer.handle, x.ctypes.data, out.ctypes.data, 0, 3, widths.ctypes.data) for _ in range(2)
    ]
    assert statuses == [3, 0]  # the first call corrects the widths
    assert_same_bits(out, layer(x))
