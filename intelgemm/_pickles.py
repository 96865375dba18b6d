"""Pickles name each class and function by its module, and released ones must keep loading.

Three of those modules have moved, and stand-ins for them are made here. New pickles use the same names.
The classes and functions of `torch._modules`, `torch._fusing` and `torch._calls` are named too, so they
need stand-ins before they can move.
"""

import sys
from types import ModuleType
from typing import Any

from intelgemm._layers import fused, linear
from intelgemm._planning import plan


def _stand_in(name: str, home: ModuleType, *stored: Any) -> None:
    module = sys.modules[name] = ModuleType(name)
    vars(module).update({key: value for key, value in vars(home).items() if not key.startswith("__")})
    for each in stored:
        each.__module__ = name


_stand_in("intelgemm._linear", linear, linear._unpickle, linear._unpickle_groups)
_stand_in("intelgemm._fused", fused, fused._unpickle)
_stand_in("intelgemm._plan", plan, plan.Plan, plan.Knobs, plan.Estimate, plan.Form)
