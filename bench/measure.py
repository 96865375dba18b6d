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
from time import perf_counter, sleep

import numpy as np
from safetensors.numpy import save_file

import intelgemm as ig
from intelgemm._bench import timing, token
from intelgemm._bench.models import MODELS, rank_config
from intelgemm._bench.probe import Probe
from intelgemm._bench.random_weights import RandomWeights
from intelgemm._bench.shapes import HEADLINE
from intelgemm._bench.speed import against_roofline
from intelgemm._layers.options import LayerOptions
from intelgemm._layers.team import planner_of
from intelgemm._machine.cpu import this_cpu

MATRICES = list(dict.fromkeys(shape.matrix for shape in HEADLINE))


def compare(label, above, below, seconds=3.0, middle=median):
    """Prints the ratio of two timers."""
    samples = timing.alternate({"above": above, "below": below}, seconds)
    above_us = middle(samples["above"])
    below_us = middle(samples["below"])
    ratio = (
        timing.ratio(samples["above"], samples["below"]).median if middle is median else above_us / below_us
    )
    print(f"  {label}: {above_us:.2f} us over {below_us:.2f} us = {ratio:.3f}", flush=True)


def print_speed(label, speed):
    print(f"  {label}: {speed['us']:.1f} us, {speed['fraction']:.3f} of {speed['roofline_gbps']:.1f} GB/s")


def random_mlps(hidden, width, count, team):
    gates_and_ups = timing.random_layers(hidden, width, 2 * count, LayerOptions(team))
    downs = timing.random_layers(width, hidden, count, LayerOptions(team))
    return [ig.GatedMLP(next(gates_and_ups), next(gates_and_ups), down) for down in downs]


def looped(call, count):
    """A timer that gives the mean microseconds of `count` calls."""
    return lambda: timeit.timeit(call, number=count) / count * 1e6


def call():
    """A warm 16 x 64 layer against np.add on its output."""
    for ic, oc in ((64, 16), (16, 64)):
        layer = ig.Linear(np.ones((oc, ic), np.float32))
        x = timing.random_rows(1, ic).astype(np.float32)
        y = layer(x)
        compare(f"ic{ic}oc{oc}", looped(lambda: layer(x), 5000), looped(lambda: np.add(y, y), 5000))  # noqa: B023


def int8x2():
    """int8x2 against int8, on cold weights."""
    team = ig.Team()
    for ic, oc in MATRICES:
        layers = timing.cold_layers(ic, oc, LayerOptions(team))
        knobs = timing.knobs_for(planner_of(team).table(ic, oc, "int8x2"), mb=1)
        doubled = timing.with_knobs(layers, knobs, "int8x2")
        rotation = timing.Rotation()
        x = timing.random_rows(1, ic)
        compare(f"mb1ic{ic}oc{oc}", rotation.timer(doubled, x), rotation.timer(layers, x))


def batch_timers(ic, oc, batch_sizes, team):
    layers = timing.cold_layers(ic, oc, LayerOptions(team))
    rotation = timing.Rotation()
    return {mb: rotation.timer(layers, timing.random_rows(mb, ic)) for mb in batch_sizes}


def batches():
    """The largest rise in the time a row from one mb to the next, on cold ic4096oc4096."""
    times = timing.alternate(batch_timers(4096, 4096, range(1, 65), ig.Team()), seconds=15)
    rises = {mb: timing.ratio(times[mb + 1], times[mb]).median * mb / (mb + 1) for mb in range(1, 64)}
    worst = max(rises, key=rises.get)
    us_a_row = {mb: round(median(times[mb]) / mb) for mb in (1, 2, 4, 5, 6, 8, 16, 32, 64)}
    print(f"  {rises[worst]:.3f}, from mb{worst}; us a row: {us_a_row}")


def limits():
    """Cold batches against their limit: the longer of the roofline's read, and their rows at mb256's rate."""
    team = ig.Team()
    probe = Probe(team)
    batch_sizes = range(5, 33)
    for ic, oc in MATRICES:
        turns = against_roofline(batch_timers(ic, oc, [256, *batch_sizes], team), probe, seconds=8)
        reading_us = ic * oc / np.array(turns.roofline) / 1e3
        us_a_row = np.array(turns.us[256]) / 256
        fractions = {mb: median(np.maximum(reading_us, mb * us_a_row) / turns.us[mb]) for mb in batch_sizes}
        print(f"  ic{ic}oc{oc}:", *(f"{mb}: {fraction:.2f}" for mb, fraction in fractions.items()))


