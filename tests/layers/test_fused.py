"""Fused layers are their parts, in one dispatch, with the same bits however they run."""

import copy
import math
import pickle
from pathlib import Path

import numpy as np
import pytest
import reference as ref
from helpers import EMULATED, guarded, team, weight_bytes_read
from reference import BF16, DTYPES, F32, assert_same_bits, random_rows, random_weights

import intelgemm as ig
from intelgemm._layers.fused import parts_of

FUNCTIONS = {
    "silu": lambda g: g * (1 + np.tanh(g / 2)) / 2,
    "gelu": lambda g: g * np.vectorize(math.erfc)(-g / 2**0.5) / 2,
    "gelu_tanh": lambda g: g * (1 + np.tanh((2 / np.pi) ** 0.5 * (g + 0.044715 * g**3))) / 2,
}
IC, WIDTH = (70, 37) if EMULATED else (300, 150)


def linear(oc, ic, seed, bias=True, threads=2, **options):
    weight, scale, biases = random_weights(oc, ic, seed)
    return ig.Linear.from_int8(weight, scale, biases if bias else None, team=team(threads), **options)


def parts(seed=0, width=WIDTH, **options):
    """The gate, up and down of an MLP."""
    shapes = [(width, IC), (width, IC), (IC + 1, width)]
    return [linear(oc, ic, 3 * seed + index, **options) for index, (oc, ic) in enumerate(shapes)]


def linears_of(mlp):
    found = parts_of(mlp)
    return found.gate, found.up, found.down


def in_floats(layer, x):
    weight, scale = layer.to_int8()
    y = x.astype(np.float64) @ (weight * scale[:, None].astype(np.float64)).T
    return y if layer.bias is None else y + layer.bias


def mlp_in_floats(gate, up, down, x, activation="silu"):
    return in_floats(down, FUNCTIONS[activation](in_floats(gate, x)) * in_floats(up, x))


def mixture(threads=2, shared=True, **options):
    experts = [ig.GatedMLP(*parts(seed, WIDTH + seed % 2, threads=threads, **options)) for seed in range(5)]
    one = ig.GatedMLP(*parts(9, 2 * WIDTH, threads=threads, **options), activation="gelu") if shared else None
    return ig.MoE(experts, one), experts, one


def routing(mb, top_k=3):
    rng = np.random.default_rng(mb)
    ids = rng.integers(-1, 4, (mb, top_k))  # expert 4 gets no row
    return ids, rng.uniform(0, 1, (mb, top_k)).astype(F32)


@pytest.mark.parametrize("activations", ["int8", "int8x2", "int8+"])
def test_multilinear_is_its_parts(isa, activations):
    layers = [linear(oc, IC, oc, bias=oc != 17, threads=3, activations=activations) for oc in (100, 17, 1)]
    for mb, dtype in [(0, BF16), (1, BF16), (4, np.float16), (21, F32)]:
        x = random_rows(mb, IC, dtype)
        outs = tuple(guarded(np.zeros((mb, layer.oc), dtype)) for layer in layers)
        for results in (ig.MultiLinear(layers)(x), ig.MultiLinear(layers)(x, out=outs), outs):
            for got, layer in zip(results, layers, strict=True):
                assert_same_bits(got, ref.linear(x, *layer.to_int8(), layer.bias, activations))


@pytest.mark.parametrize("activation", FUNCTIONS)
@pytest.mark.parametrize(
    ("activations", "bias", "limit"), [("int8", True, 0.04), ("int8", False, 0.04), ("int8x2", True, 4e-4)]
)
def test_an_mlp_is_near_floats_and_the_same_everywhere(
    isa, monkeypatch, activation, activations, bias, limit
):
    x = random_rows(19, IC, F32)
    mlps = [
        ig.GatedMLP(*parts(bias=bias, threads=n, activations=activations), activation=activation)
        for n in (1, 4)
    ]
    monkeypatch.setenv("INTELGEMM_ISA", "portable")
    layers = parts(bias=bias, activations=activations)
    want = ig.GatedMLP(*layers, activation=activation)(x)
    assert ref.relative_error(want, mlp_in_floats(*layers, x, activation)) < limit
    for mlp in mlps:
        for mb in (0, 1, 4, 19):
            assert_same_bits(mlp(x[:mb]), want[:mb])


