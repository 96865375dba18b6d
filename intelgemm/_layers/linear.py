"""The int8 Linear."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from intelgemm import _core
from intelgemm._base import checks
from intelgemm._layers import arrays, dtypes
from intelgemm._layers.layer import PICKLE_VERSION, SingleLayer, check_pickle_version
from intelgemm._layers.quantize import Quantized, quantize_weight
from intelgemm._layers.team import Team, planner_of, team_or_default, workers_of
from intelgemm._planning.plan import Plan
from intelgemm._planning.plans import PlanTable

_Linear = TypeVar("_Linear", bound="Linear")


class Linear(SingleLayer):
    """y = x @ weight.T + bias, with int8 weights and each row of x quantized at run time.

    Call it as `layer(x)` or `layer(x, out=y)`. x is [..., ic] in bfloat16, float16 or float32, and
    y is [..., oc] in the same dtype.

    Args:
        weight: floats [oc, ic], quantized here with one scale for each output channel.
        bias: floats [oc], or None.
        team: the threads that run it and the nodes that hold it. None is one shared default.
        activations: "int8", or "int8x2" to multiply each row's rounding error as well.
    """

    def __init__(
        self, weight: Any, bias: Any = None, *, team: Team | None = None, activations: str = "int8"
    ) -> None:
        weight = arrays.as_array("weight", weight)
        if not dtypes.is_float(weight.dtype):
            advice = (
                "for int8, use Linear.from_int8"
                if weight.ndim
                else "a layer takes its weights, not its sizes"
            )
            raise TypeError(f"weight must be an array of floats, got {weight.dtype}; {advice}")
        arrays.check_weight_shape(weight)
        workers_of(team_or_default(team)).require_room(weight.size, "the weights")
        self._pack(*quantize_weight(weight), bias, team, activations)

    @classmethod
    def from_int8(
        cls: type[_Linear],
        weight: Any,
        scale: Any,
        bias: Any = None,
        *,
        team: Team | None = None,
        activations: str = "int8",
    ) -> _Linear:
        """Takes int8 weights [oc, ic] bit for bit. The real weight is weight * scale, [oc] or [oc, 1]."""
        weight = arrays.as_array("weight", weight)
        if weight.dtype != np.int8:
            raise TypeError(f"weight must be int8, got {weight.dtype}; for floats, use Linear(weight)")
        arrays.check_weight_shape(weight)
        layer = cls.__new__(cls)
        scale = arrays.per_channel("scale", scale, (len(weight),), (len(weight), 1))
        layer._pack(weight, scale, bias, team, activations)
        return layer

    def _pack(
        self,
        weight: NDArray[np.int8],
        scale: NDArray[np.float32],
        bias: Any,
        team: Team | None,
        activations: str,
    ) -> None:
        oc, ic = weight.shape
        checks.choice("activations", activations, checks.PLANES)
        bias = None if bias is None else arrays.per_channel("bias", bias, (oc,))
        team = team_or_default(team)
        plans = planner_of(team).table(ic, oc, activations)
        workers_of(team).require_room(weight.size, "the weights")
        self._adopt(
            _core.Matrix(workers_of(team).executor, np.ascontiguousarray(weight), scale, bias), team, plans
        )

    def _adopt(self, matrix: _core.Matrix, team: Team, plans: PlanTable) -> None:
        op = _core.Linear(checks.PLANES[plans.activations], [matrix], plans.native)
        self._bind(op, team, plans.activations, [matrix], [matrix.oc])
        self._matrix, self._plans = matrix, plans

    @property
    def bias(self) -> NDArray[np.float32] | None:
        """A copy of the bias."""
        return self._matrix.bias()

    def to_int8(self) -> Quantized:
        """Copies of the int8 weights [oc, ic] and their float32 scales [oc]."""
        return self._matrix.unpack()

    def plan(self, mb: int) -> Plan:
        """The plan that a call with `mb` rows runs."""
        return self._plans.plan(mb)

    def __repr__(self) -> str:
        return f"<intelgemm.Linear ic={self.ic} oc={self.oc} activations={self.activations!r}>"

    # The packed layout and the team are not stored: the next process may have another of each.
    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (PICKLE_VERSION, *self.to_int8(), self.bias, self.activations)


def _unpickle(version: int, *state: Any) -> Linear:
    """Stored pickles name this function; see _pickles.py."""
    check_pickle_version(version)
    weight, scale, bias, activations = state
    return Linear.from_int8(weight, scale, bias, activations=activations)
