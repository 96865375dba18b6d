"""Weights that stand for bytes give the bits of those bytes as int8. The rounder chooses them well."""

import hashlib

import numpy as np
import pytest
import reference as ref
from helpers import EMULATED, forced, guarded, team
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import DTYPES, F32, assert_same_bits, relative_error
from test_bits import ACTIVATIONS, KNOBS

import intelgemm as ig
from intelgemm import _core
from intelgemm._layers.groups import Groups
from intelgemm._layers.linear import empty_matrix, linear_of, linear_on
from intelgemm._layers.quantize import rotated
from intelgemm._planning.precision import levels_of

# Prepared models store codes for these, so they never change.
CHAINED = [-104, -78, -60, -46, -34, -24, -14, -6, 4, 14, 24, 36, 50, 66, 86, 126]
POSITIVE = {
    5: [2, 7, 12, 17, 22, 27, 33, 39, 45, 52, 59, 67, 76, 87, 101, 122],
    6: [*range(1, 22, 2), *range(24, 55, 3), 58, 62, 66, 71, 76, 82, 89, 97, 108, 125],
}
EVERY_WIDTH = pytest.mark.parametrize("bits", [4, 5, 6])


def levels(integers, bits):
    codes = integers.astype(int) + (1 << bits - 1)
    if bits > 4:
        return np.array([*POSITIVE[bits], *(-1 - level for level in POSITIVE[bits])])[codes]
    values = np.array(CHAINED)[codes]
    for column in range(codes.shape[1]):
        if column % 32 >= 4:
            is_mirrored = codes[:, column - 4] % 2 == 1
            values[is_mirrored, column] = -2 - values[is_mirrored, column]
    return values


class Case:
    def __init__(self, bits, oc, ic):
        integers, self.scales, self.bias = ref.random_weights(oc, ic)
        self.groups = Groups(levels_of(bits).name, None, integers >> 8 - bits, self.scales[:, None])
        self.weights = levels(self.groups.integers, bits)

    def layer(self, activations="int8", **options):
        matrix = empty_matrix(team(4), *self.weights.shape, self.bias, self.groups.form, **options)
        self.groups.pack_into(matrix)
        return linear_on(matrix, team(4), activations)

    def wanted(self, x, activations="int8"):
        return ref.linear(x, self.weights, self.scales, self.bias, activations, reach=6)


@EVERY_WIDTH
def test_few_rows_and_many(isa, bits):
    case = Case(bits, 70, 330)
    layer = case.layer("int8+")
    x = ref.rows_for("int8+", 21, 330, F32)
    wanted = case.wanted(x, "int8+")
    for rows in (*range(1, 9), 21):
        assert_same_bits(layer(x[:rows]), wanted[:rows])
    assert_same_bits(layer.to_float(), case.weights.astype(F32) * case.scales[:, None])


@EVERY_WIDTH
@settings(max_examples=10 if EMULATED else 60)
@given(
    mb=st.integers(1, 8) | st.integers(1, 40 if EMULATED else 80),
    ic=st.integers(1, 300 if EMULATED else 2400),
    oc=st.integers(1, 50 if EMULATED else 280),
    dtype=st.sampled_from(DTYPES),
    activations=st.sampled_from(ACTIVATIONS),
    threads=st.integers(1, 4),
    knobs=KNOBS,
)
@pytest.mark.thorough
def test_any_plan(isa, bits, mb, ic, oc, dtype, activations, threads, knobs):
    case = Case(bits, oc, ic)
    x = ref.rows_for(activations, mb, ic, dtype)
    wanted = case.wanted(x, activations)
    layer = forced(case.layer(activations), mb, threads=threads, **knobs)
    assert_same_bits(layer(guarded(x), out=guarded(wanted * 0)), wanted)


@EVERY_WIDTH
def test_no_pair_of_products_saturates(isa, bits):
    case = Case(bits, 16, 128)
    case.groups.integers[:] = [7, -1, -1][bits - 4]  # the largest level
    case.groups.integers[8:, 4::8] = case.groups.integers[8:, 5::8] = 6
    case.weights = levels(case.groups.integers, bits)
    rows = np.int8([[64] * 128, [-64] * 128, [-128, 0] * 64, [127, 1] * 64])
    wanted = (rows.astype(int) @ case.weights.T).astype(F32) * case.scales + case.bias
    assert_same_bits(case.layer()(rows, scales=np.ones(4, F32), out_dtype=F32), wanted)