@pytest.mark.parametrize("activation", FUNCTIONS)
def test_activations_over_their_whole_range(isa, activation):
    one = ig.Linear(np.ones((1, 1), F32))
    x = np.r_[np.linspace(-12, 12, 97), -1e30, -200, 200, 1e30].astype(F32)[:, None]
    mlp = ig.GatedMLP(one, ig.Linear(np.zeros((1, 1), F32), np.ones(1)), one, activation=activation)
    np.testing.assert_allclose(mlp(x), FUNCTIONS[activation](x.astype(np.float64)), rtol=3e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("threads", "shared", "activations"),
    [(1, False, "int8"), (3, True, "int8"), (4, True, "int8x2"), (2, True, "int8+")],
)
def test_a_mixture_sums_its_experts_in_order(isa, threads, shared, activations):
    moe, experts, one = mixture(threads, shared, activations=activations)
    for mb, dtype in [(0, F32), (1, BF16), (4, np.float16), (23 if EMULATED else 70, F32)]:
        x = random_rows(mb, IC, dtype)
        ids, weights = routing(mb)
        each = np.stack([*(expert(x.astype(F32)) for expert in experts), np.zeros((mb, IC + 1), F32)])
        want = np.zeros((mb, IC + 1), F32)
        for slot in range(3):
            want += each[ids[:, slot], np.arange(mb)] * weights[:, slot, None]
        want = want + one(x.astype(F32)) if shared else want
        assert_same_bits(
            moe(guarded(x), ids, weights, out=guarded(np.zeros((mb, IC + 1), dtype))), want.astype(dtype)
        )


def test_a_mixture_is_near_floats():
    moe, experts, shared = mixture()
    x = random_rows(9, IC)
    ids, weights = routing(9)
    want = mlp_in_floats(*linears_of(shared), x, "gelu")
    for (row, slot), expert in np.ndenumerate(ids):
        want[row] += (expert >= 0) * weights[row, slot] * mlp_in_floats(*linears_of(experts[expert]), x[row])
    assert ref.relative_error(moe(x, ids, weights), want) < 0.04


def test_routing_of_any_type_and_shape():
    moe, experts, _ = mixture(shared=False)
    x = random_rows(6, IC)
    ids = np.tile([[1, 1], [0, 3]], (3, 1))
    weights = np.full((6, 2), 0.5)
    want = moe(x, ids, weights)
    assert_same_bits(want[0], experts[1](x[0]))
    for id_type, weight_type in zip(
        (np.uint8, np.int16, ">i4", np.uint64), (*DTYPES, np.float64), strict=True
    ):
        assert_same_bits(moe(x, np.asfortranarray(ids.astype(id_type)), weights.astype(weight_type)), want)
    assert_same_bits(
        moe(x.reshape(2, 3, IC), ids.reshape(2, 3, 2), weights.reshape(2, 3, 2)), want.reshape(2, 3, -1)
    )
    assert_same_bits(moe(x[0], ids[0], weights[0]), want[0])
    assert not moe(x, -np.ones_like(ids), weights * np.nan).any()
    assert not moe(x, ids[:, :0], weights[:, :0]).any()


@pytest.mark.parametrize("shift", [0, 1, IC])
def test_out_may_overlap_x(shift):
    moe, (mlp, *_), _ = mixture()
    for layer, rest in ((mlp, ()), (moe, routing(5))):
        memory = np.zeros(7 * IC, F32)
        x = memory[: 5 * IC].reshape(5, IC)
        out = memory[shift:][: 5 * (IC + 1)].reshape(5, IC + 1)
        x[...] = random_rows(5, IC, F32)
        want = layer(x, *rest)
        assert_same_bits(layer(x, *rest, out=out), want)


def test_batches_longer_than_a_pass():
    moe, experts, _ = mixture()
    x = random_rows(2500, IC)
    ids, weights = routing(2500)
    assert_same_bits(experts[0](x)[::500], experts[0](x[::500]))
    assert_same_bits(moe(x, ids, weights)[::499], moe(x[::499], ids[::499], weights[::499]))


def test_a_bad_row_stays_alone():
    moe, _, _ = mixture()
    x = random_rows(3, IC, F32)
    ids, weights = routing(3)
    want = moe(x, ids, weights)
    x[1, 5] = np.inf
    want[1] = np.nan
    assert_same_bits(moe(x, ids, weights), want)


@pytest.mark.parametrize(
    ("ids", "weights", "error", "words"),
    [
        ([[5]], [[1.0]], ValueError, "ids must be from 0 to 4, or -1 for no expert, got 5 in row 0"),
        ([[-2]], [[1.0]], ValueError, "got -2"),
        ([[1 << 32]], [[1.0]], ValueError, "got 4294967296"),
        (np.uint64([[2**64 - 1]]), [[1.0]], ValueError, "got 18446744073709551615"),
        ([[1.0]], [[1.0]], TypeError, "ids must be an array of integers, got float64"),
        ([[1]], [[1]], TypeError, "weights must be an array of floats, got int64"),
        ([1], [1.0], ValueError, r"ids must have shape \[1, top_k\], got \[1\]"),
        ([[1]], [[1.0, 2.0]], ValueError, r"weights must have the shape of ids, \[1, 1\], got \[1, 2\]"),
    ],
)
def test_bad_routing(ids, weights, error, words):
    out = np.ones((1, IC + 1), BF16)
    with pytest.raises(error, match=words):
        mixture()[0](
            random_rows(1, IC),
            np.array(ids),
            np.array(weights, F32 if error is ValueError else None),
            out=out,
        )
    assert (out == 1).all()


