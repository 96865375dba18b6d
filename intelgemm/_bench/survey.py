"""All the measurements of the roofline report, as plain data."""

from dataclasses import asdict, replace
from datetime import datetime, timezone
from functools import partial
from statistics import median
from typing import Any

from intelgemm import _core
from intelgemm._base.progress import Progress
from intelgemm._bench import baseline, bench, speed, timing
from intelgemm._bench.facts import facts
from intelgemm._bench.probe import Probe
from intelgemm._bench.projection import projection
from intelgemm._bench.shapes import Shape
from intelgemm._layers.layer import weight_bytes
from intelgemm._layers.linear import Linear
from intelgemm._layers.options import LayerOptions
from intelgemm._layers.team import Team, workers_of
from intelgemm._planning.precision import Precision

COPIES = 4  # of the cold weights: ours, and three in the baseline's process
_BATCHES = [1 << power for power in range(9)]
_TRACED_CALLS = 41


def _thread_counts(team: Team) -> list[int]:
    size = len(team.cpus)
    counts = 1, 2, 4, max(size // 4, 8), size // 2, size * 3 // 4, size
    return sorted({min(count, size) for count in counts} - {0})


def steps(shapes: list[Shape], team: Team) -> int:
    return 2 * len(shapes) + len(list(bench.by_matrix(shapes))) + len(_thread_counts(team)) + 1


def _ladder(shape: Shape, layers: list[Linear], theirs: Any, probe: Probe, seconds: float) -> dict[str, Any]:
    executor, knobs = workers_of(layers[0].team).executor, layers[0].plan(shape.mb)._knobs
    turns, x = timing.shared_rotation(), timing.random_rows(shape.mb, shape.ic)

    def ours(variant: list[Linear], lookahead: bool) -> timing.Timer:
        timer = timing.warmed(timing.call_timer(turns(variant), x))

        def turn() -> float:
            executor.set_lookahead(lookahead)
            return timer()

        return turn

    timers = {variant: theirs(variant, shape.mb) for variant in baseline.VARIANTS}
    # More streams than the steps before have count as prefetching.
    unprefetched = replace(knobs, hint="none", panels=min(knobs.panels, 4), fold=min(knobs.fold, 4))
    timers["single dispatch"] = ours(timing.with_knobs(layers, unprefetched), False)
    timers["prefetch"] = ours(timing.with_knobs(layers, knobs), False)
    timers["look-ahead"] = ours(layers, True)
    timed = speed.against_roofline(timers, probe, seconds)
    ours_bytes = weight_bytes(layers[0]._matrices)
    sizes = dict.fromkeys(baseline.VARIANTS, shape.ic * shape.oc)
    return {name: timed.speed(name, sizes.get(name, ours_bytes)) for name in timers}


def _timeline(shape: Shape, layers: list[Linear]) -> dict[str, Any]:
    """The call of median length, in microseconds from its start."""
    executor, x = workers_of(layers[0].team).executor, timing.random_rows(shape.mb, shape.ic)
    executor.trace(True)
    for index in range(_TRACED_CALLS):
        layers[index % len(layers)](x)
    events = executor.trace(False)
    calls = sorted((end - start, start, end) for seat, _, start, end, *_ in events if seat < 0)
    _, start, end = calls[_TRACED_CALLS // 2]
    spans = []
    for seat, activity, begin, stop, *_ in events:
        if seat >= 0 and start <= begin < end:
            times = {"start": (begin - start) / 1e3, "end": (stop - start) / 1e3}
            spans.append({"thread": seat, "activity": _core.ACTIVITIES[activity], **times})
    return {"us": (end - start) / 1e3, "spans": spans}


def _batches(layers: list[Linear], seconds: float) -> list[dict[str, Any]]:
    turns, ic, oc = timing.shared_rotation(), layers[0].ic, layers[0].oc
    timers = {mb: timing.call_timer(turns(layers), timing.random_rows(mb, ic)) for mb in _BATCHES}
    times = timing.alternate(timers, seconds).items()
    return [{"mb": mb, "ic": ic, "oc": oc, "gops": 2 * mb * ic * oc / median(us) / 1e3} for mb, us in times]


def _peak_gops(team: Team, seconds: float) -> float:
    """The best rate of our kernels with everything in cache."""
    ic, oc = 2048, timing.oc_within_l2(2048, team)
    layers = list(timing.random_layers(ic, oc, 1, LayerOptions(team)))
    larger = list(
        timing.random_layers(ic, 8 * oc, 1, LayerOptions(team))
    )  # on which quantizing counts for less
    cases = [(4, layers), (6, layers), (32, layers), (30, larger), (96, larger)]
    timers = {(mb, own[0].oc): timing.call_timer(own, timing.random_rows(mb, ic)) for mb, own in cases}
    times = timing.alternate(timers, seconds)
    return max(2 * mb * ic * width / min(us) / 1e3 for (mb, width), us in times.items())


def _scaling(shape: Shape, team: Team, seconds: float, precision: Precision) -> dict[str, Any]:
    size = timing.weight_bytes(shape.ic, shape.oc, precision)
    probe, layers = (
        Probe(team),
        timing.cold_layers(shape.ic, shape.oc, LayerOptions(team, precision=precision)),
    )
    ours = timing.call_timer(layers, timing.random_rows(shape.mb, shape.ic))
    timers: dict[Any, timing.Timer] = {("ours", None): lambda: size / ours() / 1e3}
    for read in probe.finalists[:2]:  # ranked a moment ago
        timers["streaming", read] = partial(probe.gbps, read)
        timers["burst", read] = partial(probe.gbps, read, size, max(probe.slice_bytes // size, 1))
    gbps = {key: median(values) for key, values in timing.alternate(timers, seconds).items()}
    names = "streaming", "burst", "ours"
    best = {name: max(value for (own, _), value in gbps.items() if own == name) for name in names}
    return {"threads": len(team.cpus), **best}


def survey(shapes: list[Shape], options: LayerOptions, step: Progress, seconds: float) -> dict[str, Any]:
    team, precision = options.team, options.precision
    machine, rows = facts(team), bench.bench(shapes, options, step, seconds)
    results, batches = dict(zip(shapes, rows, strict=True)), []
    step("the arithmetic's peak")
    probe, peak = Probe(team), _peak_gops(team, seconds / 4)
    for ic, oc, own in bench.by_matrix(shapes):
        layers = timing.cold_layers(ic, oc, options)
        with baseline.process(ic, oc, team) as theirs:
            for shape in own:
                step(f"the ladder of {shape}")
                ladder = _ladder(shape, layers, theirs, probe, seconds)
                results[shape] |= {
                    "ladder": [{"step": name, **asdict(rung)} for name, rung in ladder.items()],
                    "timeline": _timeline(shape, layers),
                    "placement": {str(node): size for node, size in layers[0].placement().items()},
                }
        step(f"batches of ic{ic}oc{oc}")
        batches += _batches(layers, seconds / 4)
        layers.clear()
    del probe
    smallest, scaling = min(shapes, key=lambda shape: (shape.ic * shape.oc, shape.mb)), []
    for threads in _thread_counts(team):
        step(f"{threads} threads")
        with timing.caller_on(part := Team(cpus=team.cpus[:threads], runtime="native")):
            scaling.append(_scaling(smallest, part, seconds / 4, precision))
    return {
        "date": datetime.now(timezone.utc).isoformat(timespec="minutes"),
        "machine": machine,
        "team_nodes": [node.number for node in workers_of(team).seating.nodes],
        "baseline_isa": baseline.family(),
        "peak_gops": max(peak, *(point["gops"] for point in batches)),  # a shared host drifts
        "results": list(results.values()),
        "batches": batches,
        "scaling": {"shape": str(smallest), "points": scaling},
        "projection": projection(shapes),
    }
