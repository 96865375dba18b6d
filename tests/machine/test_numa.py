"""Placement, against the page counts of a real kernel with nodes of 3, 3, 2 and 0 cores."""

import errno
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import networks
import numpy as np
import pytest
import reference as ref
from helpers import ROOT, TESTS, forced, refuse_system_calls
from reference import assert_same_bits, random_rows, random_weights

import intelgemm as ig
from intelgemm._bench.facts import facts
from intelgemm._graph.settings import Settings
from intelgemm._machine import memory
from intelgemm._machine.workers import Workers
from intelgemm._models.registry import declare
from intelgemm._weights.parameters import Vector

IN_GUEST = "NUMA_GUEST" in os.environ
MBIND, MOVE_PAGES = 237, 279


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the guest runs the host's programs on x86-64")
@pytest.mark.parametrize(
    ("chosen", "count"),
    [
        pytest.param("not page_cache", 17, marks=pytest.mark.thorough),
        pytest.param("page_cache", 2, marks=pytest.mark.slow),
    ],
)
def test_in_the_guest(request, chosen, count):
    if not shutil.which("qemu-system-x86_64") and not request.config.getoption("thorough"):
        pytest.skip("needs qemu-system-x86")
    inner = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", chosen]
    inner.append("tests/machine/test_numa.py::TestGuest")
    with tempfile.NamedTemporaryFile(dir="/var/tmp") as sparse:
        sparse.truncate(2 << 30)
        done = subprocess.run(
            [TESTS / "numa-guest/run", "--timeout", "600", "--", *inner],
            cwd=ROOT,
            capture_output=True,
            text=True,
            env=os.environ | {"INTELGEMM_SPARSE_FILE": sparse.name},
        )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
    assert re.search(rf"^{count} passed", done.stdout, re.MULTILINE), done.stdout


def anonymous_megabytes():
    """By node, and not by the system call that `placement` uses."""
    totals = Counter()
    for line in Path("/proc/self/numa_maps").read_text().splitlines():
        if "file=" not in line:
            totals.update(
                {int(node): int(pages) / 256 for node, pages in re.findall(r"\bN(\d+)=(\d+)", line)}
            )
    return totals


def check_placement(team, shares, weights=None):
    """A 32 MB layer lies on the nodes in these shares, once, and computes."""
    weights = weights or random_weights(8192, 4096)
    before = anonymous_megabytes()
    layer = ig.Linear.from_int8(*weights, team=team)
    grown = anonymous_megabytes() - before
    assert {node: size / layer.nbytes for node, size in layer.placement().items()} == pytest.approx(
        shares, abs=0.01
    )
    assert [grown[node] for node in range(4)] == pytest.approx(
        [32 * shares.get(node, 0) for node in range(4)], abs=3
    )
    x = random_rows(1, 4096)
    assert_same_bits(layer(x)[:, ::97], ref.linear(x, *(part[::97] for part in weights)))


def in_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def write_int8(folder, config):
    """Its matrices repeat a few random bytes, since the guest is slow."""
    some = np.random.default_rng(0).integers(-127, 128, 1021, np.int8)
    tensors = {}
    for each in declare(Settings("a test", config)).parameters():
        if isinstance(each, Vector):
            tensors[each.name] = np.ones(each.shape, np.float32)
        else:
            tensors[f"{each.module}.weight"] = np.resize(some, (each.oc, each.ic))
            tensors[f"{each.module}.weight_scale"] = np.full((each.oc, 1), 1e-3, np.float32)
    return networks.write(folder, config, tensors)