def prompt_experts():
    """256 experts of 7168 x 352 called one by one on their rows of 1024 tokens, over one call of the MoE."""
    experts = random_mlps(7168, 352, 256, ig.Team())
    moe = ig.MoE(experts)
    x = timing.random_rows(1024, 7168)
    rng = np.random.default_rng(0)
    ids = np.stack([rng.permutation(256)[:8] for _ in x])
    rows_by_expert = [x[(ids == index).any(axis=1)] for index in range(256)]

    def apart():
        for expert, rows in zip(experts, rows_by_expert, strict=True):
            expert(rows)

    def together():
        moe(x, ids, np.ones(ids.shape, np.float32))

    compare("top 8", looped(apart, 1), looped(together, 1), seconds=6)


def mixtures():
    """A whole token of random models with 32 experts, top 8, against the roofline."""
    team = ig.Team()
    qwen = MODELS["qwen3-30b-a3b"] | {"num_experts": 32, "num_hidden_layers": 6}
    fewer = {"n_routed_experts": 32, "num_hidden_layers": 4, "first_k_dense_replace": 0}
    r1 = rank_config(MODELS["deepseek-r1"] | fewer, tp=6)
    for name, config in (("Qwen3-30B-A3B's sizes", qwen), ("R1's at 22 heads", r1)):
        net = RandomWeights(LayerOptions(team, "int8+")).decoder(config | {"vocab_size": 1024})
        timed = token.measure(net, Probe(team), context=32, mb=1)
        print(f"  {name}, {net.nbytes / 1e9:.2f} GB. {token.summary(timed)}")
        parts = [
            f"{part}: {share} at {fraction or '-'};" for part, _, share, _, fraction in token.table(timed)
        ]
        print("   ", *parts)


def four_sequences():
    """A step of four sequences of SmolLM2-360M, over a step of one."""
    for activations in ("int8+", "int8x2"):
        net = ig.Decoder.load("HuggingFaceTB/SmolLM2-360M-Instruct", activations=activations)
        cache = net.new_cache()
        net(list(range(32)), cache)
        caches = [cache.copy() for _ in range(4)]

        def step(count, net=net, caches=caches):
            net.step([[5]] * count, caches[:count])
            for each in caches:
                each.truncate(32)

        compare(activations, looped(partial(step, 4), 1), looped(partial(step, 1), 1))


def load_all(folder, team):
    return list(ig.load(folder, team=team).values())


def module():
    """The headline matrices at mb1 through a converted torch module, against the roofline."""
    import torch

    from intelgemm.torch import quantize

    probe = Probe(ig.Team(runtime="native"))
    for ic, oc in MATRICES:
        count = timing.cold_count(ic * oc, ig.Team(1))
        modules = [quantize(torch.nn.Linear(ic, oc, bias=False)) for _ in range(count)]
        timer = timing.warmed(timing.call_timer(modules, torch.randn(1, ic).bfloat16()))

        def turn(timer=timer):
            us = timer()
            sleep(0.03)  # until OpenMP's threads stop spinning, or they would slow the roofline's
            return us

        with torch.inference_mode():
            turns = against_roofline({"module": turn}, probe, seconds=8)
        print_speed(f"ic{ic}oc{oc}", turns.speed("module", ic * oc))


