"""Weights with groups give the reference's bits, for every family, format and plan."""

import pickle

import numpy as np
import pytest
import reference as ref
from helpers import EMULATED, forced, guarded, team
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import DTYPES, F32, assert_same_bits, random_rows, relative_error
from test_bits import ACTIVATIONS, KNOBS

import intelgemm as ig
from intelgemm import _core
from intelgemm._layers.groups import Groups
from intelgemm._layers.linear import linear_of

BITS = {
    "4-bit": 4,
    "5-bit": 5,
    "6-bit": 6,
    "8-bit": 8,
    "fp4": 4,
    "nvfp4": 4,
    "iq4": 4,
    "2-bit": 2,
    "3-bit": 3,
}
FP4 = np.array([sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12)])
IQ4 = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
TABLES = {"fp4": FP4, "nvfp4": FP4, "iq4": IQ4}
SCALE = F32(2**-24)


class Case:
    def __init__(self, name, oc, ic, size=32, has_offsets=False, shuffled=False, integer=None):
        rng, half = np.random.default_rng([oc, ic]), 1 << BITS[name] - 1
        self.size = 16 if name in ("6-bit", "nvfp4", "2-bit", "3-bit") else size
        has_offsets &= name not in TABLES
        self.centre, self.order = half, rng.permutation(ic) if shuffled else None
        integers = rng.integers(-half, half, (oc, ic), np.int8)
        factors = rng.integers(-32767, 32768, (2, oc, -(-ic // self.size)))
        if integer is not None:
            integers[:], factors[0], factors[1] = integer, 32767, np.sign(integer) * 32767
        integers[:, 0], factors[0, :, 0] = 1, 32767  # which makes SCALE the channels' scale
        self.values = TABLES[name][integers + 8] if name in TABLES else integers
        self.multipliers, self.offsets = factors[0], factors[1] if has_offsets else None
        shifts = (factors[1] * self.centre * SCALE).astype(F32) if has_offsets else None
        self.groups = Groups(name, self.size, integers, (factors[0] * SCALE).astype(F32), shifts, self.order)
        self.reach = 6 if BITS[name] <= 4 else 4
        self.bias = rng.standard_normal(oc).astype(F32)

    def layer(self, activations="int8"):
        return linear_of(self.groups, self.bias, team(4), activations)

    def wanted(self, x, activations="int8"):
        x, factors = x if self.order is None else x[:, self.order], (self.multipliers, self.offsets)
        return ref.grouped_linear(
            x, self.values, *factors, SCALE, self.centre, self.size, self.bias, activations, self.reach
        )


@pytest.mark.parametrize("name", BITS)
@settings(max_examples=8 if EMULATED else 60)
@given(
    mb=st.integers(1, 8) | st.integers(1, 40 if EMULATED else 80),
    ic=st.integers(1, 300 if EMULATED else 2400),
    oc=st.integers(1, 50 if EMULATED else 280),
    layout=st.tuples(st.sampled_from([32, 64, 96, 128, 512]), st.booleans(), st.booleans()),
    dtype=st.sampled_from(DTYPES),
    activations=st.sampled_from(ACTIVATIONS),
    threads=st.integers(1, 4),
    knobs=KNOBS,
)
@pytest.mark.thorough
def test_any_plan(isa, name, mb, ic, oc, layout, dtype, activations, threads, knobs):
    case, x = Case(name, oc, ic, *layout), ref.rows_for(activations, mb, ic, dtype)
    layer, wanted = case.layer(activations), case.wanted(x, activations)
    assert_same_bits(layer(x), wanted)
    assert_same_bits(forced(layer, mb, threads=threads, **knobs)(guarded(x), out=guarded(wanted * 0)), wanted)


@pytest.mark.parametrize("name", BITS)
@pytest.mark.thorough
def test_no_sum_overflows(isa, name):
    ic, half = 1024 if EMULATED else 131072, 1 << BITS[name] - 1
    x = np.ones((2, ic), F32) * F32([[1], [-1]])
    for integer in (-1 if "fp4" in name else -half, half - 1):
        case = Case(name, 1, ic, has_offsets=True, integer=integer)
        assert_same_bits(got := case.layer()(x), case.wanted(x))
        assert relative_error(got, x.astype(np.float64) @ case.groups.to_float().T + case.bias) < 1e-5


@pytest.mark.parametrize("name", BITS)
def test_to_float_and_pickles_are_exact(name):
    case, x = Case(name, 35, 700, 96, has_offsets=True, shuffled=True), random_rows(3, 700)
    again = pickle.loads(pickle.dumps(case.layer()))
    assert_same_bits(again.to_float(), case.groups.to_float())
    assert_same_bits(again(x), case.wanted(x))
    assert (again.bits, again.group_size) == (BITS[name], case.size)


def test_every_format_is_tested_here():
    assert {name: traits.bits for name, traits in _core.FORMATS.items() if traits.smallest_group} == BITS


@pytest.mark.parametrize("mb", [1, 20])
def test_fused_layers_mix_formats(isa, mb):
    x = random_rows(mb, 96, F32)
    layers = [Case(name, 40, 96, shuffled=name == "5-bit").layer() for name in BITS]
    layers.insert(2, ig.Linear.from_int8(*ref.random_weights(40, 96), team=team(4)))
    for got, layer in zip(ig.MultiLinear(layers)(x), layers, strict=True):
        assert_same_bits(got, layer(x))
    mlps = [ig.GatedMLP(*layers[i : i + 2], Case(name, 96, 40).layer()) for i, name in enumerate(BITS)]
    ids = np.arange(2 * mb).reshape(mb, 2) % 4
    wanted = np.stack(
        [mlps[a](row) + mlps[b](row) + mlps[4](row) for row, (a, b) in zip(x, ids, strict=True)]
    )
    assert_same_bits(ig.MoE(mlps[:4], mlps[4])(x, ids, np.ones((mb, 2), F32)), wanted)


def test_a_group_of_zeros_does_not_coarsen_its_row():
    integers, scales = np.int8([[0] * 32 + [1, -7] * 16]), F32([[1e4, 1.37e-3]])
    layer = linear_of(groups := Groups("4-bit", 32, integers, scales), None, team(1), "int8")
    assert relative_error(layer.to_float(), groups.to_float()) < 1e-4


class TestQuantizing:
    weight = random_rows(64, 512, F32)

    @pytest.mark.parametrize(("bits", "size"), [(4, None), (4, 128), (5, None), (6, 16), (8, 32)])
    def test_the_search_beats_scaling_by_the_largest(self, bits, size):
        layer, half = ig.Linear(self.weight, bits=bits, group_size=size), 1 << bits - 1
        groups = self.weight.reshape(-1, layer.group_size)
        scales = np.take_along_axis(groups, np.abs(groups).argmax(1)[:, None], 1) / -half
        plain = np.clip(np.rint(groups / scales), -half, half - 1) * scales
        assert (layer.bits, layer.group_size) == (bits, size or 32)
        assert relative_error(layer.to_float(), self.weight) < 0.975 * relative_error(plain, groups)

    @pytest.mark.parametrize(
        ("options", "words"),
        [({"bits": 3}, "bits must be 4, 5, 6 or 8"), ({"bits": 4, "group_size": 48}, "multiple of 32")],
    )
    def test_bad_options(self, options, words):
        with pytest.raises(ValueError, match=words):
            ig.Linear(self.weight, **options)

    def test_a_weight_that_is_not_finite(self):
        with pytest.raises(ValueError, match="row 1"):
            ig.Linear(F32([[1, 2], [3, np.inf]]), bits=4)

    def test_to_int8_says_what_to_use(self):
        with pytest.raises(ValueError, match=r"4-bit in groups of 32.*to_float"):
            ig.Linear(self.weight, bits=4).to_int8()
        assert (ig.Linear(self.weight).bits, ig.Linear(self.weight).group_size) == (8, None)

    def test_a_plan_counts_the_fewer_bytes(self):
        whole, half = (ig.plan(1, 7168, 7168, threads=43, bits=bits) for bits in (8, 4))
        assert half._estimate.memory / whole._estimate.memory == pytest.approx(4.5 / 8, abs=0.02)
        assert ig.plan(1, 7168, 704, threads=43, bits=4).balance > 0.94
