"""The Linear, whose weights are integers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from intelgemm import _core
from intelgemm._base import checks
from intelgemm._layers import arrays, dtypes
from intelgemm._layers.groups import Groups, quantize_groups
from intelgemm._layers.layer import PICKLE_VERSION, SingleLayer, check_pickle_version
from intelgemm._layers.quantize import Quantized, quantize_weight
from intelgemm._layers.team import Team, planner_of, team_or_default, workers_of
from intelgemm._planning.plan import INT8, Form, Plan
from intelgemm._planning.plans import PlanTable
from intelgemm._planning.precision import Precision

_Weights = Quantized | Groups


class Linear(SingleLayer):
    """y = x @ weight.T + bias, with integer weights and each row of x quantized at run time.

    Call it as `layer(x)` or `layer(x, out=y)`. x is [..., ic] in bfloat16, float16 or float32, and
    y is [..., oc] in the same dtype.

    Args:
        weight: floats [oc, ic], which are quantized here.
        bias: floats [oc], or None.
        team: the threads that run it and the nodes that hold it. None is one shared default.
        activations: "int8"; "int8+" to keep a row's few large values apart, so that the others get finer
            steps; or "int8x2" to multiply each row's rounding error as well.
        bits: of a weight: 4, 5, 6 or 8, which is the default.
        group_size: the inputs that share a scale. The default is 32, or with 8 bits a whole row.
    """

    _group_size: int | None = None

    def __init__(
        self,
        weight: Any,
        bias: Any = None,
        *,
        team: Team | None = None,
        activations: str = "int8",
        bits: int | None = None,
        group_size: int | None = None,
    ) -> None:
        checks.choice("activations", activations, checks.PLANES)
        bits, group_size = Precision.of(bits, group_size).for_floats
        weight = arrays.as_array("weight", weight)
        if not dtypes.is_float(weight.dtype):
            sizes_given = "a layer takes its weights, not its sizes"
            advice = "for int8, use Linear.from_int8" if weight.ndim else sizes_given
            raise TypeError(f"weight must be an array of floats, got {weight.dtype}; {advice}")
        arrays.check_weight_shape(weight)
        workers_of(team_or_default(team)).require_room(weight.size, "the weights")
        if group_size is None:
            self._pack(quantize_weight(weight), bias, team, activations, False)
        elif (row := (groups := quantize_groups(weight, bits, group_size)).first_bad_row()) is None:
            self._pack(groups, bias, team, activations, False)
        else:
            raise ValueError(f"weight must be finite in float32, got NaN or infinity in row {row}")

    @classmethod
    def from_int8(
        cls, weight: Any, scale: Any, bias: Any = None, *, team: Team | None = None, activations: str = "int8"
    ) -> "Linear":
        """Takes int8 weights [oc, ic] bit for bit. The real weight is weight * scale, [oc] or [oc, 1]."""
        weight = arrays.as_array("weight", weight)
        if weight.dtype != np.int8:
            raise TypeError(f"weight must be int8, got {weight.dtype}; for floats, use Linear(weight)")
        arrays.check_weight_shape(weight)
        layer = cls.__new__(cls)
        scale = arrays.per_channel("scale", scale, (len(weight),), (len(weight), 1))
        layer._pack((weight, scale), bias, team, activations, False)
        return layer

    def _pack(self, weights: _Weights, bias: Any, team: Team | None, activations: str, rotated: bool) -> None:
        oc, ic = (weights.integers if isinstance(weights, Groups) else weights[0]).shape
        checks.choice("activations", activations, checks.PLANES)
        bias = None if bias is None else arrays.per_channel("bias", bias, (oc,))
        team, form = team_or_default(team), weights.form if isinstance(weights, Groups) else INT8
        plans = planner_of(team).table(ic, oc, activations, form)
        workers_of(team).require_room(int(oc * ic * form.native.bytes_per_weight), "the weights")
        if isinstance(weights, Groups):
            weights.pack_into(matrix := empty_matrix(team, oc, ic, bias, form, order=weights.order))
            self._group_size = weights.group_size
        else:
            matrix = empty_matrix(team, oc, ic, bias, is_rotated=rotated)
            matrix.pack(np.ascontiguousarray(weights[0]), weights[1])
        self._adopt(matrix, team, plans)

    def _adopt(self, matrix: _core.Matrix, team: Team, plans: PlanTable) -> None:
        op = _core.Linear(_core.ROUNDINGS[plans.activations], [matrix], plans.native)
        self._bind(op, team, plans.activations, [matrix], matrix.oc)
        self._matrix, self._plans = matrix, plans

    @property
    def bias(self) -> NDArray[np.float32] | None:
        """A copy of the bias."""
        return self._matrix.bias()

    @property
    def bits(self) -> int:
        """Of each weight, without the scales."""
        return self._plans.form.traits.bits

    @property
    def group_size(self) -> int | None:
        """The inputs that share a scale, or None if a whole channel does."""
        return self._group_size

    def _weights(self) -> Quantized | Groups:
        if self._plans.form == INT8:
            return self._matrix.unpack()[0], self._matrix.scales()
        return Groups.unpacked(self._matrix, self._group_size)

    def to_int8(self) -> Quantized:
        """Copies of the int8 weights [oc, ic] and their float32 scales [oc]. Groups raise ValueError."""
        if isinstance(weights := self._weights(), Groups):
            advice = "to_float() gives its weights exactly, and Linear(layer.to_float()) quantizes them again"
            raise ValueError(f"to_int8 needs one scale a channel, and this has {self._plans.form}. {advice}")
        return weights

    def to_float(self) -> NDArray[np.float32]:
        """The weights [oc, ic] that the layer multiplies by."""
        if isinstance(weights := self._weights(), Groups):
            return weights.to_float()
        with _core.DefaultFloatMode():
            return np.multiply(weights[0], weights[1][:, None], dtype=np.float32)

    def plan(self, mb: int) -> Plan:
        """The plan that a call with `mb` rows runs."""
        return self._plans.plan(mb)

    def __repr__(self) -> str:
        precision = "" if self._plans.form == INT8 else f" bits={self.bits} group_size={self.group_size}"
        return f"<intelgemm.Linear ic={self.ic} oc={self.oc} activations={self.activations!r}{precision}>"

    # The packed layout and the team are not stored: the next process may have another of each.
    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(weights := self._weights(), Groups):
            return _unpickle_groups, (PICKLE_VERSION, vars(weights), self.bias, self.activations)
        return _unpickle, (PICKLE_VERSION, *weights, self.bias, self.activations)


def empty_matrix(
    team: Team, oc: int, ic: int, bias: Any = None, form: Form = INT8, order: Any = None, **where: Any
) -> _core.Matrix:
    """`where` may have `only_node` and `is_rotated`."""
    columns = [] if order is None else order.tolist()
    return _core.Matrix(workers_of(team).executor, form.native, oc, ic, bias, columns, **where)


def linear_of(weights: _Weights, bias: Any, team: Team, activations: str, is_rotated: bool = False) -> Linear:
    """From weights that have been checked. Only a decoder has rotated ones, which cannot be given back."""
    layer = Linear.__new__(Linear)
    layer._pack(weights, bias, team, activations, is_rotated)
    return layer


def linear_on(matrix: _core.Matrix, team: Team, plans: PlanTable | str, group_size: Any = None) -> Linear:
    """From packed weights. In the place of `plans`, a value of `activations` takes the planner's."""
    if isinstance(plans, str):
        form = Form(matrix.format.traits.name, matrix.format.group_size, matrix.format.has_offsets)
        plans = planner_of(team).table(matrix.ic, matrix.oc, plans, form)
    layer = Linear.__new__(Linear)
    layer._adopt(matrix, team, plans)
    layer._group_size = group_size
    return layer


# Stored pickles name these two functions; see _pickles.py.
def _unpickle(version: int, *state: Any) -> Linear:
    check_pickle_version(version)
    weight, scale, bias, activations = state
    return Linear.from_int8(weight, scale, bias, activations=activations)


def _unpickle_groups(version: int, *state: Any) -> Linear:
    check_pickle_version(version)
    fields, bias, activations = state
    return linear_of(Groups(**fields), bias, team_or_default(None), activations)
