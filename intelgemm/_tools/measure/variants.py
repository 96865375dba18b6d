"""The same packed weights under other knobs than the planner's."""

from collections.abc import Iterable
from dataclasses import replace

from intelgemm._layers.linear import Linear
from intelgemm._planning.plan import Knobs


def with_knobs(layers: Iterable[Linear], knobs: Knobs, activations: str = "int8") -> list[Linear]:
    """Layers of one shape that run every batch with these knobs."""
    plans, variants = None, []
    for layer in layers:
        plans = plans or replace(
            layer._plans,
            activations=activations,
            choices=dict.fromkeys(layer._plans.choices, (knobs, "given")),
        )
        variants.append(variant := Linear.__new__(Linear))
        variant._adopt(layer._matrix, layer.team, plans)
        variant._group_size = layer.group_size
    return variants
