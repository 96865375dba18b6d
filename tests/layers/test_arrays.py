"""Any legal array works, and a wrong one gets an error that says what was given and what is needed."""

import copy
import gc
import pickle

import numpy as np
import pytest
import reference as ref
from reference import BF16, DTYPES, F32, assert_same_bits, random_rows, random_weights

import intelgemm as ig
from intelgemm import _pickles

WEIGHT, SCALE, BIAS = random_weights(24, 40)
X = random_rows(6, 40, F32)


@pytest.fixture
def layer():
    made = ig.Linear.from_int8(WEIGHT, SCALE, BIAS)
    yield made
    assert_same_bits(made(X), ref.linear(X, WEIGHT, SCALE, BIAS))  # whatever the test did to it


def misaligned(array):
    moved = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


class Subclass(np.ndarray):
    pass


LAYOUTS = {
    "fortran": np.asfortranarray,
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    "strided": lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    "misaligned": misaligned,
    "swapped": lambda a: a if a.dtype == BF16 else a.astype(a.dtype.newbyteorder()),
    "subclass": lambda a: a.copy().view(Subclass),
    "unpickled": lambda a: pickle.loads(pickle.dumps(a)),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(layout, dtype):
    change = LAYOUTS[layout]
    x = X.astype(dtype)
    want = ref.linear(x, WEIGHT, SCALE, BIAS)
    layer = ig.Linear.from_int8(change(WEIGHT), change(SCALE), change(BIAS))
    assert_same_bits(layer(change(x)), want)
    out = change(np.zeros_like(want))
    assert layer(x, out=out) is out
    assert_same_bits(np.array(out, dtype), want)
    np.testing.assert_array_equal(ig.Linear(change(x)).to_int8()[0], ref.quantize(x)[0])
    np.testing.assert_array_equal(ig.quantize_rows(change(x))[0], ref.quantize(x)[0])


def test_broadcast_arrays():
    weight = np.broadcast_to(WEIGHT[:1], (24, 40))
    scale = np.broadcast_to(F32(0.5), (24, 1))
    x = np.broadcast_to(X[0], (3, 40))
    assert_same_bits(ig.Linear.from_int8(weight, scale)(x), ref.linear(x, weight, scale))


@pytest.mark.parametrize("shape", [(40,), (2, 3, 40), (0, 40), (2, 0, 40), (1,) * 20 + (40,)])
def test_leading_axes_are_kept(layer, shape):
    x = np.resize(X, shape)
    assert_same_bits(layer(x), ref.linear(x, WEIGHT, SCALE, BIAS))
    assert_same_bits(layer(x=x, out=None), layer(x))
    assert [part.shape for part in ig.quantize_rows(x)] == [shape, shape[:-1]]


def test_the_layer_owns_its_data():
    parts = [part.copy() for part in (WEIGHT, SCALE, BIAS)]
    layer = ig.Linear.from_int8(*parts)
    for part in (*parts, *layer.to_int8(), layer.bias):
        part[...] = 0
    assert_same_bits(layer(X), ref.linear(X, WEIGHT, SCALE, BIAS))
    for got, want in zip((*layer.to_int8(), layer.bias), (WEIGHT, SCALE, BIAS), strict=True):
        np.testing.assert_array_equal(got, want)
    assert layer.ic == 40
    assert layer.oc == 24


@pytest.mark.parametrize("shift", [0, 1, 100])
def test_out_may_overlap_x(shift):
    weights = random_weights(64, 64)
    memory = np.zeros(2000 * 64 + shift, F32)
    x = memory[: 2000 * 64].reshape(-1, 64)
    out = memory[shift:].reshape(-1, 64)
    x[...] = random_rows(2000, 64, F32)
    want = ref.linear(x, *weights)
    assert_same_bits(ig.Linear.from_int8(*weights)(x, out=out), want)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("x", "out", "error", "words"),
    [
        (X.astype(np.float64), None, TypeError, "x must be bfloat16, float16 or float32, got float64"),
        (X.astype(np.int8), None, TypeError, "got int8"),
        (X.tolist(), None, TypeError, "got list"),
        (None, None, TypeError, "got NoneType"),
        (X[:, :39], None, ValueError, r"x must have shape \[..., 40\], got \[6, 39\]"),
        (np.array(1, F32), None, ValueError, r"got \[\]"),
        (X, np.zeros((6, 25), F32), ValueError, r"out must have shape \[6, 24\], got \[6, 25\]"),
        (X, np.zeros((1, 6, 24), F32), ValueError, r"out must have shape \[6, 24\]"),
        (X, np.zeros((6, 24)), TypeError, "out must be bfloat16, float16 or float32, got float64"),
        (X, read_only(np.zeros((6, 24), F32)), ValueError, "out must be writeable"),
        (
            X,
            np.lib.stride_tricks.as_strided(np.zeros(24, F32), (6, 24), (0, 4)),
            ValueError,
            "a place for each",
        ),
        (
            X,
            np.lib.stride_tricks.as_strided(np.zeros(150, F32), (6, 24), (92, 4)),
            ValueError,
            "a place for each",
        ),
        (X, [], TypeError, "out must be a NumPy array"),
    ],
)
def test_a_bad_call(layer, x, out, error, words):
    with pytest.raises(error, match=words):
        layer(x, out=out)


