"""How layers and plans are pickled.

A pickle names the function that restores it, and released pickles must keep loading. So this module and
its `restore_` functions can never be renamed. Pickles of layers and plans name nothing else of ours, which
leaves the classes free to move.

A saved torch model also names its modules' classes, in `torch._modules`, `torch._fusing` and `torch._calls`.
"""

import copyreg
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from intelgemm._layers.fused import FusedLayer, GatedMLP, MoE, MultiLinear, arguments_of
from intelgemm._layers.groups import Groups
from intelgemm._layers.layer import PICKLE_VERSION, check_pickle_version
from intelgemm._layers.linear import Linear, linear_of, weights_of
from intelgemm._layers.team import team_or_default
from intelgemm._planning.plan import Estimate, Form, Knobs, Plan, plan_as_data, plan_from_data

_Reduced = tuple[Callable[..., Any], tuple[object, ...]]
_FUSED_KINDS: dict[str, type[FusedLayer]] = {"MultiLinear": MultiLinear, "GatedMLP": GatedMLP, "MoE": MoE}


# Each takes its state loosely, so that a later format is refused for its version and not for its arguments.
def restore_linear(version: int, *state: Any) -> Linear:
    check_pickle_version(version)
    weight, scale, bias, activations = state
    return Linear.from_int8(weight, scale, bias, activations=activations)


def restore_grouped_linear(version: int, *state: Any) -> Linear:
    check_pickle_version(version)
    fields, bias, activations = state
    return linear_of(Groups(**fields), bias, team_or_default(None), activations)


def restore_fused(version: int, *state: Any) -> FusedLayer:
    check_pickle_version(version)
    kind, arguments = state
    return _FUSED_KINDS[kind](**arguments)


def restore_plan(version: int, *state: Any) -> Plan:
    check_pickle_version(version, "plan")
    (data,) = state
    return plan_from_data(data)


def _reduce_linear(layer: Linear) -> _Reduced:
    """Stores plain weights. The next process may have another packed layout, and another team."""
    weights = weights_of(layer)
    if isinstance(weights, Groups):
        return restore_grouped_linear, (PICKLE_VERSION, vars(weights), layer.bias, layer.activations)
    return restore_linear, (PICKLE_VERSION, *weights, layer.bias, layer.activations)


def _reduce_fused(layer: FusedLayer) -> _Reduced:
    kind = next(name for name, fused_class in _FUSED_KINDS.items() if isinstance(layer, fused_class))
    return restore_fused, (PICKLE_VERSION, kind, arguments_of(layer))


def _reduce_plan(plan: Plan) -> _Reduced:
    return restore_plan, (PICKLE_VERSION, plan_as_data(plan))


def _add_former_module(name: str, **contents: object) -> None:
    """Lets older pickles import a module that no longer exists."""
    module = ModuleType(name)
    vars(module).update(contents)
    sys.modules[name] = module


copyreg.pickle(Linear, _reduce_linear)
copyreg.pickle(MultiLinear, _reduce_fused)
copyreg.pickle(GatedMLP, _reduce_fused)
copyreg.pickle(MoE, _reduce_fused)
copyreg.pickle(Plan, _reduce_plan)

_add_former_module(
    "intelgemm._linear", _unpickle=restore_linear, _unpickle_groups=restore_grouped_linear, Linear=Linear
)
_add_former_module("intelgemm._fused", _unpickle=restore_fused, **_FUSED_KINDS)
_add_former_module("intelgemm._plan", Plan=Plan, Knobs=Knobs, Estimate=Estimate, Form=Form)
