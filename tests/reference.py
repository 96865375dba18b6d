"""The documented arithmetic in plain NumPy. It shares nothing with the kernels."""

import ml_dtypes
import numpy as np

F32 = np.float32
BF16 = ml_dtypes.bfloat16
DTYPES = [BF16, np.float16, F32]


def quantize(x):
    """Returns q, the residual row and the scale."""
    x = np.asarray(x).astype(F32)
    with np.errstate(all="ignore"):
        amax = np.abs(x).max(axis=-1, keepdims=True)
        live = np.isfinite(amax) & (amax >= F32(2.0**-110))
        t = np.where(live, x * (F32(127) / amax), F32(0))
        scale = np.where(live, amax / F32(127), np.where(np.isfinite(amax), F32(0), F32("nan")))
    q = np.rint(t)
    return q.astype(np.int8), np.rint((t - q) * F32(254)).astype(np.int8), scale[..., 0]


def quantize_with_outliers(x, reach):
    """For int8+. Returns the whole numbers, and the scale."""
    x = np.asarray(x).astype(F32)
    ic, (_, _, plain_scale) = x.shape[-1], quantize(x)
    with np.errstate(all="ignore"):
        sums = np.zeros((*x.shape[:-1], 64), F32)
        for start in range(0, ic, 64):
            sums[..., : min(ic - start, 64)] += np.abs(x[..., start : start + 64])
        while (half := sums.shape[-1] // 2) > 0:
            sums = sums[..., :half] + sums[..., half:]
        amax, live = np.abs(x).max(axis=-1, keepdims=True), plain_scale > 0
        top = np.minimum(amax, np.maximum(sums / F32(ic) * F32(reach), amax / F32(126)))
        t = np.where(live[..., None], x * (F32(127) / top), F32(0))
        return np.rint(t).astype(np.int32), np.where(live, top[..., 0] / F32(127), plain_scale)


def _exact_product(q, weight):
    # float64 holds every partial sum exactly, in whatever order BLAS adds them.
    return (q.astype(np.float64) @ weight.astype(np.float64).T).astype(np.int64).astype(F32)


def linear(x, weight, scale, bias=None, activations="int8", reach=4):
    q, residual, row_scale = quantize(x)
    if activations == "int8+":
        q, row_scale = quantize_with_outliers(x, reach)
    total = _exact_product(q, weight)
    with np.errstate(all="ignore"):
        if activations == "int8x2":
            total = total + _exact_product(residual, weight) * (F32(1) / F32(254))
        y = total * row_scale[..., None] * np.asarray(scale, F32).reshape(-1)
        return (y if bias is None else y + np.asarray(bias, F32)).astype(x.dtype)


def grouped_linear(
    x, integers, multipliers, offsets, scale, centre, group_size, bias=None, activations="int8", reach=4
):
    """`multipliers` and `offsets` are integers for each group. A sum covers at most 32 inputs."""
    q, residual, row_scale = quantize(x)
    high = np.zeros_like(q)
    if activations == "int8+":
        whole, row_scale = quantize_with_outliers(x, reach)
        q, high = whole.astype(np.int8), (whole + 128) >> 8

    def segment_sum(plane, segment, step):
        running = np.zeros((len(plane), len(integers)), F32)
        for start in range(segment, min(segment + 256, plane.shape[1]), step):
            part, group = plane[:, start : start + step].astype(np.float64), start // group_size
            if not part.any():
                continue
            # float64 holds each sum exactly, so these round once, as a fused multiply-add does.
            running = (running + part @ integers[:, start : start + step].T * multipliers[:, group]).astype(
                F32
            )
            if offsets is not None:
                running = (running + part.sum(1, keepdims=True) * centre * offsets[:, group]).astype(F32)
        return running

    def total(plane):
        exact = np.zeros((len(plane), len(integers)))
        for segment in range(0, plane.shape[1], 256):
            exact += segment_sum(plane, segment, min(group_size, 32)) + 256 * segment_sum(high, segment, 4)
        return exact.astype(F32)

    with np.errstate(all="ignore"):
        y = total(q) + total(residual) * (F32(1) / F32(254)) if activations == "int8x2" else total(q)
        y = y * row_scale[:, None] * scale
        return (y if bias is None else y + bias).astype(x.dtype)


def assert_same_bits(got, want):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    with np.errstate(invalid="ignore"):
        got_nan, want_nan = np.isnan(got), np.isnan(want)
    np.testing.assert_array_equal(got_nan, want_nan)
    bits = f"u{got.itemsize}"
    np.testing.assert_array_equal(got[~got_nan].view(bits), want[~want_nan].view(bits))


def relative_error(got, want):
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def random_weights(oc, ic, seed=0):
    """Full-range int8 weights, scales and a bias."""
    rng = np.random.default_rng([seed, oc, ic])
    weight = rng.integers(-128, 128, (oc, ic), dtype=np.int8)
    return weight, rng.uniform(1e-3, 2e-3, oc).astype(F32), rng.standard_normal(oc).astype(F32)


def random_rows(mb, ic, dtype=BF16, seed=0):
    return np.random.default_rng([seed, mb, ic, 1]).standard_normal((mb, ic)).astype(F32).astype(dtype)


def rows_for(activations, mb, ic, dtype=BF16):
    """For int8+, they have outliers of every size."""
    x = random_rows(mb, ic, F32)
    if activations == "int8+":
        rng = np.random.default_rng([mb, ic])
        x *= np.where(
            rng.random(x.shape) < rng.choice([0, 0.01, 0.1], (mb, 1)), 2 ** rng.uniform(0, 10, x.shape), 1
        )
    return x.astype(dtype)
