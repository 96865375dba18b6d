"""Plans are pure, cover each weight once, and keep the threads equally busy."""

from dataclasses import fields, replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import intelgemm as ig
from intelgemm._bench.shapes import HEADLINE
from intelgemm._planning import planner
from intelgemm._planning.costs import TARGET as GRANITE_RAPIDS
from intelgemm._planning.plan import KNOB_VALUES, Knobs, knobs_of
from intelgemm._planning.plans import Planner, PlanTable

LLM_SHAPES = [
    *[(7168, oc) for oc in (256, 352, 576, 704, 1536, 2112, 4096)],
    *[(ic, 7168) for ic in (256, 352, 2048)],
    *[(4096, 1024), (4096, 4096), (4096, 14336), (14336, 4096), (2048, 768), (768, 2048), (2048, 1408)],
    *[(1536, 4096), (512, 5632), (896, 4864), (4864, 896), (576, 49152), (768, 2304), (3072, 768)],
]


def plan_on(machine, mb, ic, oc):
    choices = {planner.bound_for(mb): planner.choose(machine, planner.bound_for(mb), 1, ic, oc)}
    return PlanTable(machine, ic, oc, "int8", choices, "a test").plan(mb)


@pytest.mark.parametrize("threads", [42, 43])
@pytest.mark.parametrize("shape", HEADLINE, ids=str)
def test_headline_shapes_are_balanced(shape, threads):
    for plan in (
        ig.plan(*shape, threads=threads),
        plan_on(replace(GRANITE_RAPIDS, node_ends=(threads,)), *shape),
    ):
        loads = [sum((b - a) * (d - c) for a, b, c, d in share) for share in plan.shares]
        assert len(loads) == threads
        assert plan.balance == pytest.approx(np.mean(loads) / max(loads))
        assert plan.balance >= 0.94


@pytest.mark.parametrize("isas", [("amx", "vnni"), ("avx512",), ("avx2",)], ids=str)
@pytest.mark.parametrize("mb", [1, 4])
@pytest.mark.thorough
def test_llm_shapes_are_balanced_on_any_team(isas, mb):
    balances = {
        (threads, ic, oc): plan_on(
            replace(GRANITE_RAPIDS, isas=isas, node_ends=(threads,)), mb, ic, oc
        ).balance
        for threads in range(2, 57)
        for ic, oc in LLM_SHAPES
    }
    assert {case: balance for case, balance in balances.items() if balance < 0.85} == {}


@pytest.mark.parametrize("isas", [("amx", "vnni"), ("vnni",), ("avxvnni",), ("avx2",)], ids=str)
def test_every_batch_up_to_64_is_balanced(isas):
    machine = replace(GRANITE_RAPIDS, isas=isas)
    balances = {
        (mb, ic, oc): plan_on(machine, mb, ic, oc).balance
        for mb in range(1, 65)
        for _, ic, oc in HEADLINE[::2]
    }
    assert {case: balance for case, balance in balances.items() if balance < 0.94} == {}


@pytest.mark.parametrize("isas", [("amx", "vnni"), ("avx2",)], ids=str)
@pytest.mark.parametrize("node_ends", [(128,), (256,), (43, 86, 128), (43, 86, 128, 171, 214, 256)], ids=str)
def test_whole_sockets_are_balanced(isas, node_ends):
    machine = replace(GRANITE_RAPIDS, isas=isas, node_ends=node_ends)
    balances = {
        (mb, ic, oc): plan_on(machine, mb, ic, oc).balance
        for mb in (1, 4, 32)
        for ic, oc in ((7168, 4096), (2048, 7168))
    }
    assert {case: balance for case, balance in balances.items() if balance < 0.94} == {}


@pytest.mark.parametrize("oc", [128, 256, 512, 1024])
def test_on_several_nodes_about_two_threads_share_a_panel(oc):
    plan = plan_on(replace(GRANITE_RAPIDS, node_ends=(43, 86, 128, 171, 214, 256)), 1, 7168, oc)
    assert oc // 16 <= plan.threads <= 2 * oc // 16


def test_borrowed_threads_are_kept_for_larger_layers():
    native = replace(GRANITE_RAPIDS, node_ends=(2,))
    assert [
        plan_on(machine, 1, 256, 192).threads for machine in (native, replace(native, borrowed=True))
    ] == [2, 1]


