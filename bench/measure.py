"""The figures in docs/performance.md that `intelgemm bench` does not give: measure.py [NAME...]

Each compares two things in alternating slices, since a shared host drifts. Run nothing else meanwhile.
"""

import itertools
import os
import random
import re
import subprocess
import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path
from statistics import mean, median
from time import perf_counter

import numpy as np
from safetensors.numpy import save_file

import intelgemm as ig
from intelgemm._layers.team import planner_of
from intelgemm._machine.cpu import this_cpu
from intelgemm._tools.measure import blocks, timing
from intelgemm._tools.measure.models import FeedForward
from intelgemm._tools.measure.probe import Probe
from intelgemm._tools.measure.shapes import HEADLINE
from intelgemm._tools.measure.variants import with_knobs


def compare(label, above, below, seconds=3.0, middle=median):
    samples = timing.alternate({"above": above, "below": below}, seconds)
    first, second = middle(samples["above"]), middle(samples["below"])
    ratio = timing.ratio(samples["above"], samples["below"])[0] if middle is median else first / second
    print(f"  {label}: {first:.2f} us over {second:.2f} us = {ratio:.3f}", flush=True)


def looped(call, count):
    return lambda: timeit.timeit(call, number=count) / count * 1e6


def call():
    """A warm 16 x 64 layer against np.add on its output."""
    for ic, oc in ((64, 16), (16, 64)):
        layer, x = ig.Linear(np.ones((oc, ic), np.float32)), timing.random_rows(1, ic).astype(np.float32)
        y = layer(x)
        compare(f"ic{ic}oc{oc}", looped(lambda: layer(x), 5000), looped(lambda: np.add(y, y), 5000))  # noqa: B023


def int8x2():
    """int8x2 against int8, on cold weights."""
    team = ig.Team()
    for mb, ic, oc in HEADLINE[::2]:
        layers, turns, x = (
            timing.cold_layers(ic, oc, team),
            timing.shared_rotation(),
            timing.random_rows(mb, ic),
        )
        doubled = with_knobs(layers, planner_of(team).table(ic, oc, "int8x2").plan(mb)._knobs, "int8x2")
        compare(
            f"mb{mb}ic{ic}oc{oc}", timing.call_timer(turns(doubled), x), timing.call_timer(turns(layers), x)
        )


def batches():
    """The largest rise in the time a row from one mb to the next, on cold ic4096oc4096."""
    layers, turns = timing.cold_layers(4096, 4096, ig.Team()), timing.shared_rotation()
    times = timing.alternate(
        {mb: timing.call_timer(turns(layers), timing.random_rows(mb, 4096)) for mb in range(1, 65)}, 15
    )
    rise, mb = max((timing.ratio(times[mb + 1], times[mb])[0] * mb / (mb + 1), mb) for mb in range(1, 64))
    print(
        f"  {rise:.3f}, from mb{mb}; us a row:",
        {mb: round(median(times[mb]) / mb) for mb in (1, 2, 4, 5, 6, 8, 16, 32, 64)},
    )


def fused():
    """A 7168 x 352 MLP and a top-8 mixture of them at mb1, against the roofline."""
    team = ig.Team()
    probe = Probe(team)
    for block in (
        FeedForward("GatedMLP", 1, 7168, 352),
        FeedForward("MoE", 1, 7168, 352, experts=256, top_k=8),
    ):
        print(
            "  {block}: {us:.1f} us, {fraction:.3f} of {roofline_gbps:.1f} GB/s".format(
                **blocks.measure(block, 1, team, probe, 5)
            )
        )


def lookahead():
    """mb1ic352oc1536 without look-ahead, over the same with it."""
    x = timing.random_rows(1, 352)
    sets = [timing.cold_layers(352, 1536, ig.Team(runtime="native", lookahead=on)) for on in (False, True)]
    gap = median(timing.alternate({0: timing.call_timer(sets[0], x)}, 0.5)[0]) / 1e6

    def timer(layers, pause, shuffled):
        order = list(layers)

        def time():
            if shuffled:
                random.shuffle(order)
            for layer in order[:100]:  # the other team's worker is still spinning
                layer(x)
            busy = 0.0
            for layer in order[100:]:
                start = perf_counter()
                layer(x)
                busy += (end := perf_counter()) - start
                while perf_counter() < end + pause:
                    pass
            return busy / len(order[100:]) * 1e6

        return time

    cases = {
        "a call's gap": (gap, False),
        "no gap": (0, False),
        "random order": (0, True),
        "random order, a gap": (gap, True),
    }
    for label, case in cases.items():
        compare(label, *(timer(layers, *case) for layers in sets), seconds=5)


