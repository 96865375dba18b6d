"""Threads: pinned, quiet when idle, safe to share, and alive after a fork."""

import gc
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import reference as ref
from helpers import forced, run_python, team
from reference import assert_same_bits, random_rows, random_weights

import intelgemm as ig

ALLOWED = sorted(os.sched_getaffinity(0))
WEIGHTS = random_weights(200, 1100)
needs_two_cpus = pytest.mark.skipif(len(ALLOWED) < 2, reason="needs two CPUs")


def thread_ids():
    return set(map(int, os.listdir("/proc/self/task")))


def with_its_threads(**options):
    before = thread_ids()
    return ig.Team(**options), thread_ids() - before


def states(threads):
    return {
        Path(f"/proc/self/task/{thread}/stat").read_text().rpartition(")")[2].split()[0] for thread in threads
    }


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_import_is_light():
    code = """
        import os, sys, numpy, ml_dtypes
        before = len(os.listdir("/proc/self/task"))
        import intelgemm
        heavy = {"torch", "numba", "matplotlib", "rich"} & set(sys.modules)
        print(len(os.listdir("/proc/self/task")) - before, heavy)
    """
    assert run_python(code) == "0 set()"


def test_workers_are_pinned_then_sleep_then_end():
    made, threads = with_its_threads(cpus=ALLOWED[:4])
    layer = ig.Linear.from_int8(*WEIGHTS, team=made)
    for _ in range(10):
        layer(random_rows(2, 1100))
    assert sorted(tuple(os.sched_getaffinity(thread)) for thread in threads) == [
        (cpu,) for cpu in ALLOWED[:4]
    ]
    assert sorted(os.sched_getaffinity(0)) == ALLOWED
    eventually(lambda: states(threads) == {"S"})
    del made, layer
    gc.collect()
    eventually(lambda: not threads & thread_ids())


def test_an_idle_team_uses_no_cpu():
    made, threads = with_its_threads(threads=9, runtime="native")
    forced(ig.Linear.from_int8(*WEIGHTS, team=made), 1, threads=9)(random_rows(1, 1100))

    def switches():
        return [
            Path(f"/proc/self/task/{thread}/status").read_text().split("voluntary")[1:] for thread in threads
        ]

    eventually(lambda: states(threads) == {"S"})
    before = switches()
    time.sleep(0.2)
    assert switches() == before
    assert states(threads) == {"S"}


@needs_two_cpus
def test_a_caller_outside_the_team_only_waits():
    layer = ig.Linear.from_int8(*WEIGHTS, team=ig.Team(cpus=ALLOWED[1:2]))
    x = random_rows(3, 1100)

    def call():
        os.sched_setaffinity(0, ALLOWED[:1])
        results = []
        for pause in (0, 0.0004, 0.0005, 0.0006, 0.002) * 20:
            time.sleep(pause)
            results.append(layer(x))
        return results

    with ThreadPoolExecutor(1) as pool:
        for y in pool.submit(call).result(60):
            assert_same_bits(y, ref.linear(x, *WEIGHTS))


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_many_callers_each_get_their_own_result(threads):
    layer = ig.Linear.from_int8(*WEIGHTS, team=team(threads))

    def call(mb):
        x = random_rows(mb, 1100)
        want = ref.linear(x, *WEIGHTS).tobytes()
        return all(layer(x).tobytes() == want for _ in range(200))

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(call, [1, 2, 3, 4, 9, 33]))


def test_the_gil_is_released():
    code = """
        import sys, threading, numpy as np, intelgemm as ig
        layer, x = ig.Linear(np.ones((512, 512), "f")), np.ones((64, 512), "f")
        sys.setswitchinterval(1000)  # now only a release lets another thread run
        go, ran = threading.Event(), []
        threading.Thread(target=lambda: ran.append(go.wait())).start()
        go.set()
        for _ in range(20000):
            if not ran:
                layer(x)
        print(ran)
    """
    assert run_python(code) == "[True]"


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_during_calls_computes():
    layer = ig.Linear.from_int8(*WEIGHTS, team=team(3))
    x = random_rows(4, 1100)
    want = ref.linear(x, *WEIGHTS).tobytes()
    stop = threading.Event()

    def keep_busy():
        while not stop.is_set():
            layer(x)
            ig.Linear.from_int8(*WEIGHTS, team=team(3))

    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(keep_busy)
        try:
            for _ in range(10):
                child = os.fork()
                if child == 0:
                    try:
                        signal.alarm(60)
                        fresh = ig.Linear.from_int8(*WEIGHTS, team=team(3))
                        os._exit(0 if layer(x).tobytes() == fresh(x).tobytes() == want else 1)
                    finally:
                        os._exit(2)
                assert os.waitpid(child, 0)[1] == 0
        finally:
            stop.set()
        busy.result()


def test_exit_with_a_daemon_thread_in_a_call():
    code = """
        import threading, time, numpy as np, intelgemm as ig
        layer, x = ig.Linear(np.ones((512, 512), "f")), np.ones((8, 512), "f")
        def spin():
            while True:
                layer(x), layer(x[:, ::-1])
        for _ in range(3):
            threading.Thread(target=spin, daemon=True).start()
        time.sleep(0.05)
        print("leaving")
    """
    assert run_python(code) == "leaving"


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"threads": 0}, ValueError, "threads must be from 1 to 1024, got 0"),
        ({"threads": 10**9}, ValueError, "threads must be from 1 to 1024"),
        ({"threads": 2.0}, TypeError, "threads must be an integer, got float"),
        ({"threads": True}, TypeError, "threads must be an integer, got bool"),
        ({"cpus": []}, ValueError, "cpus must name some of the allowed CPUs"),
        ({"cpus": [9999]}, ValueError, r"allowed CPUs \(.*\), got \[9999\]"),
        ({"cpus": "0-1"}, TypeError, "cpus must be a list of integers"),
        ({"nodes": [999]}, ValueError, "nodes must name some of the nodes with allowed CPUs"),
        ({"memory_node": 999}, ValueError, "memory_node must be a node with memory"),
        ({"runtime": "tbb"}, ValueError, "runtime must be one of"),
        ({"lookahead": "no"}, TypeError, "lookahead must be True or False"),
    ],
)
def test_a_bad_team(options, error, words):
    with pytest.raises(error, match=words):
        ig.Team(**options)


@pytest.mark.parametrize(
    ("ours", "openmp", "threads"),
    [
        ("3", "5", 3),
        ("", "5,2", 5),
        ("", " 3 ", 3),
        ("", "", None),
        ("", "lots", None),
        ("", "0", None),
        ("", "-2", None),
    ],
)
def test_the_environment_sizes_only_a_plain_team(monkeypatch, ours, openmp, threads):
    default = len(ig.Team().cpus)
    monkeypatch.setenv("INTELGEMM_NUM_THREADS", ours)
    monkeypatch.setenv("OMP_NUM_THREADS", openmp)
    assert len(ig.Team().cpus) == (threads or default)
    assert len(ig.Team(cpus=ALLOWED[:1]).cpus) == len(ig.Team(threads=1).cpus) == 1


def test_our_own_variable_must_be_valid(monkeypatch):
    monkeypatch.setenv("INTELGEMM_NUM_THREADS", "lots")
    with pytest.raises(ValueError, match="INTELGEMM_NUM_THREADS must be a positive integer, got 'lots'"):
        ig.Team()