def test_out_may_interleave_its_axes(layer):
    out = np.lib.stride_tricks.as_strided(np.zeros(400, F32), (6, 24), (4 * 5, 4 * 7))
    np.testing.assert_array_equal(layer(X, out=out), layer(X))


def test_options_are_keyword_only(layer):
    with pytest.raises(TypeError, match=r"layer.__call__\(\) takes 2 positional"):
        layer(X, np.zeros((6, 24), F32))
    with pytest.raises(TypeError, match="output"):
        layer(X, output=None)


def spoiled(array, value):
    array = array.astype(np.float64)
    array[5] = value
    return array


@pytest.mark.parametrize(
    ("build", "error", "words"),
    [
        (lambda: ig.Linear(WEIGHT), TypeError, "got int8; for int8, use Linear.from_int8"),
        (lambda: ig.Linear(70, 100), TypeError, "takes its weights, not its sizes"),
        (lambda: ig.Linear("weights"), TypeError, "weight must be an array of numbers, got str"),
        (lambda: ig.Linear(X[0]), ValueError, r"\[oc, ic\].*got \[40\]"),
        (lambda: ig.Linear(X[:0]), ValueError, r"at least 1, got \[0, 40\]"),
        (lambda: ig.Linear(np.zeros((1, 131073), F32)), ValueError, "at most 131072.*got 131073"),
        (lambda: ig.Linear(spoiled(X, np.nan)), ValueError, "weight must be finite.*row 5"),
        (lambda: ig.Linear(spoiled(X, 1e300)), ValueError, "weight must be finite.*row 5"),
        (lambda: ig.Linear(X, BIAS), ValueError, r"bias must have shape \[6\].*got \[24\]"),
        (lambda: ig.Linear(X, team=2), TypeError, "team must be an intelgemm.Team"),
        (lambda: ig.Linear(X, activations="int4"), ValueError, "'int8', 'int8x2', 'int8\\+', got 'int4'"),
        (lambda: ig.Linear.from_int8(X, SCALE), TypeError, "weight must be int8, got float32"),
        (lambda: ig.Linear.from_int8(WEIGHT, SCALE[None]), ValueError, r"\[24\] or \[24, 1\].*got \[1, 24\]"),
        (lambda: ig.Linear.from_int8(WEIGHT, None), TypeError, "scale must be an array"),
        (lambda: ig.Linear.from_int8(WEIGHT, spoiled(SCALE, np.inf)), ValueError, "scale.*inf for channel 5"),
        (
            lambda: ig.Linear.from_int8(WEIGHT, SCALE, spoiled(BIAS, np.nan)),
            ValueError,
            "bias.*nan for channel 5",
        ),
        (
            lambda: ig.Linear(np.broadcast_to(F32(1), (1 << 29, 1 << 17))),
            MemoryError,
            "weights need .* has room for",
        ),
    ],
)
def test_a_bad_layer(build, error, words):
    with pytest.raises(error, match=words):
        build()


def test_a_layer_cannot_be_rebuilt_under_a_running_call(layer):
    with pytest.raises(TypeError, match="only once"):
        layer.__init__(X)
    np.testing.assert_array_equal(layer.to_int8()[0], WEIGHT)


def test_a_bad_family_is_refused(monkeypatch):
    monkeypatch.setenv("INTELGEMM_ISA", "sse9")
    with pytest.raises(ValueError, match=r"INTELGEMM_ISA must be one of 'amx'.*got 'sse9'"):
        ig.Linear(X)
    for missing in {"amx", "vnni", "avx512", "avx2"} - set(ig.isas()):
        monkeypatch.setenv("INTELGEMM_ISA", missing)
        with pytest.raises(ValueError, match=f"INTELGEMM_ISA is '{missing}', but"):
            ig.Linear(X)


@pytest.mark.parametrize("activations", ["int8x2", "int8+"])
def test_copies_outlive_the_original_and_its_family(monkeypatch, activations):
    layer = ig.Linear.from_int8(WEIGHT, SCALE, BIAS, team=ig.Team(2), activations=activations)
    deep = copy.deepcopy(layer)
    stored = pickle.dumps(layer)
    del layer
    gc.collect()
    monkeypatch.setenv("INTELGEMM_ISA", "portable")
    loaded = pickle.loads(stored)
    assert loaded.plan(1).isa == "portable"
    for each in (deep, loaded):
        assert_same_bits(each(X), ref.linear(X, WEIGHT, SCALE, BIAS, activations))


def test_pickle_format_1_stays_readable():
    class Stored:
        def __init__(self, version):
            self.version = version

        def __reduce__(self):
            return _pickles.restore_linear, (self.version, WEIGHT, SCALE, None, "int8")

    assert_same_bits(pickle.loads(pickle.dumps(Stored(1)))(X), ref.linear(X, WEIGHT, SCALE))
    with pytest.raises(ValueError, match="pickled in format 99"):
        pickle.loads(pickle.dumps(Stored(99)))
