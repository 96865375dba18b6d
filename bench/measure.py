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
from intelgemm._bench import blocks, timing, token
from intelgemm._bench.models import MODELS, FeedForward, rank_config
from intelgemm._bench.probe import Probe
from intelgemm._bench.random_weights import RandomWeights
from intelgemm._bench.shapes import HEADLINE
from intelgemm._bench.speed import against_roofline
from intelgemm._bench.timing import with_knobs
from intelgemm._layers.options import LayerOptions
from intelgemm._layers.team import planner_of
from intelgemm._machine.cpu import this_cpu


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
            timing.cold_layers(ic, oc, LayerOptions(team)),
            timing.shared_rotation(),
            timing.random_rows(mb, ic),
        )
        doubled = with_knobs(layers, planner_of(team).table(ic, oc, "int8x2").plan(mb)._knobs, "int8x2")
        compare(
            f"mb{mb}ic{ic}oc{oc}", timing.call_timer(turns(doubled), x), timing.call_timer(turns(layers), x)
        )


def batches():
    """The largest rise in the time a row from one mb to the next, on cold ic4096oc4096."""
    layers, turns = timing.cold_layers(4096, 4096, LayerOptions(ig.Team())), timing.shared_rotation()
    times = timing.alternate(
        {mb: timing.call_timer(turns(layers), timing.random_rows(mb, 4096)) for mb in range(1, 65)}, 15
    )
    rise, mb = max((timing.ratio(times[mb + 1], times[mb])[0] * mb / (mb + 1), mb) for mb in range(1, 64))
    print(
        f"  {rise:.3f}, from mb{mb}; us a row:",
        {mb: round(median(times[mb]) / mb) for mb in (1, 2, 4, 5, 6, 8, 16, 32, 64)},
    )


def limits():
    """Cold batches against their limit: the longer of the roofline's read, and their rows at mb256's rate."""
    team = ig.Team()
    probe = Probe(team)
    for _, ic, oc in HEADLINE[::2]:
        layers, rotation = timing.cold_layers(ic, oc, LayerOptions(team)), timing.shared_rotation()
        timers = {
            mb: timing.call_timer(rotation(layers), timing.random_rows(mb, ic)) for mb in (256, *range(5, 33))
        }
        turns = against_roofline(timers, probe, 8)
        reading, a_row = ic * oc / np.array(turns.roofline) / 1e3, np.array(turns.us[256]) / 256
        fractions = {mb: median(np.maximum(reading, mb * a_row) / turns.us[mb]) for mb in range(5, 33)}
        print(f"  ic{ic}oc{oc}:", *(f"{mb}: {fraction:.2f}" for mb, fraction in fractions.items()))


def prompt_experts():
    """256 experts of 7168 x 352 called one by one on their rows of 1024 tokens, over one call of the MoE."""
    team, rng = ig.Team(), np.random.default_rng(0)
    firsts, downs = (
        timing.random_layers(7168, 352, 512, LayerOptions(team)),
        timing.random_layers(352, 7168, 256, LayerOptions(team)),
    )
    moe, x = ig.MoE(experts := list(map(ig.GatedMLP, firsts, firsts, downs))), timing.random_rows(1024, 7168)
    ids = np.stack([rng.permutation(256)[:8] for _ in x])
    own = [x[(ids == index).any(axis=1)] for index in range(256)]

    def apart():
        for expert, rows in zip(experts, own, strict=True):
            expert(rows)

    compare("top 8", looped(apart, 1), looped(lambda: moe(x, ids, np.ones(ids.shape, np.float32)), 1), 6)


def mixtures():
    """A whole token of random models with 32 experts, top 8, against the roofline."""
    team = ig.Team()
    qwen = MODELS["qwen3-30b-a3b"] | {"num_experts": 32, "num_hidden_layers": 6}
    fewer = {"n_routed_experts": 32, "num_hidden_layers": 4, "first_k_dense_replace": 0}
    r1 = rank_config(MODELS["deepseek-r1"] | fewer, 6)
    for name, config in (("Qwen3-30B-A3B's sizes", qwen), ("R1's at 22 heads", r1)):
        net = RandomWeights(LayerOptions(team, "int8+")).decoder(config | {"vocab_size": 1024})
        print(
            f"  {name}, {net.nbytes / 1e9:.2f} GB.",
            token.summary(whole := token.measure(net, Probe(team), 32, 1, None)),
        )
        print(
            "   ",
            *(f"{part}: {share} at {fraction or '-'};" for part, _, share, _, fraction in token.table(whole)),
        )