@settings(max_examples=200)
@given(
    mb=st.integers(1, 32),
    ic=st.integers(1, 2000),
    oc=st.integers(1, 1500),
    cores=st.lists(st.integers(1, 50), min_size=1, max_size=6),
)
def test_decode_reads_each_weight_once(mb, ic, oc, cores):
    plan = plan_on(replace(GRANITE_RAPIDS, node_ends=tuple(np.cumsum(cores).tolist())), mb, ic, oc)
    reads = np.zeros((oc, ic), np.uint8)
    for oc_start, oc_stop, ic_start, ic_stop in (box for share in plan.shares for box in share):
        assert oc_start < oc_stop <= oc
        assert ic_start < ic_stop <= ic
        reads[oc_start:oc_stop, ic_start:ic_stop] += 1
    assert len(plan.shares) == sum(cores)
    assert (reads == 1).all()


def test_threads_read_only_their_own_nodes_panels():
    shares = Planner((43, 86, 128), 2 << 20, 504 << 20).table(7168, 704, "int8").plan(1).shares
    spans = [[box for share in shares[a:b] for box in share] for a, b in ((0, 43), (43, 86), (86, 128))]
    assert [(min(box[0] for box in span), max(box[1] for box in span)) for span in spans] == [
        (0, 240),
        (240, 480),
        (480, 704),
    ]


def test_python_has_the_extensions_knobs():
    assert [field.name for field in fields(Knobs)] == list(KNOB_VALUES)


def test_a_small_layer_uses_fewer_threads():
    assert ig.plan(1, 64, 16, threads=43).threads == 1
    assert sum(map(bool, ig.plan(1, 64, 16, threads=43).shares)) == 1


def test_tiles_are_for_batches():
    assert [plan_on(GRANITE_RAPIDS, mb, 4096, 4096).isa for mb in (1, 32, 256)] == ["vnni", "amx", "amx"]
    assert "for amx" in str(plan_on(GRANITE_RAPIDS, 1, 4096, 4096))


def test_many_streams_are_for_older_intel_cores_that_do_not_saturate_memory():
    def streams(machine, mb=1):
        knobs = knobs_of(plan_on(machine, mb, 7168, 704))
        return max(knobs.panels, knobs.fold)

    pair = replace(GRANITE_RAPIDS, node_ends=(2,), isas=("vnni",))
    assert streams(pair) == 4
    pair = replace(pair, cpu=replace(pair.cpu, model=106))  # Ice Lake
    assert [streams(pair, mb) for mb in (1, 4, 8, 9)] == [16, 16, 12, 4]
    assert streams(GRANITE_RAPIDS) == streams(replace(pair, isas=("amx",))) == 4
    assert streams(replace(pair, cpu=replace(pair.cpu, vendor="AuthenticAMD", family=25))) == 4


def test_zen_5_streams_up_to_eight_rows_in_two_streams():
    cpu = replace(GRANITE_RAPIDS.cpu, vendor="AuthenticAMD", family=26)
    pair = replace(GRANITE_RAPIDS, cpu=cpu, node_ends=(2,), isas=("vnni",))
    chosen = [knobs_of(plan_on(pair, mb, 7168, 704)) for mb in (1, 4, 8, 9)]
    assert [(knobs.panels, knobs.fold) for knobs in chosen] == [(2, 2), (2, 2), (1, 2), (4, 1)]


def test_a_narrow_batch_is_split_by_rows():
    assert plan_on(GRANITE_RAPIDS, 1024, 7168, 64).balance > 0.7  # its four panels alone would give 0.09


def test_a_plan_explains_itself():
    text = str(ig.plan(4, 7168, 704, threads=43))
    for words in ("mb4ic7168oc704", "43 of 43", "balance    0.9", "modelled"):
        assert words in text
    assert ig.plan(0, 5, 5, threads=3).shares == [[], [], []]


@pytest.mark.parametrize(("arguments", "words"), [((-1, 1, 1), "mb"), ((1, 0, 1), "ic"), ((1, 1, 0), "oc")])
def test_a_bad_plan(arguments, words):
    with pytest.raises(ValueError, match=f"{words} must be from"):
        ig.plan(*arguments)
