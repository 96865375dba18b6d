"""Every family, thread count and plan gives the reference's bits."""

import itertools

import numpy as np
import pytest
import reference as ref
from helpers import EMULATED, forced, guarded, team
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import BF16, DTYPES, F32, assert_same_bits, random_rows, random_weights, rows_for

import intelgemm as ig

ACTIVATIONS = ["int8", "int8x2", "int8+"]


def check(x, weight, scale, bias=None, activations="int8", threads=2):
    layer = ig.Linear.from_int8(weight, scale, bias, team=team(threads), activations=activations)
    assert_same_bits(got := layer(x), ref.linear(x, weight, scale, bias, activations))
    # The planner gives small shapes one thread.
    assert_same_bits(forced(layer, len(x), threads=threads, split_ic=True)(x), got)
    return got


@settings(max_examples=25 if EMULATED else 150)
@given(
    mb=st.integers(0, 9) | st.integers(0, 40),
    ic=st.integers(1, 200) | st.integers(1, 500 if EMULATED else 3000),
    oc=st.integers(1, 100 if EMULATED else 400),
    dtype=st.sampled_from(DTYPES),
    activations=st.sampled_from(ACTIVATIONS),
    threads=st.integers(1, 4),
    has_bias=st.booleans(),
)
def test_any_shape(isa, mb, ic, oc, dtype, activations, threads, has_bias):
    weight, scale, bias = random_weights(oc, ic)
    x = rows_for(activations, mb, ic, dtype)
    check(x, weight, scale, bias if has_bias else None, activations, threads)


KNOBS = st.fixed_dictionaries(
    {
        "chunks": st.integers(1, 15),
        "split_ic": st.booleans(),
        "share_rows": st.booleans(),
        "panels": st.integers(1, 4) | st.integers(1, 16),
        "fold": st.sampled_from([1, 2, 4, 8, 12, 16]),
        "hint": st.sampled_from(["none", "l1", "l2", "nta", "both"]),
        "depth": st.sampled_from([0, 0, 64, 192]),
        "span": st.sampled_from([0, 128, 512]),
        "block_rows": st.sampled_from([16, 32, 512]),
        "stream_bytes": st.sampled_from([0, 1 << 30]),
    }
)


@settings(max_examples=50 if EMULATED else 600)
@given(
    mb=st.integers(1, 8) | st.integers(1, 40),
    ic=st.integers(1, 300 if EMULATED else 1200),
    oc=st.integers(1, 200) | st.sampled_from([64, 192]),
    dtype=st.sampled_from(DTYPES),
    activations=st.sampled_from(ACTIVATIONS),
    threads=st.integers(1, 4),
    knobs=KNOBS,
)
@pytest.mark.thorough
def test_any_plan(isa, mb, ic, oc, dtype, activations, threads, knobs):
    weights, x = random_weights(oc, ic), rows_for(activations, mb, ic, dtype)
    layer = ig.Linear.from_int8(*weights, team=team(4), activations=activations)
    out = guarded(np.zeros((mb, oc), dtype))
    forced(layer, mb, threads=threads, **knobs)(guarded(x), out=out)
    assert_same_bits(out, ref.linear(x, *weights, activations))


def test_every_register_tile(isa):
    weights = random_weights(16 * 4, 77)
    layer = ig.Linear.from_int8(*weights, team=team(1))
    for mb in range(1, 8):
        x = random_rows(mb, 77, F32)
        want = ref.linear(x, *weights)
        for hint in ("none", "l1", "l2", "nta"):
            for panels, fold in [(1, 1), (2, 1), (3, 1), (4, 1), (1, 2), (1, 4)]:
                assert_same_bits(forced(layer, mb, panels=panels, fold=fold, hint=hint, depth=0)(x), want)


