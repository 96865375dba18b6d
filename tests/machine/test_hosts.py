"""Processes that are restricted, or that have an OpenMP runtime of their own."""

import errno
import os
import platform
import re
import shutil
import subprocess

import pytest
from helpers import run_python

from intelgemm import _core
from intelgemm._machine import openmp
from intelgemm._machine.host import allowed_topology

ALLOWED = sorted(os.sched_getaffinity(0))
pytestmark = pytest.mark.thorough  # each test starts an interpreter
x86_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")
two_cpus = pytest.mark.skipif(len(ALLOWED) < 2, reason="needs two CPUs")

# The numbers of system calls on x86-64.
CLONE = 56
SCHED_SETAFFINITY = 203
MBIND = 237
MOVE_PAGES = 279
CLONE3 = 435

# Each test runs in a fresh interpreter, which starts with some of these.
CHECK = """
import ctypes, os, re, helpers, intelgemm as ig, reference as ref
from intelgemm._layers.team import workers_of
weights = ref.random_weights(200, 700)
def check(team=None):
    layer = ig.Linear.from_int8(*weights, team=team)
    for mb in (1, 4, 33):
        x = ref.random_rows(mb, 700)
        everyone = helpers.forced(layer, mb, threads=len(layer.team.cpus), split_ic=True)
        for each in (layer, everyone) * 5:
            ref.assert_same_bits(each(x), ref.linear(x, *weights))
    return layer
def runtimes():
    return len(set(re.findall(r"/\\S*/lib(?:gomp|iomp5|omp)[-.]\\S*", open("/proc/self/maps").read())))
"""
GOMP = 'import ctypes; gomp = ctypes.CDLL("libgomp.so.1", ctypes.RTLD_GLOBAL)\n'


@two_cpus
def test_cpu_0_is_not_allowed():
    assert (
        run_python(f"{CHECK}os.sched_setaffinity(0, [{ALLOWED[-1]}]); print(check().team.cpus)")
        == f"[{ALLOWED[-1]}]"
    )


@x86_only
def test_numa_calls_are_refused():
    code = f"""
helpers.refuse_system_calls([{MBIND}, {MOVE_PAGES}], {errno.EPERM})
layer = check()
assert abs(sum(layer.placement().values()) - layer.nbytes) < 8
from intelgemm._cli import main
main(["info"])
"""
    assert "by first touch" in run_python(CHECK + code)


@x86_only
@pytest.mark.parametrize("host", ["", GOMP], ids=["native", "openmp"])
def test_threads_cannot_be_created(host):
    code = f"""
helpers.refuse_system_calls([{CLONE}, {CLONE3}], {errno.EAGAIN})
try:
    check(ig.Team(2))
except OSError as error:
    print(error)
"""
    assert "a team of 2 threads cannot start a thread" in run_python(host + CHECK + code)


@pytest.mark.parametrize(
    "variables", [{}, {"OMP_THREAD_LIMIT": "2"}, {"OMP_THREAD_LIMIT": "1"}, {"OMP_DYNAMIC": "true"}], ids=str
)
def test_openmp_with_however_many_threads_it_gives(variables):
    code = "print(check(ig.Team(4)).team.runtime, ig.Team(cpus=ig.Team().cpus).runtime, runtimes())"
    assert run_python(GOMP + CHECK + code, **variables) == "openmp native 1"


def test_openmp_has_pinned_the_caller():
    code = "assert len(os.sched_getaffinity(0)) == 1\n"
    code += "print(check().team.cpus, check(ig.Team(runtime='native')).team.cpus)"
    unpinned = run_python(GOMP + CHECK + code.partition("\n")[2])
    assert run_python(GOMP + CHECK + code, OMP_PROC_BIND="true") == unpinned


def test_a_runtime_that_counted_more_cpus_than_are_left():
    code = f"os.sched_setaffinity(0, [{ALLOWED[0]}]); print(check().team.cpus, len(ig.plan(1, 8, 8).shares))"
    assert run_python(GOMP + CHECK + code) == f"[{ALLOWED[0]}] 1"


def test_a_runtime_in_a_folder_with_a_space_sizes_the_team(tmp_path):
    (tmp_path / "my project").mkdir()
    found = subprocess.check_output(["gcc", "-print-file-name=libgomp.so.1"], text=True).strip()
    library = shutil.copy(found, tmp_path / "my project")
    code = "gomp.omp_set_num_threads(1); team = check().team\n"
    code += "print(team.runtime, len(team.cpus), len(ig.plan(1, 8, 8).shares))"
    assert run_python(GOMP.replace("libgomp.so.1", library) + CHECK + code) == "openmp 1 1"


def test_a_call_from_inside_a_parallel_region():
    code = """
team, done = ig.Team(3), []
gomp.GOMP_parallel(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: done.append(check(team))), None, 2, 0)
print(len(done))
"""
    assert run_python(GOMP + CHECK + code) == "2"


def test_a_fork_after_openmp_has_run():
    code = """
layer = check(ig.Team(2))
if os.fork() == 0:
    print(check(layer.team).oc, check(ig.Team(2)).team.runtime, flush=True)
    os._exit(0)
assert os.wait()[1] == 0
"""
    assert run_python(GOMP + CHECK + code, timeout=120) == "200 native"


def test_a_fork_after_torchs_threads_and_before_our_import():
    code = f"""
import os, signal, torch
torch.set_num_threads(2), torch.ones(1 << 22).exp()
if os.fork() == 0:
    signal.alarm(60)
    exec({CHECK!r})
    print(check(ig.Team(2)).team.runtime, flush=True)
    os._exit(0)
assert os.wait()[1] == 0
"""
    assert run_python(code) == "native"