def busy_core():
    """The mean call of mb1ic7168oc704 with a busy process on one of the team's cores, over that without."""
    team = ig.Team()
    timer = timing.call_timer(timing.cold_layers(7168, 704, team), timing.random_rows(1, 7168))

    def sustained():
        return mean(timing.alternate({0: timer}, 0.7)[0])

    def disturbed(cpu):
        with subprocess.Popen(["sh", "-c", "while :; do :; done"]) as spinner:
            try:
                os.sched_setaffinity(spinner.pid, [cpu])
                return sustained()
            finally:
                spinner.kill()

    cpus = itertools.cycle(team.cpus)
    compare("mean", lambda: disturbed(next(cpus)), sustained, middle=mean)


def tenfold():
    """Time, and growth of the peak memory, at ten times the size over the same at the usual one."""
    team = ig.Team()

    def linear(mb, ic, oc):
        return partial(next(timing.random_layers(ic, oc, 1, team)), timing.random_rows(mb, ic))

    def mixture(experts):
        firsts, downs = (
            timing.random_layers(2048, 352, 2 * experts, team),
            timing.random_layers(352, 2048, experts, team),
        )
        moe = ig.MoE(map(ig.GatedMLP, firsts, firsts, downs))
        return partial(
            moe, timing.random_rows(1, 2048), np.arange(experts)[None], np.ones((1, experts), np.float32)
        )

    def checkpoint(layers):
        folder, weight = tempfile.TemporaryDirectory(), timing.random_rows(2048, 2048)
        save_file(
            {f"layer{index}.weight": weight for index in range(layers)}, f"{folder.name}/model.safetensors"
        )
        return lambda: list(ig.load(folder.name, team=team).values())

    def megabytes(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    cases = {
        "mb": lambda n: linear(256 * n, 1024, 1024),
        "ic": lambda n: linear(4, 7168 * n, 7168),
        "oc": lambda n: linear(4, 7168, 7168 * n),
        "experts": lambda n: mixture(32 * n),
        "checkpoint": lambda n: checkpoint(8 * n),
    }
    for name, make in cases.items():
        calls, grown = [], []
        for factor in (1, 10):
            Path("/proc/self/clear_refs").write_text("5")
            before = megabytes("VmRSS")
            calls.append(make(factor))
            calls[-1]()
            grown.append(megabytes("VmHWM") - before)
        compare(
            f"{name}, {grown[1]:.0f} MB over {grown[0]:.0f}",
            looped(calls[1], 1),
            looped(calls[0], 2),
            seconds=1,
        )


def numba():
    """A warm 16 x 64 layer from a compiled loop, against the same from Python."""
    import numba as nb

    from intelgemm.numba import linear

    @nb.njit
    def loop(handle, x, out):
        for _ in range(1000):
            linear(handle, x, out)

    layer, x, out = (
        ig.Linear(np.ones((16, 64), np.float32)),
        np.ones((1, 64), np.float32),
        np.ones((1, 16), np.float32),
    )
    loop(layer.handle, x, out)
    compiled = looped(lambda: loop(layer.handle, x, out), 5)
    compare("a call", lambda: compiled() / 1000, looped(lambda: layer(x, out=out), 5000))


def beside_torch():
    """mb1ic7168oc704 alternating with a parallel torch operator, over the two apart."""
    import torch

    layers, x = itertools.cycle(timing.cold_layers(7168, 704, ig.Team())), timing.random_rows(1, 7168)
    values, result = torch.ones(1 << 18), torch.ones(1 << 18)
    ours, theirs = looped(lambda: next(layers)(x), 50), looped(lambda: torch.exp(values, out=result), 50)
    compare(
        next(layers).team.runtime,
        looped(lambda: (next(layers)(x), torch.exp(values, out=result)), 50),
        lambda: ours() + theirs(),
    )


# torch comes last, because teams made after its import borrow its threads.
MEASUREMENTS = {
    each.__name__: each
    for each in (call, int8x2, batches, fused, lookahead, busy_core, tenfold, numba, beside_torch)
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(MEASUREMENTS):
        sys.exit(f"no measurement is called {', '.join(unknown)}; there are {', '.join(MEASUREMENTS)}")
    print(f"{this_cpu()}, {ig.isas()[0]}")
    for name, measurement in MEASUREMENTS.items():
        if name in (sys.argv[1:] or MEASUREMENTS):
            print(f"{name}: {measurement.__doc__}")
            measurement()