def fused():
    """A 7168 x 352 MLP and a top-8 mixture of them at mb1, against the roofline."""
    team = ig.Team()
    probe = Probe(team)
    mlp_bytes = 3 * 7168 * 352
    mlps = random_mlps(7168, 352, max(256, timing.cold_count(mlp_bytes, team)), team)
    moe = ig.MoE(mlps)
    # The routings are dealt from one shuffled deck, so that no expert comes back while it is still cached.
    deck = np.random.default_rng(0).permutation(len(mlps))
    routings = deck[: len(deck) // 8 * 8].reshape(-1, 1, 8)
    weights = np.full((1, 8), 1 / 8, np.float32)
    routed = [lambda x, ids=ids: moe(x, ids, weights) for ids in routings]
    for name, calls, size in (("GatedMLP", mlps, mlp_bytes), ("MoE", routed, 8 * mlp_bytes)):
        timer = timing.call_timer(calls, timing.random_rows(1, 7168))
        print_speed(name, against_roofline({name: timer}, probe, seconds=5).speed(name, size))


def lookahead():
    """mb1ic352oc1536 without look-ahead, over the same with it."""
    x = timing.random_rows(1, 352)
    without, with_lookahead = (
        timing.cold_layers(352, 1536, LayerOptions(ig.Team(runtime="native", lookahead=is_on)))
        for is_on in (False, True)
    )
    gap = timing.medians({"call": timing.call_timer(without, x)}, seconds=0.5)["call"] / 1e6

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
                end = perf_counter()
                busy += end - start
                while perf_counter() < end + pause:
                    pass
            return busy / len(order[100:]) * 1e6

        return time

    cases = {
        "a call's gap": partial(timer, pause=gap, shuffled=False),
        "no gap": partial(timer, pause=0, shuffled=False),
        "random order": partial(timer, pause=0, shuffled=True),
        "random order, a gap": partial(timer, pause=gap, shuffled=True),
    }
    for label, timer_of in cases.items():
        compare(label, timer_of(without), timer_of(with_lookahead), seconds=5)


def busy_core():
    """The mean call of mb1ic7168oc704 with a busy process on one of the team's cores, over that without."""
    team = ig.Team()
    timer = timing.call_timer(timing.cold_layers(7168, 704, LayerOptions(team)), timing.random_rows(1, 7168))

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
        return partial(next(timing.random_layers(ic, oc, 1, LayerOptions(team))), timing.random_rows(mb, ic))

    def mixture(experts):
        moe = ig.MoE(random_mlps(2048, 352, experts, team))
        routing = np.arange(experts)[None], np.ones((1, experts), np.float32)
        return partial(moe, timing.random_rows(1, 2048), *routing)

    def checkpoint(layers):
        folder = tempfile.TemporaryDirectory()  # it lasts as long as the function below
        weight = timing.random_rows(2048, 2048)
        tensors = {f"layer{index}.weight": weight for index in range(layers)}
        save_file(tensors, f"{folder.name}/model.safetensors")
        return lambda: load_all(folder.name, team)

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
        calls = []
        grown = []
        for factor in (1, 10):
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
            before = megabytes("VmRSS")
            calls.append(make(factor))
            calls[-1]()
            grown.append(megabytes("VmHWM") - before)
        label = f"{name}, {grown[1]:.0f} MB over {grown[0]:.0f}"
        compare(label, looped(calls[1], 1), looped(calls[0], 2), seconds=1)


def numba():
    """A warm 16 x 64 layer from a compiled loop, against the same from Python."""
    import numba as nb

    from intelgemm.numba import linear

    @nb.njit
    def loop(handle, x, out):
        for _ in range(1000):
            linear(handle, x, out)

    layer = ig.Linear(np.ones((16, 64), np.float32))
    x = np.ones((1, 64), np.float32)
    out = np.ones((1, 16), np.float32)
    loop(layer.handle, x, out)
    compiled = looped(lambda: loop(layer.handle, x, out), 5)
    compare("a call", lambda: compiled() / 1000, looped(lambda: layer(x, out=out), 5000))
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from c_caller import Caller, rows_of

    with tempfile.TemporaryDirectory() as folder:
        from_c = partial(Caller(Path(folder)).start(), layer.handle, rows_of(x), rows_of(out), times=1000)
    compare("1000 from C, over 1000 from Numba", looped(from_c, 5), compiled)


def beside_torch():
    """mb1ic7168oc704 alternating with a parallel torch operator, over the two apart."""
    import torch

    team = ig.Team()
    layers = itertools.cycle(timing.cold_layers(7168, 704, LayerOptions(team)))
    x = timing.random_rows(1, 7168)
    values = torch.ones(1 << 18)
    result = torch.ones(1 << 18)

    def both():
        next(layers)(x)
        torch.exp(values, out=result)

    ours = looped(lambda: next(layers)(x), 50)
    theirs = looped(lambda: torch.exp(values, out=result), 50)
    compare(team.runtime, looped(both, 50), lambda: ours() + theirs())


# Those that import torch come last, because teams made after that borrow its threads.
MEASUREMENTS = [
    call,
    int8x2,
    batches,
    limits,
    fused,
    prompt_experts,
    mixtures,
    four_sequences,
    lookahead,
    busy_core,
    tenfold,
    numba,
    beside_torch,
    module,
]


def main(wanted):
    names = [measurement.__name__ for measurement in MEASUREMENTS]
    unknown = [name for name in wanted if name not in names]
    if unknown:
        sys.exit(f"no measurement is called {', '.join(unknown)}; there are {', '.join(names)}")
    print(f"{this_cpu()}, {ig.isas()[0]}")
    for measurement in MEASUREMENTS:
        if not wanted or measurement.__name__ in wanted:
            print(f"{measurement.__name__}: {measurement.__doc__}")
            measurement()


if __name__ == "__main__":
    main(sys.argv[1:])
