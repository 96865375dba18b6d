"""Ctrl-C and forks at any point, and limits that are reached late."""

import os
import signal
import threading
import tracemalloc

import networks
import numpy as np
import pytest
from helpers import interrupted_runs, run_python

import intelgemm as ig


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    return networks.load(networks.write(tmp_path_factory.mktemp("model")))


def is_free(cache):
    (thread := threading.Thread(target=cache.copy, daemon=True)).start()
    thread.join(20)
    return not thread.is_alive()


def test_ctrl_c_after_any_call_leaves_the_caches_in_step_and_free(net):
    caches = []

    def step(start, stop):
        caches[:] = [net.new_cache() for _ in range(3)]
        start()
        net.step([[1]] * 3, caches)
        stop()

    def interrupt():
        raise KeyboardInterrupt

    for _ in interrupted_runs(step, interrupt):
        assert len(set(map(len, caches))) == 1
        assert all(map(is_free, caches))


def test_a_forked_child_refuses_only_the_cache_that_was_in_use(net):
    used, idle = net.new_cache(), net.new_cache()
    (thread := threading.Thread(target=used._lock.acquire)).start()
    thread.join()
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        try:
            net([1], idle)
            net([1], used)
        except ValueError as error:
            os._exit(0 if "forked" in str(error) and len(idle) == 1 else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_a_corpus_is_refused_before_it_is_copied(net):
    corpus = np.full(1_000_000, 200, np.uint16)
    tracemalloc.start()
    with pytest.raises(ValueError, match="context"):
        net(corpus, net.new_cache())
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < corpus.nbytes


@pytest.mark.parametrize("token", [0, 700, 1100])
def test_one_infinite_logit_is_an_error(tmp_path, token):
    config = networks.CONFIG | {"vocab_size": 1101}
    tensors = networks.tensors_of(config)
    tensors["lm_head.weight"][token] = 3e38
    tensors["model.norm.weight"][:] = 2  # or balancing would make those weights overflow
    net = networks.load(networks.write(tmp_path, config, tensors), 2)
    with pytest.raises(ValueError, match="infinite"):
        net(networks.tokens(40), cache := net.new_cache(), all_logits=True)
    assert len(cache) == 0


def test_no_thread_left_is_an_os_error(tmp_path, monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    networks.write(tmp_path, networks.CONFIG | {"intermediate_size": 20000})
    team = ig.Team(2, runtime="native")
    monkeypatch.setattr(threading.Thread, "start", refuse)
    with pytest.raises(OSError, match="cannot start a thread"):
        ig.Decoder.load(tmp_path, team=team, bits=4, group_size=32)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_a_limit_on_threads_after_an_openmp_team_is_made():
    code = """
        import ctypes, os, resource, numpy as np, intelgemm as ig
        ctypes.CDLL("libgomp.so.1", ctypes.RTLD_GLOBAL)
        layer = ig.Linear(np.ones((1024, 1024), np.float32), team=ig.Team(2, runtime="openmp"))
        if os.getuid() == 0:
            os.setuid(54321)
        resource.setrlimit(resource.RLIMIT_NPROC, (1, 1))
        try:
            layer(np.ones((4, 1024), np.float32))
        except OSError as error:
            print(error)
    """
    assert "cannot start a thread" in run_python(code)
