"""The bandwidth benchmark: layers called from Python on cold weights, beside the roofline."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from itertools import groupby
from statistics import median
from typing import Any

from intelgemm._base.progress import Progress
from intelgemm._bench import baseline, speed, timing
from intelgemm._bench.probe import Probe, cold_bytes
from intelgemm._bench.shapes import Shape
from intelgemm._layers.layer import weight_bytes
from intelgemm._layers.linear import Linear
from intelgemm._layers.options import LayerOptions
from intelgemm._layers.team import Team, workers_of

Rows = list[dict[str, Any]]

SECONDS_PER_SHAPE = 9.0
_SHAPES_TOGETHER = 8  # with more, a turn would be too far from the roofline's
_MATRICES_TOGETHER = 4


def require_room(shapes: Sequence[Shape], team: Team, copies: int = 1) -> None:
    """Fails now, and not halfway through."""
    for mb, ic, oc in shapes:
        size = (copies * timing.cold_count(ic * oc, team) + 1) * ic * oc + 8 * mb * (ic + oc)
        workers_of(team).require_room(size + cold_bytes(team), "the benchmark's weights and buffers")


def by_matrix(shapes: Sequence[Shape]) -> Iterator[tuple[int, int, list[Shape]]]:
    """Neighbours that differ only in mb share their weights."""
    return ((ic, oc, list(own)) for (ic, oc), own in groupby(shapes, lambda shape: (shape.ic, shape.oc)))


def groups(shapes: Sequence[Shape], team: Team, copies: int = 1) -> list[list[Shape]]:
    """Shapes to time in turn with each other, so that they see the host in the same state.

    As many go together as there is room for.
    """

    def fit(group: list[Shape]) -> bool:
        matrices = len({(ic, oc) for _, ic, oc in group})
        try:
            require_room(group, team, copies * matrices)
        except MemoryError:
            return False
        return len(group) <= _SHAPES_TOGETHER and matrices <= _MATRICES_TOGETHER

    found: list[list[Shape]] = []
    for shape in shapes:
        if found and fit([*found[-1], shape]):
            found[-1].append(shape)
        else:
            found.append([shape])
    return found


def _result(shape: Shape, layers: Sequence[Linear], turns: speed.Turns) -> dict[str, Any]:
    plan, team, size = layers[0].plan(shape.mb), layers[0].team, weight_bytes(layers[0]._matrices)
    row = {"shape": str(shape), **shape._asdict(), "isa": plan.isa, "threads": len(team.cpus)}
    row |= asdict(turns.speed(shape, size))
    row |= {"predicted_us": plan.predicted_us, "cold": len(layers) * size >= cold_bytes(team)}
    row |= {"bits": layers[0].bits, "group_size": layers[0].group_size}
    if theirs := turns.us.get((shape, "baseline")):
        row |= {"baseline_us": median(theirs), "speedup": timing.ratio(theirs, turns.us[shape])[0]}
    return row


def _race(
    shapes: list[Shape], options: LayerOptions, probe: Probe, step: Progress, each: float, rival: bool
) -> Rows:
    names = str(shapes[0]) + (f" and {len(shapes) - 1} more" if shapes[1:] else "")
    steps_due = [index * each for index in range(len(shapes))]

    def tick(elapsed: float) -> None:
        while steps_due and steps_due[0] <= elapsed:
            steps_due.pop(0)
            step(names)

    tick(0)
    layers = {matrix: timing.cold_layers(*matrix, options) for matrix in {shape[1:] for shape in shapes}}
    rotations = {matrix: timing.shared_rotation() for matrix in layers}
    with ExitStack() as stack:
        start = stack.enter_context
        theirs = {matrix: start(baseline.process(*matrix, options.team)) for matrix in layers if rival}
        timers: dict[Any, timing.Timer] = {}
        for shape in shapes:
            matrix = shape[1:]
            ours = timing.call_timer(rotations[matrix](layers[matrix]), timing.random_rows(*shape[:2]))
            if rival:
                timers[shape, "baseline"], ours = theirs[matrix]("baseline", shape.mb), timing.warmed(ours)
            timers[shape] = ours
        turns = speed.against_roofline(timers, probe, each * len(shapes), tick)
    return [_result(shape, layers[shape[1:]], turns) for shape in shapes]


def bench(
    shapes: Sequence[Shape], options: LayerOptions, step: Progress, seconds: float, rival: bool = False
) -> Rows:
    """A row of results for each shape. With `rival`, the baseline is timed too."""
    together, probe = groups(shapes, options.team, 1 + rival), Probe(options.team)
    return [row for group in together for row in _race(group, options, probe, step, seconds, rival)]
