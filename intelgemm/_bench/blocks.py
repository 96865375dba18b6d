"""Times a model's blocks on cold random weights."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from itertools import cycle
from statistics import mean
from typing import Any

import numpy as np

from intelgemm._bench import timing
from intelgemm._bench.models import Block, FeedForward, Projection
from intelgemm._bench.probe import Probe, cold_bytes
from intelgemm._bench.speed import against_roofline
from intelgemm._layers.fused import GatedMLP, MoE, MultiLinear
from intelgemm._layers.options import LayerOptions
from intelgemm._layers.team import Team, planner_of, workers_of

SECONDS_EACH = 4.0
_ROUTINGS = 512
_Calls = tuple[Iterator[Callable[..., Any]], int]  # endless calls, and the weights that one reads


def _mlps(hidden: int, width: int, count: int, options: LayerOptions) -> list[GatedMLP]:
    firsts = timing.random_layers(hidden, width, 2 * count, options)
    downs = timing.random_layers(width, hidden, count, options)
    return [GatedMLP(next(firsts), next(firsts), down) for down in downs]


def _stored_bytes(block: Block) -> int:
    if isinstance(block, Projection):
        return block.ic * sum(block.ocs)
    return 3 * block.hidden * block.width * max(block.experts, 1)


def _routed(moe: MoE, ids: Any, weights: Any) -> Callable[[Any], Any]:
    return lambda x: moe(x, ids, weights)


def _mixtures(block: FeedForward, mb: int, copies: int, options: LayerOptions) -> _Calls:
    sets = [_mlps(block.hidden, block.width, block.experts, options) for _ in range(copies)]
    if shared_bytes := 3 * block.hidden * block.shared_width:
        # A shared expert's turn comes round only after enough else has been read to evict it.
        count = timing.cold_count(shared_bytes + 3 * block.hidden * block.width * block.top_k, options.team)
        shared = _mlps(block.hidden, block.shared_width, max(count, len(sets)), options)
        mixtures = [MoE(experts, one) for experts, one in zip(cycle(sets), shared)]
    else:
        mixtures = [MoE(experts) for experts in sets]
    rng = np.random.default_rng(0)
    # Each row deals from a shuffled deck, so that no expert comes back while it is still cached.
    decks = np.stack([rng.permutation(block.experts) for _ in range(mb)])
    weights, routings = np.full((mb, block.top_k), 1 / block.top_k, np.float32), []
    for turn in range(max(_ROUTINGS // len(mixtures), 1) * len(mixtures)):
        start = turn // len(sets) * block.top_k
        routings.append(decks.take(range(start, start + block.top_k), axis=1, mode="wrap"))
    calls = [_routed(moe, ids, weights) for moe, ids in zip(cycle(mixtures), routings)]
    read = mean(len(np.unique(ids)) for ids in routings) * 3 * block.hidden * block.width + shared_bytes
    return cycle(calls), round(read)


def _cold_calls(block: Block, mb: int, options: LayerOptions) -> _Calls:
    size = _stored_bytes(block)
    count = timing.cold_count(timing.weight_bytes(size, 1, options.precision), options.team)
    if isinstance(block, Projection):
        parts = [timing.random_layers(block.ic, oc, count, options) for oc in block.ocs]
        return cycle([MultiLinear(layers) for layers in zip(*parts, strict=True)]), size
    if block.experts:
        return _mixtures(block, mb, count, options)
    return cycle(_mlps(block.hidden, block.width, count, options)), size


def require_room(blocks: list[Block], team: Team) -> None:
    largest = max(size * timing.cold_count(size, team) for size in map(_stored_bytes, blocks))
    workers_of(team).require_room(largest + 2 * cold_bytes(team), "the largest block and the buffers")


def describe(block: Block) -> str:
    if isinstance(block, Projection):
        return f"ic{block.ic}oc{'+'.join(map(str, block.ocs))}"
    mixture = f"{block.top_k} of {block.experts} " if block.experts else ""
    shared = f" + {block.hidden}x{block.shared_width}" if block.shared_width else ""
    return f"{mixture}{block.hidden}x{block.width}{shared}"


def measure(block: Block, mb: int, options: LayerOptions, probe: Probe, seconds: float) -> dict[str, Any]:
    team, activations, precision = options.team, options.activations, options.precision
    calls, weights = _cold_calls(block, mb, options)
    size = timing.weight_bytes(weights, 1, precision)
    ic = block.ic if isinstance(block, Projection) else block.hidden
    timer = timing.call_timer(calls, timing.random_rows(mb, ic))
    speed = against_roofline({block: timer}, probe, seconds).speed(block, size)
    family = planner_of(team).table(ic, weights // ic, activations, precision.form).plan(mb).isa
    names = {"block": block.name, "shape": describe(block), "mb": mb, "layers": block.layers, "bytes": size}
    return names | {"isa": family, "threads": len(team.cpus)} | asdict(speed)