def test_the_extension_links_neither_torch_nor_openmp():
    needed = subprocess.check_output(["readelf", "--dynamic", _core.__file__], text=True)
    assert "libstdc++" in needed
    assert not re.search(r"NEEDED.*(torch|c10|omp)", needed)


@pytest.mark.parametrize(
    "imports", ["torch", "sklearn.cluster", "sklearn.cluster, torch", "torch, sklearn.cluster"]
)
@pytest.mark.parametrize("ours_first", [False, True])
def test_we_add_no_runtime_in_any_order(imports, ours_first):
    code = """
before = runtimes()
print(check().team.runtime, check(ig.Team(2, runtime="openmp")).team.runtime, runtimes() - before)
"""
    parts = [CHECK, f"import {imports}\n"]
    assert run_python("".join(parts if ours_first else parts[::-1]) + code) == "openmp openmp 0"


@x86_only
def test_intels_runtime_is_the_last_resort():
    code = "assert runtimes() == 0 and check().team.runtime == 'native'\n"
    code += "print(workers_of(check(ig.Team(2, runtime='openmp')).team).openmp.name, runtimes())"
    assert run_python(CHECK + code) == "libiomp5.so 1"


@x86_only
def test_a_preloaded_runtime_wins_over_the_one_it_replaces():
    code = "print(workers_of(check(ig.Team(2)).team).openmp.name)"
    assert run_python(GOMP + CHECK + code, LD_PRELOAD=str(openmp.intel_library())) == "libiomp5.so"


@x86_only
@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-user")
def test_import_and_call_on_a_haswell():
    variables = {"OPENBLAS_CORETYPE": "Haswell", "OPENBLAS_NUM_THREADS": "1"}
    said = run_python(
        CHECK + "check(); print(*ig.isas())", prefix=["qemu-x86_64", "-cpu", "Haswell"], **variables
    )
    assert said == "avx2 portable"


THREADS = """
def threads():
    return [int(name) for name in os.listdir("/proc/self/task")]
"""


@two_cpus
def test_openmp_threads_on_one_cpu_are_left_alone():
    """A region would take whole time slices, so the caller does nearly all the calls by itself."""
    code = f"""
layer, x = helpers.forced(check(ig.Team(2)), 1, threads=2), ref.random_rows(1, 700)
for thread in threads():
    os.sched_setaffinity(thread, [{ALLOWED[0]}])
def switches():
    return int(re.search(r"nonvoluntary_ctxt_switches:\\s+(\\d+)", open("/proc/self/status").read())[1])
before = switches()
for _ in range(1000):
    layer(x)
print(switches() - before)
"""
    assert int(run_python(GOMP + CHECK + THREADS + code, OMP_WAIT_POLICY="active")) < 300


@two_cpus
def test_spare_openmp_threads_take_no_seat():
    code = "gomp.omp_set_num_threads(64); team = check().team\nprint(len(team.cpus), len(threads()) >= 64)"
    cores = len(allowed_topology().cores)
    assert run_python(GOMP + CHECK + THREADS + code) == f"{min(cores, 64)} True"


def test_a_later_number_of_openmp_threads_is_followed():
    code = """
gomp.omp_set_num_threads(2)
team, before = ig.Team(2), len(threads())
gomp.omp_set_num_threads(1)
check(team)
print(len(threads()) <= before)
"""
    assert run_python(GOMP + CHECK + THREADS + code) == "True"


@x86_only
def test_pinning_is_refused():
    code = f"""
helpers.refuse_system_calls([{SCHED_SETAFFINITY}], {errno.EINVAL})
check(ig.Team(2))
from intelgemm._cli import main
main(["info"])
"""
    assert "not pinned" in run_python(CHECK + code)


@two_cpus
def test_a_forked_child_keeps_to_its_own_cpus():
    code = f"""
team = check(ig.Team(2)).team
if os.fork() == 0:
    os.sched_setaffinity(0, [{ALLOWED[0]}])
    check(team)
    print(set().union(*map(os.sched_getaffinity, threads())), flush=True)
    os._exit(0)
assert os.wait()[1] == 0
"""
    assert run_python(CHECK + THREADS + code) == str({ALLOWED[0]})


def test_a_signal_ends_a_large_batch_between_passes():
    code = """
import numpy as np, signal
layer, x = ig.Linear.from_int8(*ref.random_weights(512, 512)), ref.random_rows(1024, 512).repeat(64, 0)
out = np.zeros((len(x), 512), x.dtype)
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_REAL, 0.02)
try:
    layer(x, out=out)
except KeyboardInterrupt:
    print(out[-1].any())
"""
    assert run_python(CHECK + code, INTELGEMM_ISA="portable") == "False"


def test_freeing_a_layer_during_a_call_lets_python_run():
    code = """
import threading, time, numpy as np
large, spare = ig.Linear.from_int8(*ref.random_weights(4096, 4096)), [check()]
x, out = ref.random_rows(1024, 4096, np.float32), np.zeros((1024, 4096), np.float32)
threading.Thread(target=large, args=[x], kwargs={"out": out}).start()
while not out[0, 0]:
    time.sleep(0.001)
threading.Thread(target=spare.clear).start()
while spare:
    time.sleep(0.001)
print(out.all())
"""
    assert run_python(CHECK + code, INTELGEMM_ISA="portable") == "False"
