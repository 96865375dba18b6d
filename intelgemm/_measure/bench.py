"""The bandwidth benchmark: layers called from Python on cold weights, beside the roofline."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from itertools import groupby
from typing import Any

from intelgemm._linear import Linear
from intelgemm._measure import baseline, timing
from intelgemm._measure.probe import Probe, cold_bytes
from intelgemm._measure.shapes import Shape
from intelgemm._team import Team

SECONDS_PER_SHAPE = 4.0


def require_room(shapes: Sequence[Shape], team: Team, copies: int = 1) -> None:
    """Fails now, and not halfway through."""
    weights = max(
        (copies * timing.cold_count(ic * oc, team) + 1) * ic * oc + 8 * mb * (ic + oc)
        for mb, ic, oc in shapes
    )
    team._require_room(weights + cold_bytes(team), "the benchmark's weights and buffers")


def by_matrix(shapes: Sequence[Shape]) -> Iterator[tuple[int, int, list[Shape]]]:
    """Neighbours that differ only in mb share their weights."""
    return ((ic, oc, list(own)) for (ic, oc), own in groupby(shapes, lambda shape: (shape.ic, shape.oc)))


def result(shape: Shape, layers: Sequence[Linear], speed: timing.Speed) -> dict[str, Any]:
    plan, team = layers[0].plan(shape.mb), layers[0].team
    row = {
        "shape": str(shape),
        **shape._asdict(),
        "isa": plan.isa,
        "threads": len(team.cpus),
        **asdict(speed),
    }
    return row | {
        "predicted_us": plan.predicted_us,
        "cold": len(layers) * shape.ic * shape.oc >= cold_bytes(team),
    }


def bench(
    shapes: Sequence[Shape], team: Team, step: Callable[[str], None], with_baseline: bool = False
) -> Iterator[dict[str, Any]]:
    """A row of results for each shape."""
    probe = Probe(team)
    for ic, oc, own in by_matrix(shapes):
        layers = timing.cold_layers(ic, oc, team)
        with baseline.process(ic, oc, team) if with_baseline else nullcontext() as theirs:
            for shape in own:
                step(str(shape))
                timers = {"ours": timing.call_timer(layers, timing.random_rows(shape.mb, ic))}
                if theirs:
                    timers = {"baseline": theirs("baseline", shape.mb), "ours": timing.warmed(timers["ours"])}
                speeds, us = timing.all_against_roofline(timers, ic * oc, probe, SECONDS_PER_SHAPE)
                row = result(shape, layers, speeds["ours"])
                if theirs:
                    row |= {
                        "baseline_us": speeds["baseline"].us,
                        "speedup": timing.ratio(us["baseline"], us["ours"])[0],
                    }
                yield row
        layers.clear()