@pytest.mark.parametrize(
    ("panels", "fold", "ic", "oc"),
    [(16, 1, 37, 16 * 37 + 5), (7, 1, 3, 16 * 13), (1, 8, 1597, 33), (4, 12, 610, 16 * 9), (4, 16, 789, 64)],
)
def test_every_loop_of_many_streams(isa, panels, fold, ic, oc):
    weights = random_weights(oc, ic)
    layer = ig.Linear.from_int8(*weights, team=team(1))
    for mb in range(1, 10):
        x = random_rows(mb, ic, F32)
        want = ref.linear(x, *weights)
        for hint, distance in [("none", 0), ("l1", 64), ("l2", 1024), ("nta", 1 << 20)]:
            knobs = {"panels": panels, "fold": fold, "hint": hint, "distance": distance, "depth": 0}
            assert_same_bits(forced(layer, mb, **knobs)(x), want)


@pytest.mark.parametrize("activations", ACTIVATIONS)
def test_every_batch_to_300(isa, activations):
    ic, oc = (70, 17) if EMULATED else (1101, 83)
    weights, x = random_weights(oc, ic), rows_for(activations, 300, ic)
    layer = ig.Linear.from_int8(*weights, team=team(2), activations=activations)
    want = ref.linear(x, *weights, activations)
    for mb in range(0, 301, 1 if activations == "int8" or not EMULATED else 23):
        assert_same_bits(layer(x[:mb]), want[:mb])


@pytest.mark.parametrize("at_end", [True, False])
def test_nothing_is_touched_past_a_buffer(isa, at_end):
    for oc, ic in [(oc, ic) for oc in (1, 17, 33) for ic in (1, 3, 65)]:
        weights = [guarded(part, at_end) for part in random_weights(oc, ic)]
        planned = ig.Linear.from_int8(*weights, team=team(2))
        for mb, dtype, threads in itertools.product((1, 17), DTYPES, (1, 2)):
            layer = forced(planned, mb, threads=threads, split_ic=True)
            x, out = guarded(random_rows(mb, ic, dtype), at_end), guarded(np.zeros((mb, oc), dtype), at_end)
            assert layer(x, out=out) is out
            assert_same_bits(out, ref.linear(x, *weights))
            np.testing.assert_array_equal(ig.quantize_rows(x)[0], ref.quantize(x)[0])


@pytest.mark.parametrize("value", [127, -128])
@pytest.mark.parametrize("ic", [259, 131072])
def test_extremes_do_not_saturate_or_overflow(isa, value, ic):
    x = np.ones((2, ic), F32) * F32([[127], [-127]])
    y = check(x, np.full((1, ic), value, np.int8), np.ones(1, F32))
    assert y[:, 0].tolist() == [127 * value * ic, -127 * value * ic]


@pytest.mark.parametrize("value", [127, -128])
@pytest.mark.parametrize("every", [1, 3, 4, 5, 16, 504, 1000])
def test_outliers_do_not_overflow(isa, value, every):
    """A row's whole numbers add up to the most when all its magnitude lies in the outliers."""
    ic = 2000 if EMULATED else 131072
    x = (np.arange(ic) % every == 0) * F32([[1], [-1], [3e38]])
    y = check(x, np.full((1, ic), value, np.int8), np.ones(1, F32), activations="int8+")
    assert y[:2, 0] == pytest.approx(value * x[:2].sum(axis=1), rel=0.01)


def test_every_pair_of_neighbours_is_exact(isa):
    """Without VNNI, the kernels treat a pair by the size of its sum."""
    values = np.r_[-127:128] if not EMULATED else np.r_[-127, -65, -64, -63, -2, -1, 0, 1, 2, 63, 64, 65, 127]
    x = np.stack(np.meshgrid(values, values), axis=-1).reshape(len(values), -1).astype(F32)
    x = np.hstack([x, np.full((len(x), 1), 127, F32)])
    weight = np.repeat(np.int8([[127], [-128], [0]]), x.shape[1], axis=1)
    check(x, weight, np.ones(3, F32))


@pytest.mark.parametrize("activations", ACTIVATIONS)
def test_zeros_give_the_bias(isa, activations):
    weight, scale, bias = random_weights(20, 70)
    weight[3], scale[4] = 0, 0
    x = random_rows(3, 70, F32)
    x[0], x[1] = 0, x[1] * F32(2.0**-115)
    y = check(x, weight, scale, bias, activations)
    np.testing.assert_array_equal(y[:2], [bias, bias])
    np.testing.assert_array_equal(y[2, 3:5], bias[3:5])
    np.testing.assert_array_equal(ig.Linear(np.zeros((20, 70), F32), bias)(x[2]), bias)