@pytest.mark.parametrize(
    ("build", "error", "words"),
    [
        (lambda g, u, d: ig.MultiLinear([]), ValueError, "layers must hold at least one"),
        (lambda g, u, d: ig.MultiLinear(g), TypeError, "layers must be a list of layers, got Linear"),
        (lambda g, u, d: ig.MultiLinear([g, d]), ValueError, r"layers\[1\] must have the ic of layers\[0\]"),
        (lambda g, u, d: ig.MultiLinear([g, u])(random_rows(1, IC), out=[None]), ValueError, "hold 2 arrays"),
        (lambda g, u, d: ig.GatedMLP(g, u, g), ValueError, "down's ic must be gate's oc"),
        (lambda g, u, d: ig.GatedMLP(g, None, d), TypeError, "up must be an intelgemm.Linear, got NoneType"),
        (lambda g, u, d: ig.GatedMLP(g, u, d, activation="relu"), ValueError, "activation must be one of"),
        (
            lambda g, u, d: ig.GatedMLP(g, u, parts(threads=3)[2]),
            ValueError,
            "down must have the team of gate",
        ),
        (
            lambda g, u, d: ig.GatedMLP(g, u, parts(activations="int8x2")[2]),
            ValueError,
            "the activations of gate",
        ),
        (lambda g, u, d: ig.MoE([g]), TypeError, r"experts\[0\] must be an intelgemm.GatedMLP"),
        (
            lambda g, u, d: ig.MoE([ig.GatedMLP(g, u, d)], ig.GatedMLP(g, u, linear(3, WIDTH, 0))),
            ValueError,
            "shared must have the oc",
        ),
    ],
)
def test_parts_that_do_not_fit(build, error, words):
    with pytest.raises(error, match=words):
        build(*parts())


def test_they_pickle_and_share_their_weights():
    moe, experts, shared = mixture(activations="int8x2")
    x = random_rows(3, IC)
    gate, up, _ = parts()
    assert ig.MoE([experts[0]] * 9).nbytes == experts[0].nbytes == sum(part.nbytes for part in parts())
    for layer, arguments in [(moe, routing(3)), (shared, ()), (ig.MultiLinear([gate, up, gate]), ())]:
        for twin in (pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer)):
            assert twin.nbytes == layer.nbytes
            assert_same_bits(np.array(twin(x, *arguments)), np.array(layer(x, *arguments)))


def test_many_experts_take_few_mappings():
    before = len(Path("/proc/self/maps").read_text().splitlines())
    moe = ig.MoE([ig.GatedMLP(*parts(seed)) for seed in range(256)])
    assert len(Path("/proc/self/maps").read_text().splitlines()) - before < 30
    assert np.isfinite(moe(random_rows(1, IC, F32), [np.arange(256)], np.ones((1, 256)))).all()


@pytest.mark.parametrize("lookahead", [True, False])
def test_looking_ahead_at_wrong_and_freed_layers_changes_nothing(lookahead):
    looking = ig.Team(runtime="native", lookahead=lookahead)
    rng = np.random.default_rng(0)
    x = random_rows(1, 1024)
    weights = [random_weights(2200, 1024, seed) for seed in range(4)]
    wanted = [ref.linear(x, *one) for one in weights]
    layers = [ig.Linear.from_int8(*one, team=looking) for one in weights]
    for _ in range(30):
        for index in [0, 1, 2, 3] * 3 + [*rng.integers(4, size=3)]:
            assert_same_bits(layers[index](x), wanted[index])
        index = rng.integers(4)
        layers[index].prefetch()
        layers[index] = None
        layers[index] = ig.Linear.from_int8(*weights[index], team=looking)


def test_a_prompt_reads_each_expert_once():
    """Its rows need more scratch than one pass of a smaller layer gets."""
    firsts, down = (ig.Linear.from_int8(*random_weights(*shape)) for shape in ((352, 7168), (7168, 352)))
    moe = ig.MoE([ig.GatedMLP(firsts, firsts, down)] * 256)
    rng = np.random.default_rng(0)
    ids = np.stack([rng.permutation(256)[:8] for _ in range(1024)])
    read = weight_bytes_read(moe, random_rows(1024, 7168), ids, np.ones(ids.shape, F32))
    assert read == 256 * 3 * 352 * 7168