def four_sequences():
    """A step of four sequences of SmolLM2-360M, over a step of one."""
    for activations in ("int8+", "int8x2"):
        net = ig.Decoder.load("HuggingFaceTB/SmolLM2-360M-Instruct", activations=activations)
        net(list(range(32)), cache := net.new_cache())

        caches = [cache.copy() for _ in range(4)]

        def step(count, net=net, caches=caches):
            net.step([[5]] * count, caches[:count])
            for each in caches:
                each.truncate(32)

        compare(activations, looped(partial(step, 4), 1), looped(partial(step, 1), 1))


def loading():
    """Million weights a second a core, from the page cache into fresh memory."""
    import torch
    from safetensors.torch import save_file

    team = ig.Team(runtime="native")
    for dtype, (oc, ic) in itertools.product(
        (torch.bfloat16, torch.float8_e4m3fn), ((2048, 7168), (7168, 352))
    ):
        count, weight = int(6e8 / oc / ic), torch.randn(oc, ic).to(dtype)
        parts = {"weight": weight} | (
            {"weight_scale_inv": torch.ones(oc // 128, -(-ic // 128))} if weight.itemsize == 1 else {}
        )
        with tempfile.TemporaryDirectory() as folder:
            tensors = {
                f"layer{index}.{name}": part.clone() for index in range(count) for name, part in parts.items()
            }
            save_file(tensors, f"{folder}/model.safetensors")
            Path(folder, "config.json").write_text(
                '{"quantization_config": {"weight_block_size": [128, 128]}}'
            )
            seconds = median(
                timeit.repeat(lambda: list(ig.load(folder, team=team).values()), number=1, repeat=3)
            )
        print(f"  {dtype} of {oc} x {ic}: {count * oc * ic / seconds / len(team.cpus) / 1e6:.0f}")


def module():
    """The headline matrices at mb1 through a converted torch module, against the roofline."""
    import torch

    from intelgemm.torch import quantize

    probe = Probe(ig.Team(runtime="native"))
    for _, ic, oc in HEADLINE[::2]:
        modules = [
            quantize(torch.nn.Linear(ic, oc, bias=False))
            for _ in range(timing.cold_count(ic * oc, ig.Team(1)))
        ]
        timer = timing.warmed(timing.call_timer(modules, torch.randn(1, ic).bfloat16()))

        def turn(timer=timer):
            us = timer()
            sleep(0.03)  # until OpenMP's threads stop spinning, or they would slow the roofline's
            return us

        with torch.inference_mode():
            speed = against_roofline({0: turn}, probe, 8).speed(0, ic * oc)
        print(f"  ic{ic}oc{oc}: {speed.us:.1f} us, {speed.fraction:.3f} of {speed.roofline_gbps:.1f} GB/s")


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
                **blocks.measure(block, 1, LayerOptions(team), probe, 5)
            )
        )


def lookahead():
    """mb1ic352oc1536 without look-ahead, over the same with it."""
    x = timing.random_rows(1, 352)
    sets = [
        timing.cold_layers(352, 1536, LayerOptions(ig.Team(runtime="native", lookahead=on)))
        for on in (False, True)
    ]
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
        firsts, downs = (
            timing.random_layers(2048, 352, 2 * experts, LayerOptions(team)),
            timing.random_layers(352, 2048, experts, LayerOptions(team)),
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
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from c_caller import Caller, rows_of

    with tempfile.TemporaryDirectory() as folder:
        from_c = partial(Caller(Path(folder)).start(), layer.handle, rows_of(x), rows_of(out), times=1000)
    compare("1000 from C, over 1000 from Numba", looped(from_c, 5), compiled)


def beside_torch():
    """mb1ic7168oc704 alternating with a parallel torch operator, over the two apart."""
    import torch

    layers, x = (
        itertools.cycle(timing.cold_layers(7168, 704, LayerOptions(ig.Team()))),
        timing.random_rows(1, 7168),
    )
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
    for each in (
        *(call, int8x2, batches, limits, fused, prompt_experts, mixtures, four_sequences, lookahead),
        *(busy_core, tenfold, numba, loading, beside_torch, module),
    )
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(MEASUREMENTS):
        sys.exit(f"no measurement is called {', '.join(unknown)}; there are {', '.join(MEASUREMENTS)}")
    print(f"{this_cpu()}, {ig.isas()[0]}")
    for name, measurement in MEASUREMENTS.items():
        if name in (sys.argv[1:] or MEASUREMENTS):
            print(f"{name}: {measurement.__doc__}")
            measurement()