@pytest.mark.parametrize("activations", ["int8", "int8+"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_bad_row_is_nan_and_alone(isa, dtype, activations):
    weights, x = random_weights(19, 150), random_rows(5, 150, dtype)
    clean = check(x, *weights, activations)
    x[0, 0], x[2, 149], x[3, 77] = np.nan, np.inf, -np.inf
    y = check(x, *weights, activations)
    assert np.isnan(y[[0, 2, 3]].astype(F32)).all()
    assert_same_bits(y[[1, 4]], clean[[1, 4]])


def test_a_row_ignores_its_neighbours(isa):
    weights, x = random_weights(40, 300), random_rows(2, 300, F32) * F32([[1], [1000]])
    alone = check(x[:1], *weights)
    for threads in (1, 2, 3, 4):
        assert_same_bits(check(x, *weights, threads=threads)[:1], alone)


@pytest.mark.parametrize("dtype", DTYPES)
def test_outputs_round_once_from_denormal_to_infinite(isa, dtype):
    rng = np.random.default_rng(0)
    anything = rng.integers(0, 0x7F800000, 1500, dtype=np.uint32)
    near_half = rng.integers(0x32000000, 0x48000000, 1500, dtype=np.uint32)
    ties = np.r_[
        anything[:300] >> 15 << 15,
        near_half[:600] >> 12 << 12,
        0x477FF000,
        0x477FEFFF,
        0x33000000,
        0x7F7FFFFF,
    ]
    values = np.r_[anything, near_half, ties, 1 + np.arange(64) * 0x4000].astype(np.uint32).view(F32)
    values[::2] *= -1
    y = check(np.array([[127, 1]], dtype), np.tile(np.int8([0, 1]), (len(values), 1)), values)
    with np.errstate(over="ignore"):
        assert_same_bits(y[0], values.astype(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_quantize_rows_at_every_magnitude(isa, dtype):
    powers = np.arange(-26, 14) if dtype == np.float16 else np.arange(-135, 126, 3)
    x = (random_rows(len(powers), 130, np.float64) * 2.0 ** powers[:, None]).astype(F32).astype(dtype)
    x[-1, :128] = np.arange(128) - 0.5  # ties go to even
    x[-1, 128:] = 127
    q, scale = ig.quantize_rows(x.reshape(1, -1, 130))
    want_q, _, want_scale = ref.quantize(x)
    np.testing.assert_array_equal(q[0], want_q)
    assert_same_bits(scale[0], want_scale)


@pytest.mark.parametrize("dtype", [*DTYPES, np.float64])
def test_float_weights_are_quantized_as_rows_are(isa, dtype):
    weight = random_rows(37, 131, dtype)
    got_weight, got_scale = ig.Linear(weight).to_int8()
    want_weight, _, want_scale = ref.quantize(weight)
    np.testing.assert_array_equal(got_weight, want_weight)
    assert_same_bits(got_scale, want_scale)


def test_an_outliers_damage_is_removed(isa):
    weight, scale, _ = random_weights(64, 512)
    x = random_rows(4, 512, F32)
    x[:, 7] = 100
    exact = x.astype(np.float64) @ (weight * scale[:, None].astype(np.float64)).T
    errors = [ref.relative_error(check(x, weight, scale, activations=name), exact) for name in ACTIVATIONS]
    assert errors[0] > 50 * errors[1]
    assert errors[0] > 15 * errors[2]


@pytest.mark.skipif(EMULATED, reason="too large to emulate")
@pytest.mark.parametrize(
    ("mb", "ic", "oc"), [(1, 7168, 704), (4, 7168, 704), (1, 352, 7168), (4, 352, 7168), (2100, 300, 192)]
)
@pytest.mark.parametrize("threads", [2, 43, 128])
def test_large_shapes_on_large_teams(isa, mb, ic, oc, threads):
    weights = random_weights(oc, ic)
    layer = ig.Linear.from_int8(*weights, team=team(threads))
    assert layer.plan(mb).threads == threads or mb > 4
    for seed in range(2):
        x = random_rows(mb, ic, BF16, seed)
        assert_same_bits(layer(x), ref.linear(x, *weights))
