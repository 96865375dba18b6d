"""All the measurements of the roofline report."""

from collections.abc import Hashable
from dataclasses import replace
from datetime import datetime, timezone
from functools import partial

from intelgemm import _core
from intelgemm._base.progress import Progress
from intelgemm._bench import baseline, bench, speed, timing
from intelgemm._bench.facts import facts
from intelgemm._bench.probe import Probe
from intelgemm._bench.report import data
from intelgemm._bench.shapes import Shape
from intelgemm._layers.layer import matrices_of, weight_bytes
from intelgemm._layers.linear import Linear, plans_of
from intelgemm._layers.options import LayerOptions
from intelgemm._layers.team import Team, workers_of

COPIES = 4  # of the cold weights: ours, and three in the baseline's process
_BATCH_SIZES = [1, 2, 4, 8, 16, 32, 64, 128, 256]
_TRACED_CALLS = 41


def thread_counts(team: Team) -> list[int]:
    size = len(team.cpus)
    counts = 1, 2, 4, max(size // 4, 8), size // 2, size * 3 // 4, size
    return sorted({min(count, size) for count in counts} - {0})


def steps(shapes: list[Shape], team: Team) -> int:
    """How many steps `survey` shows on its progress bar."""
    return 2 * len(shapes) + len(bench.by_matrix(shapes)) + len(thread_counts(team)) + 1


def _ladder(
    shape: Shape, layers: list[Linear], baseline_timer: baseline.TimerMaker, probe: Probe, seconds: float
) -> list[data.Rung]:
    """The speed after each of the changes that lead from the usual kernel to ours."""
    executor = workers_of(layers[0].team).executor
    rotation = timing.Rotation()
    x = timing.random_rows(shape.mb, shape.ic)

    def our_timer(variant: list[Linear], lookahead: bool) -> timing.Timer:
        timer = timing.warmed(rotation.timer(variant, x))

        def turn() -> float:
            executor.set_lookahead(lookahead)
            return timer()

        return turn

    knobs = timing.knobs_for(plans_of(layers[0]), shape.mb)
    # More streams than the rungs before have count as prefetching.
    unprefetched = replace(knobs, hint="none", panels=min(knobs.panels, 4), fold=min(knobs.fold, 4))
    timers = {variant: baseline_timer(variant, shape.mb) for variant in baseline.VARIANTS}
    timers["single dispatch"] = our_timer(timing.with_knobs(layers, unprefetched), lookahead=False)
    timers["prefetch"] = our_timer(timing.with_knobs(layers, knobs), lookahead=False)
    timers["look-ahead"] = our_timer(layers, lookahead=True)
    turns = speed.against_roofline(timers, probe, seconds)
    rungs: list[data.Rung] = []
    for name in timers:
        size = shape.ic * shape.oc if name in baseline.VARIANTS else weight_bytes(matrices_of(layers[0]))
        rungs.append({"step": name, **turns.speed(name, size)})
    return rungs


def _timeline(shape: Shape, layers: list[Linear]) -> data.Timeline:
    """What each thread did in the call of median length."""
    executor = workers_of(layers[0].team).executor
    x = timing.random_rows(shape.mb, shape.ic)
    executor.trace(True)
    for index in range(_TRACED_CALLS):
        layers[index % len(layers)](x)
    events = executor.trace(False)
    calls = [(start, end) for seat, _, start, end, *_ in events if seat < 0]  # a whole call has no seat
    calls.sort(key=lambda call: call[1] - call[0])
    call_start, call_end = calls[_TRACED_CALLS // 2]
    spans = [
        data.Span(
            thread=seat,
            activity=_core.ACTIVITIES[activity],
            start=(start - call_start) / 1e3,
            end=(end - call_start) / 1e3,
        )
        for seat, activity, start, end, *_ in events
        if seat >= 0 and call_start <= start < call_end
    ]
    return data.Timeline(us=(call_end - call_start) / 1e3, spans=spans)


def _batches(layers: list[Linear], seconds: float) -> list[data.Batch]:
    ic = layers[0].ic
    oc = layers[0].oc
    rotation = timing.Rotation()
    timers = {mb: rotation.timer(layers, timing.random_rows(mb, ic)) for mb in _BATCH_SIZES}
    times = timing.medians(timers, seconds)
    return [data.Batch(mb=mb, ic=ic, oc=oc, gops=Shape(mb, ic, oc).gops(us)) for mb, us in times.items()]


def _peak_gops(team: Team, seconds: float) -> float:
    """The best rate of our kernels with everything in cache."""
    ic = 2048
    narrow = timing.oc_within_l2(ic, team)
    wide = 8 * narrow  # on which quantizing counts for less
    timers = {}
    for oc, batch_sizes in {narrow: (4, 6, 32), wide: (30, 96)}.items():
        layers = list(timing.random_layers(ic, oc, 1, LayerOptions(team)))
        for mb in batch_sizes:
            timers[Shape(mb, ic, oc)] = timing.call_timer(layers, timing.random_rows(mb, ic))
    return max(shape.gops(min(us)) for shape, us in timing.alternate(timers, seconds).items())


def _scaling_point(shape: Shape, options: LayerOptions, seconds: float) -> data.ScalingPoint:
    size = timing.weight_bytes(shape.ic, shape.oc, options.precision)
    probe = Probe(options.team)
    reads = probe.finalists[:2]  # ranked a moment ago
    layers = timing.cold_layers(shape.ic, shape.oc, options)
    our_us = timing.call_timer(layers, timing.random_rows(shape.mb, shape.ic))
    meters: dict[Hashable, timing.Timer] = {"ours": lambda: size / our_us() / 1e3}
    for read in reads:
        meters["streaming", read] = partial(probe.gbps, read)
        meters["burst", read] = partial(probe.gbps, read, size, calls=max(probe.slice_bytes // size, 1))
    gbps = timing.medians(meters, seconds)
    return data.ScalingPoint(
        threads=len(options.team.cpus),
        streaming=max(gbps["streaming", read] for read in reads),
        burst=max(gbps["burst", read] for read in reads),
        ours=gbps["ours"],
    )


def _scaling(shape: Shape, options: LayerOptions, step: Progress, seconds: float) -> data.Scaling:
    """The bandwidth of more and more of the team's threads."""
    points = []
    for threads in thread_counts(options.team):
        step(f"{threads} threads")
        team = Team(cpus=options.team.cpus[:threads], runtime="native")
        with timing.caller_on(team):
            points.append(_scaling_point(shape, replace(options, given_team=team), seconds))
    return data.Scaling(shape=str(shape), points=points)


def _results_and_batches(
    shapes: list[Shape], options: LayerOptions, step: Progress, seconds: float
) -> tuple[list[data.Result], list[data.Batch]]:
    speeds = dict(zip(shapes, bench.bench(shapes, options, step, seconds), strict=True))
    probe = Probe(options.team)
    results: list[data.Result] = []
    batches = []
    for ic, oc, same_matrix in bench.by_matrix(shapes):
        layers = timing.cold_layers(ic, oc, options)
        with baseline.process(ic, oc, options.team) as baseline_timer:
            for shape in same_matrix:
                step(f"the ladder of {shape}")
                result: data.Result = {
                    **speeds[shape],
                    "ladder": _ladder(shape, layers, baseline_timer, probe, seconds),
                    "timeline": _timeline(shape, layers),
                    "placement": {str(node): size for node, size in layers[0].placement().items()},
                }
                results.append(result)
        step(f"batches of ic{ic}oc{oc}")
        batches += _batches(layers, seconds / 4)
        layers.clear()  # before the next matrix's are made
    return results, batches


def survey(shapes: list[Shape], options: LayerOptions, step: Progress, seconds: float) -> data.Report:
    team = options.team
    machine = facts(team)
    results, batches = _results_and_batches(shapes, options, step, seconds)
    step("the arithmetic's peak")
    # A shared host drifts, so a cold batch may have been faster.
    peak_gops = max(_peak_gops(team, seconds / 4), *(batch["gops"] for batch in batches))
    smallest = min(shapes, key=lambda shape: (shape.ic * shape.oc, shape.mb))
    scaling = _scaling(smallest, options, step, seconds / 4)
    return data.Report(
        format=data.FORMAT,
        version=data.VERSION,
        label="",
        date=datetime.now(timezone.utc).isoformat(timespec="minutes"),
        machine=machine,
        team_nodes=[node.number for node in workers_of(team).seating.nodes],
        baseline_isa=baseline.family(),
        peak_gops=peak_gops,
        results=results,
        batches=batches,
        scaling=scaling,
    )
