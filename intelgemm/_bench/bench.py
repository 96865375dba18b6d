"""The bandwidth benchmark: layers called from Python on cold weights, beside the roofline."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from itertools import groupby
from statistics import median

from intelgemm._base.progress import Progress
from intelgemm._bench import baseline, speed, timing
from intelgemm._bench.probe import Probe, cold_bytes
from intelgemm._bench.records import ShapeResult
from intelgemm._bench.shapes import Shape
from intelgemm._layers.layer import matrices_of, weight_bytes
from intelgemm._layers.linear import Linear
from intelgemm._layers.options import LayerOptions
from intelgemm._layers.team import Team, workers_of

SECONDS_PER_SHAPE = 9.0
_SHAPES_TOGETHER = 8  # with more, a turn would be too far from the roofline's
_MATRICES_TOGETHER = 4


def require_room(shapes: Sequence[Shape], team: Team, copies: int = 1) -> None:
    """Fails now, and not halfway through, if a shape's cold weights do not fit `copies` times."""
    for mb, ic, oc in shapes:
        weights = (copies * timing.cold_count(ic * oc, team) + 1) * ic * oc
        rows = 8 * mb * (ic + oc)
        size = weights + rows + cold_bytes(team)
        workers_of(team).require_room(size, "the benchmark's weights and buffers")


def by_matrix(shapes: Sequence[Shape]) -> list[tuple[int, int, list[Shape]]]:
    """Each run of shapes that differ only in mb, and so share their weights, with its ic and oc."""
    return [(ic, oc, list(run)) for (ic, oc), run in groupby(shapes, lambda shape: shape.matrix)]


def _fit_together(shapes: list[Shape], team: Team, copies: int) -> bool:
    matrices = len({shape.matrix for shape in shapes})
    try:
        require_room(shapes, team, copies * matrices)
    except MemoryError:
        return False
    return len(shapes) <= _SHAPES_TOGETHER and matrices <= _MATRICES_TOGETHER


def groups(shapes: Sequence[Shape], team: Team, copies: int = 1) -> list[list[Shape]]:
    """Shapes to time in turn with each other, so that they see the host in the same state.

    As many go together as there is room for.
    """
    found: list[list[Shape]] = []
    for shape in shapes:
        if found and _fit_together([*found[-1], shape], team, copies):
            found[-1].append(shape)
        else:
            found.append([shape])
    return found


def _result(shape: Shape, layers: Sequence[Linear], turns: speed.Turns) -> ShapeResult:
    layer = layers[0]
    plan = layer.plan(shape.mb)
    size = weight_bytes(matrices_of(layer))
    result: ShapeResult = {
        "shape": str(shape),
        "mb": shape.mb,
        "ic": shape.ic,
        "oc": shape.oc,
        "isa": plan.isa,
        "threads": len(layer.team.cpus),
        **turns.speed(shape, size),  # type: ignore[typeddict-item]  # mypy wants the optional keys too
        "predicted_us": plan.predicted_us,
        "cold": len(layers) * size >= cold_bytes(layer.team),
        "bits": layer.bits,
        "group_size": layer.group_size,
    }
    baseline_us = turns.us.get((shape, "baseline"))
    if baseline_us:
        result["baseline_us"] = median(baseline_us)
        result["speedup"] = timing.ratio(baseline_us, turns.us[shape]).median
    return result


def _ticker(shapes: list[Shape], step: Progress, seconds_each: float) -> Callable[[float], None]:
    """Shapes that are timed together have no steps, so the progress bar follows the clock."""
    title = str(shapes[0]) if len(shapes) == 1 else f"{shapes[0]} and {len(shapes) - 1} more"
    steps_due = [index * seconds_each for index in range(len(shapes))]

    def tick(elapsed: float) -> None:
        while steps_due and steps_due[0] <= elapsed:
            steps_due.pop(0)
            step(title)

    return tick


def _race(
    shapes: list[Shape],
    options: LayerOptions,
    probe: Probe,
    step: Progress,
    seconds: float,
    with_baseline: bool,
) -> list[ShapeResult]:
    tick = _ticker(shapes, step, seconds)
    tick(0)
    matrices = {shape.matrix for shape in shapes}
    layers = {matrix: timing.cold_layers(*matrix, options) for matrix in matrices}
    rotations = {matrix: timing.Rotation() for matrix in matrices}
    with ExitStack() as stack:
        baselines = {}
        if with_baseline:
            for matrix in matrices:
                baselines[matrix] = stack.enter_context(baseline.process(*matrix, options.team))
        timers: dict[Hashable, timing.Timer] = {}
        for shape in shapes:
            x = timing.random_rows(shape.mb, shape.ic)
            ours = rotations[shape.matrix].timer(layers[shape.matrix], x)
            if with_baseline:
                timers[shape, "baseline"] = baselines[shape.matrix]("baseline", shape.mb)
                ours = timing.warmed(ours)
            timers[shape] = ours
        turns = speed.against_roofline(timers, probe, seconds * len(shapes), tick)
    return [_result(shape, layers[shape.matrix], turns) for shape in shapes]


def bench(
    shapes: Sequence[Shape],
    options: LayerOptions,
    step: Progress,
    seconds: float,
    with_baseline: bool = False,
) -> list[ShapeResult]:
    """Times each shape for about `seconds`."""
    together = groups(shapes, options.team, copies=2 if with_baseline else 1)
    probe = Probe(options.team)
    results = []
    for group in together:
        results += _race(group, options, probe, step, seconds, with_baseline)
    return results
