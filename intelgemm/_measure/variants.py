"""The same packed weights under other knobs than the planner's."""

from collections.abc import Iterable

from intelgemm import _checks, _core
from intelgemm._linear import Linear
from intelgemm._plan import Knobs


def with_knobs(layers: Iterable[Linear], knobs: Knobs, activations: str = "int8") -> list[Linear]:
    """Layers that run every batch with these knobs."""
    plans, variants = _core.Plans([(0, knobs)]), []
    for layer in layers:
        native = _core.linear(layer.team._executor, _checks.PLANES[activations], [layer._matrix], plans)
        variants.append(variant := Linear.__new__(Linear))
        variant._bind(native, layer.team, activations, [layer._matrix], [layer.oc])
    return variants
