"""Tiles are shared with Linux and with other libraries."""

import ctypes
import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import reference as ref
from helpers import EMULATED, run_python, team
from reference import assert_same_bits, random_rows, random_weights

import intelgemm as ig

pytestmark = pytest.mark.parametrize("isa", ["amx"], indirect=True)

WEIGHTS, X = random_weights(70, 352), random_rows(19, 352)


def instruction(encoding):
    """A function that runs one instruction on [rdi]."""
    page = mmap.mmap(-1, mmap.PAGESIZE, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    page.write(bytes.fromhex(encoding + "c3"))
    address = ctypes.addressof(ctypes.c_char.from_buffer(page))
    return lambda array, keep=page: ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)(array.ctypes.data)


def current_configuration():
    instruction("c4e2794907")(config := np.full(64, 0xFF, np.uint8))  # sttilecfg
    return config.tolist()


def test_a_foreign_configuration_is_neither_trusted_nor_lost(isa):
    layer, load = ig.Linear.from_int8(*WEIGHTS, team=team(1)), instruction("c4e2784907")  # ldtilecfg
    foreign = np.zeros(64, np.uint8)
    foreign[[0, 16, 18, 48, 49]] = 1, 8, 12, 3, 5
    assert_same_bits(layer(X), ref.linear(X, *WEIGHTS))
    assert current_configuration() == [0] * 64  # released
    load(foreign)
    try:
        assert_same_bits(layer(X), ref.linear(X, *WEIGHTS))
        assert current_configuration() == foreign.tolist()
    finally:
        load(np.zeros(64, np.uint8))


def test_a_new_thread_can_call(isa):
    layer = ig.Linear.from_int8(*WEIGHTS, team=team(1))
    layer(X)
    with ThreadPoolExecutor(1) as pool:
        assert_same_bits(pool.submit(layer, X).result(), ref.linear(X, *WEIGHTS))


def test_a_refused_permission_falls_back_with_its_reason(isa):
    code = """
        import ctypes, helpers, numpy as np, intelgemm as ig, reference as ref
        from intelgemm._bench.facts import facts
        stack = np.zeros(4096, np.uint8)  # a signal stack too small for Linux to grant real tiles
        if not helpers.EMULATED:
            small = (ctypes.c_size_t * 3)(stack.ctypes.data, 0, stack.size)
            assert ctypes.CDLL(None).sigaltstack(small, None) == 0
        weights, x = ref.random_weights(20, 70), ref.random_rows(40, 70)
        layer = ig.Linear.from_int8(*weights)
        ref.assert_same_bits(layer(x), ref.linear(x, *weights))
        print(ig.isas()[0], layer.plan(40).isa, facts(layer.team)["kernels"]["amx"])
    """
    said = run_python(code, XEON_EMULATOR_DENY_AMX="1", INTELGEMM_ISA="")
    assert said.startswith("vnni vnni Linux refused permission to use tiles")


@pytest.mark.skipif(not EMULATED, reason="only the emulator counts instructions")
def test_the_planner_sends_a_batch_to_the_tiles(isa, tmp_path):
    code = """
        import helpers, intelgemm as ig, reference as ref
        from intelgemm._planning import plans
        plans.race = lambda isas: None  # its calls would be counted too
        layer = ig.Linear.from_int8(*ref.random_weights(64, 352), team=ig.Team(1))
        layer(ref.random_rows(64, 352))
    """
    run_python(code, XEON_EMULATOR_COUNTS=str(tmp_path / "counts"), INTELGEMM_ISA="")
    counts = {
        name: int(count) for name, count in map(str.split, (tmp_path / "counts").read_text().splitlines())
    }
    assert counts["tdpbsud"] == 4 * 4 * 6  # tiles of mb, oc and ic
    assert counts["ldtilecfg"] == counts["tilerelease"] == 1


def test_a_large_batch_reads_its_weights_four_times(isa, tmp_path):
    """mb1024ic18432oc7168, with ic and L2 a sixteenth of their size, and few channels."""
    code = """
        from dataclasses import replace
        import helpers, intelgemm as ig, reference as ref
        from intelgemm._planning import costs, planner
        whole = planner.choose(replace(costs.TARGET, node_ends=(1,)), 1024, 1, 18432, 7168)[0]
        knobs = vars(whole) | {"span": whole.span // 16, "depth": whole.depth // 16}
        weights, x = ref.random_weights(64, 1152), ref.random_rows(1024, 1152)
        layer = helpers.forced(ig.Linear.from_int8(*weights, team=ig.Team(1)), 1024, **knobs)
        print(helpers.weight_bytes_read(layer, x) / (64 * 1152))
        ref.assert_same_bits(layer(x), ref.linear(x, *weights))
    """
    assert run_python(code, XEON_EMULATOR_COUNTS=str(tmp_path / "counts")) == "4.0"
    if EMULATED:  # only the weights are loaded without the streaming hint, once for 32 rows
        counts = dict(map(str.split, (tmp_path / "counts").read_text().splitlines()))
        assert int(counts["tileloadd"]) * 1024 == 2 * 32 * 64 * 1152
        assert int(counts["tdpbsud"]) == 2 * 64 * 4 * 18
