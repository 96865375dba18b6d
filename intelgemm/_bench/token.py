"""Times a decoder's whole token against the roofline, and finds where that time goes."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import NamedTuple

import numpy as np

from intelgemm._base import checks
from intelgemm._bench.probe import Probe, cold_bytes
from intelgemm._bench.records import Token, TokenPart
from intelgemm._bench.speed import against_roofline, overall_note
from intelgemm._engine.decoder import Decoder, runner_of
from intelgemm._graph.cache import Cache
from intelgemm._layers.dtypes import Array

CONTEXT = 32
SECONDS = 10.0
HEADINGS = ["part", "µs", "share", "MB", "fraction"]
MAY_BE_CACHED = "Some of so small a model may stay in the caches."
_OUTSIDE_THE_STEPS = "Python and planning"


class _Run(NamedTuple):
    us: float
    step_us: Array  # of each of the network's steps


def made_up_cache(net: Decoder, context: int) -> Cache:
    """A cache of `context` made-up keys, since a long prompt would take minutes."""
    return runner_of(net).made_up_cache(context)


def checked_context(context: int | None, limit: int) -> int:
    """A context that leaves room for a token within the model's `limit`. None takes the default."""
    most = limit - 1
    if context is None:
        return min(CONTEXT, most)
    return checks.integer("--context", context, 0, most)


def _timed(net: Decoder, call: Callable[[], object]) -> _Run:
    """Times one call of the decoder, and each of its steps."""
    runner = runner_of(net)
    step_ns = np.zeros(len(runner.network.parts), np.int64)
    runner.step_ns = step_ns
    try:
        start = perf_counter()
        call()
        us = (perf_counter() - start) * 1e6
    finally:
        runner.step_ns = None
    return _Run(us, step_ns / 1e3)


def _parts(net: Decoder, run: _Run) -> list[TokenPart]:
    """Sums the steps of each kind. The last part is the time between the steps."""
    us = defaultdict[str, float](float)
    weights = defaultdict[str, int](int)
    for step, step_us in zip(runner_of(net).network.parts, run.step_us.tolist(), strict=True):
        us[step.kind] += step_us
        weights[step.kind] += step.weights
    parts = [TokenPart(part=kind, us=us[kind], bytes=weights[kind]) for kind in us]
    return [*parts, TokenPart(part=_OUTSIDE_THE_STEPS, us=run.us - sum(us.values()), bytes=0)]


def prompt_parts(net: Decoder, context: int, count: int, seconds: float) -> dict[str, float]:
    """The microseconds of each kind of step, for `count` tokens after `context`, in the median run."""
    cache = made_up_cache(net, context)
    tokens = np.random.default_rng(0).integers(net.vocab_size, size=count).tolist()
    runs: list[_Run] = []
    stop = perf_counter() + seconds
    while not runs or perf_counter() < stop:
        runs.append(_timed(net, partial(net, tokens, cache)))
        cache.truncate(context)
    runs.sort(key=lambda run: run.us)
    median_run = runs[(len(runs) - 1) // 2]
    return {part["part"]: part["us"] for part in _parts(net, median_run)}


def measure(net: Decoder, probe: Probe, context: int, mb: int, seconds: float = SECONDS) -> Token:
    """Times a step of `mb` sequences that each have `context` tokens."""
    rng = np.random.default_rng(0)
    caches = [made_up_cache(net, context) for _ in range(mb)]
    runs: list[_Run] = []

    def time_a_step() -> float:
        tokens = rng.integers(net.vocab_size, size=(mb, 1)).tolist()
        runs.append(_timed(net, partial(net.step, tokens, caches)))
        for cache in caches:
            cache.truncate(context)
        return runs[-1].us

    turns = against_roofline({"token": time_a_step}, probe, seconds)
    size = runner_of(net).network.token_bytes
    speed = turns.speed("token", size)
    kept_us = set(turns.us["token"])  # of the runs that the speed is from
    shares = np.mean([run.step_us / run.us for run in runs if run.us in kept_us], axis=0)
    return {
        "context": context,
        "mb": mb,
        "activations": net.activations,
        "bytes": size,
        **speed,  # type: ignore[typeddict-item]  # mypy wants the optional keys too
        "tokens_per_second": mb * 1e6 / speed["us"],
        "cold": size >= cold_bytes(net.team),
        "parts": _parts(net, _Run(speed["us"], shares * speed["us"])),
    }


def summary(token: Token) -> str:
    step = "A whole token" if token["mb"] == 1 else f"A step of {token['mb']} sequences"
    if "layers_run" in token:
        step += " through all the layers"
    text = (
        f"{step} at a context of {token['context']}, with {token['activations']} activations: "
        f"{token['tokens_per_second']:.1f} tokens/s, reading {token['bytes'] / 1e6:.0f} MB of weights at "
        f"{token['gbps']:.1f} GB/s. That is {token['fraction']:.2f} of the roofline{overall_note(token)}, "
        f"with a spread of {token['spread']:.2f}."
    )
    return text if token["cold"] else f"{text} {MAY_BE_CACHED}"


def table(token: Token) -> list[list[str]]:
    """Each part's time, its share of the token, its weights, and their fraction of the roofline."""
    roofline_us_per_byte = token["fraction"] * token["us"] / token["bytes"]
    rows = []
    for part in token["parts"]:
        row = [part["part"], f"{part['us']:.0f}", f"{part['us'] / token['us']:.1%}"]
        if part["bytes"] and part["us"]:
            fraction = part["bytes"] * roofline_us_per_byte / part["us"]
            row += [f"{part['bytes'] / 1e6:.1f}", f"{fraction:.2f}"]
        else:
            row += ["", ""]
        rows.append(row)
    return rows
