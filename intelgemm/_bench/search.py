"""Looks for knobs that beat the planner's on one shape, a few related knobs at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from statistics import median

from intelgemm._base import checks
from intelgemm._bench import bench, timing
from intelgemm._bench.shapes import Shape
from intelgemm._layers.linear import Linear
from intelgemm._layers.options import LayerOptions
from intelgemm._planning import planner
from intelgemm._planning.costs import Machine
from intelgemm._planning.plan import Form, Knobs
from intelgemm._planning.streaming import SHORTEST_FOLDED_IC, Streaming

_Near = Callable[[Knobs], Iterator[Knobs]]
_SMALLEST_WIN = 0.02
_SECONDS_EACH = 0.08
# Panels and fold.
_FOLDED = [*product((1, 2, 4), (2, 4)), *product((1, 4), (8, 12, 16)), (1, 1), (8, 12), (16, 12)]


@dataclass(frozen=True)
class Outcome:
    planned: Knobs
    best: Knobs  # the same, unless others beat the noise
    speedup: float


def beats_noise(standing: Sequence[float], challenger: Sequence[float]) -> bool:
    speedup, spread = timing.ratio(standing, challenger)
    # The standard error of a median is about 0.93 interquartile ranges over the root of the count.
    return bool(speedup - 1 > max(_SMALLEST_WIN, 3 * 0.93 * spread / len(standing) ** 0.5))


def _neighbours(machine: Machine, mb: int, planes: int, ic: int, oc: int, form: Form) -> list[_Near]:
    def families(knobs: Knobs) -> Iterator[Knobs]:
        for isa in machine.isas:
            yield planner.choose(replace(machine, isas=(isa,)), mb, planes, ic, oc, form)[0]

    def splits(knobs: Knobs) -> Iterator[Knobs]:
        for other in planner.candidates(replace(machine, isas=(knobs.isa,)), mb, planes, ic, oc, form):
            if other.threads * 2 >= knobs.threads:
                yield replace(other, **{name: getattr(knobs, name) for name in Streaming._fields})
        yield from (replace(knobs, chunks=chunks) for chunks in (1, 3, 6))

    def streams(knobs: Knobs) -> Iterator[Knobs]:
        if knobs.depth:
            for panels, depth in product((2, 4), (256, 512, 1024, 4096)):
                yield replace(knobs, panels=panels, depth=depth)
        else:
            orders = _FOLDED if ic >= SHORTEST_FOLDED_IC else [(panels, 1) for panels in (1, 2, 4, 8, 12, 16)]
            yield from (replace(knobs, panels=panels, fold=fold) for panels, fold in orders)

    def prefetches(knobs: Knobs) -> Iterator[Knobs]:
        yield replace(knobs, hint="none")
        distances = [knobs.distance] if knobs.depth else [512, 1024, 2048, 4096]
        for hint, distance in product(("l1", "l2", "nta", "both"), distances):
            yield replace(knobs, hint=hint, distance=distance)

    return [families, splits, streams, prefetches]


def search(machine: Machine, layers: list[Linear], mb: int, pace: float = 1.0) -> Outcome:
    """`pace` scales the time that it takes."""
    activations, form = layers[0].activations, layers[0]._plans.form
    shape = planner.bound_for(mb), checks.PLANES[activations], layers[0].ic, layers[0].oc, form
    turns, x = timing.shared_rotation(), timing.random_rows(mb, layers[0].ic)

    def race(entrants: list[Knobs], seconds_each: float) -> dict[Knobs, list[float]]:
        variants = {knobs: timing.with_knobs(layers, knobs, activations) for knobs in entrants}
        timers = {knobs: timing.call_timer(turns(own), x) for knobs, own in variants.items()}
        return timing.alternate(timers, pace * seconds_each * len(timers))

    best = planned = planner.choose(machine, *shape)[0]
    for neighbours in _neighbours(machine, *shape):
        times = race([best, *neighbours(best)], _SECONDS_EACH)
        speedups = {knobs: timing.ratio(times[best], own)[0] for knobs, own in times.items()}
        challenger = max(speedups, key=speedups.__getitem__)
        if challenger != best:  # the best of many is partly luck, so it must win a second race
            times = race([best, challenger], 4 * _SECONDS_EACH)
            best = challenger if beats_noise(times[best], times[challenger]) else best
    times = race([planned, best], 8 * _SECONDS_EACH)
    if beats_noise(times[planned], times[best]):
        return Outcome(planned, best, timing.ratio(times[planned], times[best])[0])
    return Outcome(planned, planned, 1.0)


def time_together(chosen: dict[Shape, Knobs], options: LayerOptions, pace: float = 1.0) -> dict[Shape, float]:
    """Microseconds for each shape, in turns, so that all of them see the host in the same state."""
    times: dict[Shape, float] = {}
    for group in bench.groups(list(chosen), options.team):
        timers = {}
        for ic, oc, own in bench.by_matrix(sorted(group, key=lambda shape: shape[1:])):
            layers, turns = timing.cold_layers(ic, oc, options), timing.shared_rotation()
            for shape in own:
                variant = timing.with_knobs(layers, chosen[shape], options.activations)
                timers[shape] = timing.call_timer(turns(variant), timing.random_rows(shape.mb, ic))
        times |= {shape: median(us) for shape, us in timing.alternate(timers, pace * len(timers)).items()}
    return times
