"""A decoder's groups give the exact integer product, for every family, format and plan."""

import numpy as np
import pytest
import reference as ref
from helpers import EMULATED, forced, guarded, team
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import DTYPES, F32, assert_same_bits, relative_error
from test_bits import ACTIVATIONS, KNOBS
from test_groups import BITS, SCALE, TABLES

import intelgemm as ig
from intelgemm import _core
from intelgemm._layers.groups import FarApartError, Groups
from intelgemm._layers.linear import empty_matrix, linear_on, weights_of
from intelgemm._planning import costs, planner
from intelgemm._planning.precision import form_of, levels_of


class Case:
    """With `extreme`, every weight is the largest that the format allows, with that sign."""

    def __init__(self, name, oc, ic, size=32, has_offsets=False, extreme=0):
        rng = np.random.default_rng([oc, ic])
        half = 1 << BITS[name] - 1
        size = 16 if _core.FORMATS[name].smallest_group == 16 else size
        self.form = form_of(name, size, has_offsets and name not in TABLES, is_exact=True)
        size = self.form.group_size
        centre = self.form.traits.centre
        most = _core.LARGEST_EXACT_WEIGHT // centre
        self.integers = rng.integers(-half, half, (oc, ic), np.int8)
        multipliers = rng.integers(-most, most + 1, (oc, -(-ic // size)))
        if extreme:
            self.integers[:] = 7 if "fp4" in name else -half
            multipliers[:] = -extreme * most
        room = (most - np.abs(multipliers)) * self.form.has_offsets
        offsets = rng.integers(-room, room + 1)
        self.factors = multipliers.astype(np.int16), offsets.astype(np.int16)
        values = TABLES[name][self.integers + 8] if name in TABLES else self.integers
        groups = np.arange(ic) // size
        self.weights = values * multipliers[:, groups] + centre * offsets[:, groups]
        self.bias = rng.standard_normal(oc).astype(F32)
        self.reach = 6 if BITS[name] <= 4 else 4

    def layer(self, activations="int8"):
        matrix = empty_matrix(team(4), *self.integers.shape, self.bias, self.form)
        matrix.pack(self.integers, np.full(matrix.oc, SCALE), *self.factors)
        return linear_on(matrix, team(4), activations, self.form.group_size)

    def wanted(self, x, activations="int8"):
        return ref.linear(x, self.weights, SCALE, self.bias, activations, self.reach)


@pytest.mark.parametrize(("name", "has_offsets"), [*((name, True) for name in BITS), ("4-bit", False)])
def test_few_rows_and_many(isa, name, has_offsets):
    case = Case(name, 70, 330, has_offsets=has_offsets)
    layer = case.layer("int8+")
    x = ref.rows_for("int8+", 21, 330, F32)
    wanted = case.wanted(x, "int8+")
    for rows in (1, 3, 7, 21):
        assert_same_bits(layer(x[:rows]), wanted[:rows])
    np.testing.assert_array_equal(layer.to_float(), (case.weights * SCALE).astype(F32))


@pytest.mark.parametrize("name", BITS)
@settings(max_examples=6 if EMULATED else 30)
@given(
    mb=st.integers(1, 8) | st.integers(1, 40 if EMULATED else 80),
    ic=st.integers(1, 300 if EMULATED else 2400),
    oc=st.integers(1, 50 if EMULATED else 280),
    layout=st.tuples(st.sampled_from([32, 64, 128]), st.booleans()),
    dtype=st.sampled_from(DTYPES),
    activations=st.sampled_from(ACTIVATIONS),
    threads=st.integers(1, 4),
    knobs=KNOBS,
)
@pytest.mark.thorough
def test_any_plan(isa, name, mb, ic, oc, layout, dtype, activations, threads, knobs):
    case = Case(name, oc, ic, *layout)
    x = ref.rows_for(activations, mb, ic, dtype)
    wanted = case.wanted(x, activations)
    layer = forced(case.layer(activations), mb, threads=threads, **knobs)
    assert_same_bits(layer(guarded(x), out=guarded(wanted * 0)), wanted)


@pytest.mark.parametrize("name", BITS)
@pytest.mark.thorough
def test_no_sum_overflows(isa, name):
    ic = 1024 if EMULATED else 131071
    rows = np.full((9, ic), 127, np.int8)
    rows[1::2] *= -1
    rows[1::2, :512] = -128
    for extreme in (-1, 1):
        case = Case(name, 1, ic, extreme=extreme)
        wanted = (rows.astype(np.int64) @ case.weights.T).astype(F32) * SCALE + case.bias
        for count in (2, 9):
            assert_same_bits(
                case.layer()(rows[:count], scales=np.ones(count, F32), out_dtype=F32), wanted[:count]
            )


def packed(groups):
    form = groups.form._replace(is_exact=True)
    matrix = empty_matrix(team(1), *groups.integers.shape, form=form)
    groups.pack_into(matrix)
    return linear_on(matrix, team(1), "int8", groups.group_size)


@pytest.mark.parametrize(("name", "error"), [("4-bit", 6e-4), ("6-bit", 2e-3), ("iq4", 5e-3)])
def test_a_file_keeps_its_codes_and_nearly_its_scales(name, error):
    rng = np.random.default_rng(0)
    half = 1 << BITS[name] - 1
    size = _core.FORMATS[name].smallest_group
    scales = (rng.uniform(0.2, 1, (40, 512 // size)) * rng.choice([-1, 1], 512 // size)).astype(F32)
    offsets = scales[::-1] * 3 if name == "4-bit" else None
    groups = Groups(name, size, rng.integers(-half, half, (40, 512), np.int8), scales, offsets)
    layer = packed(groups)
    np.testing.assert_array_equal(weights_of(layer).integers, groups.integers)
    assert relative_error(layer.to_float(), groups.to_float()) < error
    identity = np.eye(512, dtype=F32)
    assert relative_error(layer(identity).T, layer.to_float()) < 1e-6


def test_powers_of_two_stay_exact():
    rng = np.random.default_rng(0)
    scales = np.ldexp(F32(1), rng.integers(-12, -2, (16, 8))).astype(F32)
    groups = Groups("fp4", 32, rng.integers(-8, 8, (16, 256), np.int8), scales)
    assert_same_bits(packed(groups).to_float(), groups.to_float())


def test_scales_that_lie_too_far_apart_are_refused():
    groups = Groups("8-bit", 32, np.ones((1, 64), np.int8), F32([[1, 1e-3]]))
    with pytest.raises(FarApartError):
        packed(groups)


@pytest.mark.parametrize("mb", [1, 4, 16, 256])
def test_tiles_take_only_what_they_sum_in_integers(mb):
    def family(form):
        return planner.choose(costs.TARGET, mb, 1, 4096, 4096, form)[0].isa

    assert family(form_of("4-bit", 32, True)) == "vnni"
    if mb != 16:
        wanted = "amx" if mb == 256 else "vnni"
        assert family(form_of("4-bit", 32, True, is_exact=True)) == family(levels_of(4)) == wanted


def test_a_layer_keeps_the_released_arithmetic():
    assert not ig.Linear(np.ones((16, 64), F32), bits=4).plan(1)._form.is_exact
