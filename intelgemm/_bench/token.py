"""Times a decoder's whole token against the roofline, and finds where that time goes."""

from collections import Counter, defaultdict
from dataclasses import asdict
from time import perf_counter
from typing import Any

import numpy as np

from intelgemm._base import checks
from intelgemm._bench.probe import Probe, cold_bytes
from intelgemm._bench.speed import against_roofline, overall_note
from intelgemm._engine.decoder import Decoder, runner_of
from intelgemm._graph.cache import Cache

CONTEXT, SECONDS = 32, 10.0
_OUTSIDE_THE_STEPS = "Python and planning"


def made_up_cache(net: Decoder, context: int) -> Cache:
    """With made-up keys, since a long prompt would take minutes."""
    return runner_of(net).made_up_cache(context)


def checked_context(context: int | None, limit: int) -> int:
    most = limit - 1
    return checks.integer("--context", min(CONTEXT, most) if context is None else context, 0, most)


def prompt_parts(net: Decoder, context: int, count: int, seconds: float) -> dict[str, float]:
    """The microseconds of each kind of step, for `count` tokens after `context`. It is the median run."""
    cache, runs = made_up_cache(net, context), list[dict[str, float]]()
    tokens = np.random.default_rng(0).integers(net.vocab_size, size=count).tolist()
    stop = perf_counter() + seconds
    while not runs or perf_counter() < stop:
        runner_of(net).step_ns = ns = np.zeros(len(runner_of(net).network.parts), np.int64)
        start = perf_counter()
        net(tokens, cache)
        total, us = (perf_counter() - start) * 1e6, defaultdict[str, float](float)
        for part, own in zip(runner_of(net).network.parts, ns.tolist(), strict=True):
            us[part.kind] += own / 1e3
        us[_OUTSIDE_THE_STEPS] = total - sum(us.values())
        runs.append(us)
        cache.truncate(context)
    runner_of(net).step_ns = None
    return sorted(runs, key=lambda us: sum(us.values()))[(len(runs) - 1) // 2]


def measure(net: Decoder, probe: Probe, context: int | None, mb: int, seconds: Any) -> dict[str, Any]:
    """One step of `mb` sequences that each have `context` tokens. Only the weights' bytes count."""
    context = checked_context(context, net.context)
    network, rng = runner_of(net).network, np.random.default_rng(0)
    caches = [made_up_cache(net, context) for _ in range(mb)]
    ns = np.zeros(len(network.parts), np.int64)
    by_turn: list[tuple[float, Any]] = []

    def turn() -> float:
        tokens = rng.integers(net.vocab_size, size=(mb, 1)).tolist()
        ns[:] = 0
        start = perf_counter()
        net.step(tokens, caches)
        by_turn.append(((perf_counter() - start) * 1e6, ns / 1e3))
        for cache in caches:
            cache.truncate(context)
        return by_turn[-1][0]

    runner_of(net).step_ns = ns
    turns = against_roofline({"token": turn}, probe, seconds or SECONDS)
    runner_of(net).step_ns = None
    speed, kept = turns.speed("token", network.token_bytes), set(turns.us["token"])
    shares = np.mean([steps / total for total, steps in by_turn if total in kept], axis=0)
    us, weights = Counter[str](), Counter[str]()
    for part, share in zip(network.parts, shares.tolist(), strict=True):
        us[part.kind] += share * speed.us
        weights[part.kind] += part.weights
    parts = [{"part": kind, "us": us[kind], "bytes": weights[kind]} for kind in us]
    parts.append({"part": _OUTSIDE_THE_STEPS, "us": speed.us - us.total(), "bytes": 0})
    token = {"context": context, "mb": mb, "activations": net.activations, "bytes": network.token_bytes}
    token |= asdict(speed) | {"tokens_per_second": mb * 1e6 / speed.us}
    return token | {"cold": network.token_bytes >= cold_bytes(net.team), "parts": parts}


def summary(token: dict[str, Any]) -> str:
    step = "A whole token" if token["mb"] == 1 else f"A step of {token['mb']} sequences"
    step += " through all the layers" if "modelled" in token else ""
    return (
        f"{step} at a context of {token['context']}, with {token['activations']} activations: "
        f"{token['tokens_per_second']:.1f} tokens/s, reading {token['bytes'] / 1e6:.0f} MB of weights at "
        f"{token['gbps']:.1f} GB/s. That is {token['fraction']:.2f} of the roofline{overall_note(token)}, "
        f"with a spread of {token['spread']:.2f}."
        + ("" if token["cold"] else " Some of so small a model may stay in the caches.")
    )


HEADINGS = ["part", "µs", "share", "MB", "fraction"]


def table(token: dict[str, Any]) -> list[list[str]]:
    """Each part's time, its share of the token, its weights, and their fraction of the roofline."""
    speed = token["fraction"] * token["us"] / token["bytes"]
    rows = []
    for part in token["parts"]:
        us, size = part["us"], part["bytes"]
        weights = [f"{size / 1e6:.1f}", f"{size / us * speed:.2f}"] if size and us else ["", ""]
        rows.append([part["part"], f"{us:.0f}", f"{us / token['us']:.1%}", *weights])
    return rows
