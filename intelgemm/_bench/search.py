"""Looks for knobs that beat the planner's on one shape, a few related knobs at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import sqrt

from intelgemm._base import checks
from intelgemm._bench import bench, timing
from intelgemm._bench.shapes import Shape
from intelgemm._layers.linear import Linear, plans_of
from intelgemm._layers.options import LayerOptions
from intelgemm._planning import planner
from intelgemm._planning.costs import Machine
from intelgemm._planning.plan import Knobs
from intelgemm._planning.streaming import SHORTEST_FOLDED_IC, Streaming

_SMALLEST_WIN = 0.02
_SECONDS_EACH = 0.08
# Ways to stream, as panels and fold.
_FOLDED = [*product((1, 2, 4), (2, 4)), *product((1, 4), (8, 12, 16)), (1, 1), (8, 12), (16, 12)]
_UNFOLDED = [(panels, 1) for panels in (1, 2, 4, 8, 12, 16)]


@dataclass(frozen=True)
class Outcome:
    planned: Knobs
    best: Knobs  # the same, unless others beat the noise
    speedup: float


def beats_noise(standing: Sequence[float], challenger: Sequence[float]) -> bool:
    """Whether the challenger's times are shorter by more than chance explains."""
    speedup = timing.ratio(standing, challenger)
    # The standard error of a median is about 0.93 interquartile ranges over the root of the count.
    standard_error = 0.93 * speedup.spread / sqrt(len(standing))
    return speedup.median - 1 > max(_SMALLEST_WIN, 3 * standard_error)


class _Neighbours:
    """For one shape, the knobs that differ from given ones in one respect."""

    def __init__(self, machine: Machine, layer: Linear, mb: int) -> None:
        self._machine = machine
        self._ic = layer.ic
        planes = checks.PLANES[layer.activations]
        self._problem = planner.bound_for(mb), planes, layer.ic, layer.oc, plans_of(layer).form

    def planned(self) -> Knobs:
        return planner.choose(self._machine, *self._problem)[0]

    def families(self, knobs: Knobs) -> Iterator[Knobs]:
        for isa in self._machine.isas:
            yield planner.choose(replace(self._machine, isas=(isa,)), *self._problem)[0]

    def splits(self, knobs: Knobs) -> Iterator[Knobs]:
        streaming = {name: getattr(knobs, name) for name in Streaming._fields}
        for other in planner.candidates(replace(self._machine, isas=(knobs.isa,)), *self._problem):
            if other.threads * 2 >= knobs.threads:
                yield replace(other, **streaming)
        for chunks in (1, 3, 6):
            yield replace(knobs, chunks=chunks)

    def streams(self, knobs: Knobs) -> Iterator[Knobs]:
        if knobs.depth:
            for panels, depth in product((2, 4), (256, 512, 1024, 4096)):
                yield replace(knobs, panels=panels, depth=depth)
        else:
            for panels, fold in _FOLDED if self._ic >= SHORTEST_FOLDED_IC else _UNFOLDED:
                yield replace(knobs, panels=panels, fold=fold)

    def prefetches(self, knobs: Knobs) -> Iterator[Knobs]:
        yield replace(knobs, hint="none")
        distances = [knobs.distance] if knobs.depth else [512, 1024, 2048, 4096]
        for hint, distance in product(("l1", "l2", "nta", "both"), distances):
            yield replace(knobs, hint=hint, distance=distance)


def search(machine: Machine, layers: list[Linear], mb: int, pace: float = 1.0) -> Outcome:
    """Races knobs on the layers, which have one shape. `pace` scales the time that it takes."""
    rotation = timing.Rotation()
    x = timing.random_rows(mb, layers[0].ic)

    def race(entrants: list[Knobs], seconds_each: float) -> dict[Knobs, list[float]]:
        variants = {knobs: timing.with_knobs(layers, knobs, layers[0].activations) for knobs in entrants}
        timers = {knobs: rotation.timer(variant, x) for knobs, variant in variants.items()}
        return timing.alternate(timers, pace * seconds_each * len(timers))

    neighbours = _Neighbours(machine, layers[0], mb)
    planned = neighbours.planned()
    best = planned
    for near in (neighbours.families, neighbours.splits, neighbours.streams, neighbours.prefetches):
        times = race([best, *near(best)], _SECONDS_EACH)
        speedups = {knobs: timing.ratio(times[best], us).median for knobs, us in times.items()}
        challenger = max(speedups, key=speedups.__getitem__)
        if challenger != best:  # the best of many is partly luck, so it must win a second race
            times = race([best, challenger], 4 * _SECONDS_EACH)
            if beats_noise(times[best], times[challenger]):
                best = challenger
    times = race([planned, best], 8 * _SECONDS_EACH)
    if beats_noise(times[planned], times[best]):
        return Outcome(planned, best, speedup=timing.ratio(times[planned], times[best]).median)
    return Outcome(planned, planned, speedup=1.0)


def time_together(chosen: dict[Shape, Knobs], options: LayerOptions, pace: float = 1.0) -> dict[Shape, float]:
    """Microseconds for each shape, in turns, so that all of them see the host in the same state."""
    times: dict[Shape, float] = {}
    for group in bench.groups(list(chosen), options.team):
        timers = {}
        for ic, oc, shapes in bench.by_matrix(sorted(group, key=lambda shape: shape.matrix)):
            layers = timing.cold_layers(ic, oc, options)
            rotation = timing.Rotation()
            for shape in shapes:
                variant = timing.with_knobs(layers, chosen[shape], options.activations)
                timers[shape] = rotation.timer(variant, timing.random_rows(shape.mb, ic))
        times |= timing.medians(timers, pace * len(timers))
    return times
