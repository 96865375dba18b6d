"""The bandwidth benchmark: layers called from Python on cold weights, beside the roofline."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from intelgemm._linear import Linear
from intelgemm._measure import timing
from intelgemm._measure.probe import Probe, cold_bytes
from intelgemm._measure.shapes import Shape
from intelgemm._team import Team

SECONDS_PER_SHAPE = 4.0


def require_room(shapes: Sequence[Shape], team: Team) -> None:
    """Fails now, and not halfway through."""
    weights = max(
        (timing.cold_count(ic * oc, team) + 1) * ic * oc + 8 * mb * (ic + oc) for mb, ic, oc in shapes
    )
    team._require_room(weights + cold_bytes(team), "the benchmark's weights and buffers")


def bench(
    shapes: Sequence[Shape], team: Team, seconds: float = SECONDS_PER_SHAPE
) -> Iterator[dict[str, Any]]:
    """A row of results for each shape, as it is measured."""
    probe = Probe(team)
    layers: list[Linear] = []
    for shape in shapes:
        mb, ic, oc = shape
        if not layers or (layers[0].ic, layers[0].oc) != (ic, oc):
            layers.clear()
            layers += timing.cold_layers(ic, oc, team)
        speed = timing.against_roofline(
            timing.call_timer(layers, timing.random_rows(mb, ic)), ic * oc, probe, seconds
        )
        plan = layers[0].plan(mb)
        yield {
            "shape": str(shape),
            "isa": plan.isa,
            "threads": len(team.cpus),
            **asdict(speed),
            "predicted_us": plan.predicted_us,
            "cold": len(layers) * ic * oc >= cold_bytes(team),
        }