def test_rotated_int8_has_a_reach_of_five(isa):
    weights, scales, bias = ref.random_weights(20, 512)
    layer = linear_of((weights, scales), bias, team(4), "int8+", is_rotated=True)
    x = ref.random_rows(20, 512, F32)
    x[:, :64] *= 9
    assert_same_bits(layer(x), ref.linear(rotated(x), weights, scales, bias, "int8+", reach=5))


@pytest.mark.parametrize("mb", [1, 20])
def test_inputs_are_scaled_and_then_rotated(isa, mb):
    factors = np.random.default_rng(0).uniform(0.1, 9, 150).astype(F32)
    shared = _core.InputFactors(factors)
    cases = [Case(bits, 20, 150) for bits in (4, 5, 6)]
    layers = [
        case.layer("int8+", is_rotated=True, factors=each)
        for case, each in zip(cases, [shared, shared, None], strict=True)
    ]
    x = ref.random_rows(mb, 150, F32)
    for got, case, scaled in zip(
        ig.MultiLinear(layers)(x), cases, [x * factors, x * factors, x], strict=True
    ):
        assert_same_bits(got, case.wanted(rotated(scaled), "int8+"))


def rounded(weights, bits, directions=()):
    ic = weights.shape[1]
    rounder = _core.Rounder(levels_of(bits).native, np.ones(ic, F32), F32(directions).reshape(-1, ic))
    integers = np.empty(weights.shape, np.int8)
    scales = np.empty((len(weights), 1), F32)
    rounder.round(weights, integers, scales)
    return levels(integers, bits) * scales


class TestRounding:
    weights = ref.random_rows(70, 1000, F32)

    @pytest.mark.parametrize(("bits", "most"), [(4, 0.0081), (5, 0.0026), (6, 0.00069)])
    def test_the_error_for_a_bell_curve(self, bits, most):
        """The best tables of 16, 32 and 64 floats have 0.0095, 0.0025 and 0.00063."""
        assert relative_error(rounded(self.weights, bits), self.weights) ** 2 < most

    @EVERY_WIDTH
    def test_errors_cancel_along_the_directions(self, bits):
        directions = ref.random_rows(3, 1000, F32)
        plain = rounded(self.weights, bits) - self.weights
        fed_back = rounded(self.weights, bits, directions) - self.weights
        assert np.linalg.norm(fed_back @ directions.T) < 0.2 * np.linalg.norm(plain @ directions.T)
        assert np.linalg.norm(fed_back) < 1.1 * np.linalg.norm(plain)

    def test_a_super_weight_is_not_clipped_where_its_input_is_loud(self):
        weights = np.zeros((16, 4096), F32) + ref.random_rows(16, 4096, F32)
        weights[:, 5] = 60
        loud = rotated(np.eye(1, 4096, 5) * 30)
        weights = rotated(weights)
        assert relative_error(rounded(weights, 4, loud) @ loud.T, weights @ loud.T) < 0.01

    @pytest.mark.parametrize("ic", [1, 3, 5, 31, 33, 70])
    def test_short_rows(self, ic):
        weights = self.weights[:, :ic].copy()
        assert relative_error(rounded(weights, 4), weights) < 0.12

    def test_rows_that_are_zero_tiny_huge_or_not_finite(self):
        weights = self.weights[:6].copy()
        weights[:3] *= F32([[0], [1e-30], [1e35]])
        weights[3, 7] = np.nan
        weights[4, 999] = np.inf
        got = rounded(weights, 4, self.weights[:1])
        assert not got[0].any()
        assert np.isnan(got[3:5]).all()
        assert all(relative_error(got[row], weights[row]) < 0.11 for row in (1, 2, 5))

    def test_the_same_bits_on_every_machine(self):
        weights = (np.random.PCG64(0).random_raw((8, 20, 300)) >> 56).sum(axis=0).astype(F32) - 1020
        got = rounded(weights, 4, weights[:2] / 512)
        assert hashlib.sha256(got.tobytes()).hexdigest()[:16] == "f0ed444c67d171da"