def fill_page_cache(cpu, node):
    """From a sparse file of the host's, since the guest's own files lie in memory."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [cpu])
    with open(os.environ["INTELGEMM_SPARSE_FILE"], "rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        while True:
            before = memory.memory_of_node(node).cached
            assert file.read(16 << 20)
            if memory.memory_of_node(node).cached < before + (4 << 20):  # the pages now go elsewhere
                break
    os.sched_setaffinity(0, allowed)


class TestGuest:
    __test__ = IN_GUEST  # test_in_the_guest runs these

    def test_one_node(self):
        team = ig.Team(nodes=[1])
        assert team.cpus == [3, 4, 5]
        check_placement(team, {1: 1})

    def test_all_nodes_by_their_cores(self):
        check_placement(ig.Team(), {0: 3 / 8, 1: 3 / 8, 2: 2 / 8})

    @pytest.mark.parametrize("key_heads", [2, 3])
    def test_a_decoder(self, tmp_path, key_heads):
        folder = networks.write(tmp_path, networks.CONFIG | {"num_key_value_heads": key_heads})
        net, text = ig.Decoder.load(folder, team=ig.Team()), networks.tokens(140)
        wanted = networks.all_logits(networks.load(folder), text)
        assert_same_bits(networks.all_logits(net, text, [130, 131, 134]), wanted)
        net(text, cache := net.new_cache())
        sizes = cache._native.placement()
        assert (list(sizes), len(set(sizes.values()))) == ([0, 1, 2], 1)

    def test_a_mixture_is_spread_evenly(self, tmp_path):
        folder = networks.write(tmp_path, networks.LATENT | {"n_routed_experts": 48})
        net, alone, text = ig.Decoder.load(folder, team=ig.Team()), networks.load(folder), networks.tokens(70)
        assert_same_bits(networks.all_logits(net, text, [66, 67]), networks.all_logits(alone, text))
        whole = sum(net.placement().values())
        assert whole < 1.25 * sum(
            alone.placement().values()
        )  # each node pads its part of these tiny matrices
        assert [size / whole for size in net.placement().values()] == pytest.approx(
            [3 / 8, 3 / 8, 2 / 8], abs=0.02
        )

    @pytest.mark.parametrize("kind", ["dense", "latent mixture"])
    def test_each_node_reads_only_its_own_weights(self, tmp_path, kind):
        """The caller has no seat here. With one, it takes over any share that is late, on any node."""
        sizes = {"hidden_size": 768, "intermediate_size": 768, "vocab_size": 768, "num_hidden_layers": 1}
        dense = networks.CONFIG | {"head_dim": 128}
        latent = networks.LATENT | {"first_k_dense_replace": 0, "moe_intermediate_size": 192}
        latent |= {"kv_lora_rank": 256, "qk_nope_head_dim": 64, "v_head_dim": 64}
        folder = networks.write(tmp_path, (dense if kind == "dense" else latent) | sizes)
        net, text = ig.Decoder.load(folder, team=ig.Team(cpus=range(1, 8))), networks.tokens(4)
        executor, node_of_seat = net.team._workers.executor, [0, 0, 1, 1, 1, 2, 2]

        def from_outside():
            os.sched_setaffinity(0, [0])
            executor.trace(True)
            return networks.all_logits(net, text, [1, 2]), executor.trace(False)

        logits, events = in_a_thread(from_outside)
        assert_same_bits(logits, networks.all_logits(networks.load(folder), text))
        read = Counter()
        for seat, *_, node, size in events:
            read[node_of_seat[seat] == node] += size
        # Only the router is too small to give every node a share.
        assert read[False] <= (0 if kind == "dense" else 3 * 2 * 16 * 768) < read[True] / 50

    def test_a_memory_node(self):
        check_placement(ig.Team(nodes=[0, 2], memory_node=3), {3: 1})

    def test_a_file_cached_on_another_node(self, tmp_path):
        weight, scale, bias = random_weights(8192, 4096)
        in_a_thread(lambda: (os.sched_setaffinity(0, [0]), weight.tofile(tmp_path / "weights")))
        check_placement(
            ig.Team(nodes=[2]),
            {2: 1},
            (np.memmap(tmp_path / "weights", np.int8, "r", shape=weight.shape), scale, bias),
        )

    def test_first_touch_where_numa_calls_are_refused(self):
        def refused():
            refuse_system_calls([MBIND, MOVE_PAGES], errno.EPERM)
            os.sched_setaffinity(0, range(8))
            team = ig.Team(nodes=[1, 2])
            os.sched_setaffinity(0, [0])
            check_placement(team, {1: 3 / 5, 2: 2 / 5})
            assert "by first touch" in facts(team)["placement"]
            with pytest.raises(OSError, match="node 3 has no CPU for first touch"):
                ig.Linear.from_int8(*random_weights(16, 16), team=ig.Team(memory_node=3))

        in_a_thread(refused)

    @pytest.mark.parametrize("makes_room_first", [True, False], ids=["before loading", "mended afterwards"])
    def test_a_node_that_is_full_of_page_cache(self, tmp_path, monkeypatch, makes_room_first):
        # It has 100 MB, since a huge page at the end of a node's weights is never moved.
        sizes = {"hidden_size": 1024, "intermediate_size": 16384, "num_hidden_layers": 2}
        config = networks.CONFIG | sizes
        folder = write_int8(tmp_path, config)
        if not makes_room_first:
            monkeypatch.setattr(Workers, "make_room", Workers.require_room)

        def refused():
            refuse_system_calls([MBIND, MOVE_PAGES], errno.EPERM)
            os.sched_setaffinity(0, range(8))
            team = ig.Team(nodes=[1, 2])
            fill_page_cache(cpu=3, node=1)
            return ig.Decoder.load(folder, team=team, activations="int8")

        net = in_a_thread(refused)
        shares = {node: size / sum(net.placement().values()) for node, size in net.placement().items()}
        assert [shares[1], shares[2]] == pytest.approx([3 / 5, 2 / 5], rel=0.05)
        alone = networks.load(folder, activations="int8")
        assert_same_bits(networks.all_logits(net, [5]), networks.all_logits(alone, [5]))

    def test_a_node_too_small_is_a_memory_error(self):
        weight, team, layers = np.zeros((8192, 8192), np.int8), ig.Team(nodes=[2], memory_node=3), []
        with pytest.raises(MemoryError, match="but node 3 has room for"):
            layers.extend(ig.Linear.from_int8(weight, np.ones(8192), team=team) for _ in range(20))
        assert len(layers) >= 5

    @pytest.mark.parametrize("runtime", ["native", "openmp"])
    @pytest.mark.parametrize("oc", [17, 300])
    def test_every_thread_count_over_several_nodes(self, runtime, oc):
        weights = random_weights(oc, 300)
        layer = ig.Linear.from_int8(*weights, team=ig.Team(runtime=runtime))
        assert layer.team.runtime == runtime
        for mb, threads, split_ic in [
            (mb, n, split) for mb in (2, 40) for n in (1, 2, 3, 5, 8) for split in (False, True)
        ]:
            x = random_rows(mb, 300)
            assert_same_bits(
                forced(layer, mb, threads=threads, split_ic=split_ic)(x), ref.linear(x, *weights)
            )

    @pytest.mark.parametrize(
        ("limits", "cpus"),
        [({"cpuset.cpus": "2-4", "cpuset.mems": "1"}, [2, 3, 4]), ({"cpu.max": "150000 100000"}, None)],
    )
    def test_a_cgroup(self, limits, cpus):
        (group := Path("/sys/fs/cgroup/test")).mkdir()
        try:
            for name, value in (limits | {"cgroup.procs": "0"}).items():
                (group / name).write_text(value)
            team = ig.Team(runtime="native")
            assert team.cpus == cpus if cpus else len(team.cpus) == 1
            nodes = list(ig.Linear.from_int8(*random_weights(320, 64), team=team).placement())
            assert nodes == [1] if cpus else len(nodes) == 1
        finally:
            (group.parent / "cgroup.procs").write_text("0")
            group.rmdir()
