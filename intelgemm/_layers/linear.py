"""The Linear, whose weights are integers."""

import numpy as np
from numpy.typing import NDArray

from intelgemm import _core
from intelgemm._base import checks
from intelgemm._layers import arrays, dtypes
from intelgemm._layers.dtypes import Array, ArrayOrTensor
from intelgemm._layers.groups import Groups, quantize_groups
from intelgemm._layers.layer import SingleLayer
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

    def __init__(
        self,
        weight: ArrayOrTensor,
        bias: ArrayOrTensor | None = None,
        *,
        team: Team | None = None,
        activations: str = "int8",
        bits: int | None = None,
        group_size: int | None = None,
    ) -> None:
        checks.choice("activations", activations, checks.PLANES)
        bits, group_size = Precision.of(bits, group_size).for_floats
        weight = arrays.as_array("weight", weight)
        dtypes.refuse_fp8("weight", weight.dtype)
        if not dtypes.is_float(weight.dtype):
            sizes_given = "a layer takes its weights, not its sizes"
            advice = "for int8, use Linear.from_int8" if weight.ndim else sizes_given
            raise TypeError(f"weight must be an array of floats, got {weight.dtype}; {advice}")
        arrays.check_weight_shape(weight)
        workers_of(team_or_default(team)).require_room(weight.size, "the weights")
        self._pack(_quantized(weight, bits, group_size), bias, team, activations)

    @classmethod
    def from_int8(
        cls,
        weight: ArrayOrTensor,
        scale: ArrayOrTensor,
        bias: ArrayOrTensor | None = None,
        *,
        team: Team | None = None,
        activations: str = "int8",
    ) -> "Linear":
        """Takes int8 weights [oc, ic] bit for bit. The real weight is weight * scale, [oc] or [oc, 1]."""
        weight = arrays.as_array("weight", weight)
        if weight.dtype != np.int8:
            raise TypeError(f"weight must be int8, got {weight.dtype}; for floats, use Linear(weight)")
        arrays.check_weight_shape(weight)
        scale = arrays.per_channel("scale", scale, (len(weight),), (len(weight), 1))
        layer = cls.__new__(cls)
        layer._pack((weight, scale), bias, team, activations)
        return layer

    def _pack(
        self,
        weights: _Weights,
        bias: ArrayOrTensor | None,
        team: Team | None,
        activations: str,
        is_rotated: bool = False,
    ) -> None:
        """Copies the weights into the team's memory, in the layout that the kernels read."""
        if isinstance(weights, Groups):
            oc, ic = weights.integers.shape
            form = weights.form
        else:
            oc, ic = weights[0].shape
            form = INT8
        checks.choice("activations", activations, checks.PLANES)
        if bias is not None:
            bias = arrays.per_channel("bias", bias, (oc,))
        team = team_or_default(team)
        plans = planner_of(team).table(ic, oc, activations, form)
        workers_of(team).make_room(int(oc * ic * form.native.bytes_per_weight), "the weights")

        if isinstance(weights, Groups):
            matrix = empty_matrix(team, oc, ic, bias, form, order=weights.order)
            weights.pack_into(matrix)
            self._adopt(matrix, team, plans, weights.group_size)
        else:
            integers, scales = weights
            matrix = empty_matrix(team, oc, ic, bias, is_rotated=is_rotated)
            matrix.pack(np.ascontiguousarray(integers), scales)
            self._adopt(matrix, team, plans, group_size=None)

    def _adopt(self, matrix: _core.Matrix, team: Team, plans: PlanTable, group_size: int | None) -> None:
        """Makes this layer multiply by a matrix that is packed already."""
        op = _core.Linear(_core.ROUNDINGS[plans.activations], [matrix], plans.native)
        self._bind(op, team, plans.activations, [matrix], matrix.oc)
        self._matrix = matrix
        self._plans = plans
        self._group_size = group_size

    @property
    def bias(self) -> NDArray[np.float32] | None:
        """A copy of the bias."""
        return self._matrix.bias()

    @property
    def bits(self) -> int:
        """The bits of each weight, without the scales."""
        return self._plans.form.traits.bits

    @property
    def group_size(self) -> int | None:
        """The inputs that share a scale, or None if a whole channel does."""
        return self._group_size

    def to_int8(self) -> Quantized:
        """Copies of the int8 weights [oc, ic] and their float32 scales [oc]. Groups raise ValueError."""
        weights = weights_of(self)
        if isinstance(weights, Groups):
            advice = "to_float() gives its weights exactly, and Linear(layer.to_float()) quantizes them again"
            raise ValueError(f"to_int8 needs one scale a channel, and this has {self._plans.form}. {advice}")
        return weights

    def to_float(self) -> NDArray[np.float32]:
        """The weights [oc, ic] that the layer multiplies by."""
        weights = weights_of(self)
        if isinstance(weights, Groups):
            return weights.to_float()
        integers, scales = weights
        with _core.DefaultFloatMode():
            return np.multiply(integers, scales[:, None], dtype=np.float32)

    def plan(self, mb: int) -> Plan:
        """The plan that a call with `mb` rows runs."""
        return self._plans.plan(mb)

    def __repr__(self) -> str:
        precision = "" if self._plans.form == INT8 else f" bits={self.bits} group_size={self.group_size}"
        return f"<intelgemm.Linear ic={self.ic} oc={self.oc} activations={self.activations!r}{precision}>"


def _quantized(weight: Array, bits: int, group_size: int | None) -> _Weights:
    if group_size is None:
        return quantize_weight(weight)
    groups = quantize_groups(weight, bits, group_size)
    bad_row = groups.first_bad_row()
    if bad_row is not None:
        raise ValueError(f"weight must be finite in float32, got NaN or infinity in row {bad_row}")
    return groups


def matrix_of(layer: Linear) -> _core.Matrix:
    """The layer's packed weights."""
    return layer._matrix


def plans_of(layer: Linear) -> PlanTable:
    """The layer's knobs for every batch size, and the format of its weights."""
    return layer._plans


def weights_of(layer: Linear) -> _Weights:
    """Unpacks a copy of the layer's weights."""
    matrix = matrix_of(layer)
    if plans_of(layer).form != INT8:
        return Groups.unpacked(matrix, layer.group_size)
    integers, _, _ = matrix.unpack()
    return integers, matrix.scales()


def empty_matrix(
    team: Team,
    oc: int,
    ic: int,
    bias: Array | None = None,
    form: Form = INT8,
    order: Array | None = None,
    *,
    only_node: int = -1,
    is_rotated: bool = False,
    factors: _core.InputFactors | None = None,
    is_for_fill: bool = False,
) -> _core.Matrix:
    """Allocates a matrix that is still to be packed, on `only_node`, or on all the team's if that is -1.

    One that `fill` will pack leaves the first touch of its pages to that.
    """
    executor = workers_of(team).executor
    columns = [] if order is None else order.tolist()
    return _core.Matrix(
        executor, form.native, oc, ic, bias, columns, only_node, is_rotated, factors, is_for_fill
    )


def linear_of(
    weights: _Weights, bias: ArrayOrTensor | None, team: Team, activations: str, is_rotated: bool = False
) -> Linear:
    """Packs weights that have been checked. Only a decoder has rotated ones, which cannot be given back."""
    layer = Linear.__new__(Linear)
    layer._pack(weights, bias, team, activations, is_rotated)
    return layer


def linear_on(
    matrix: _core.Matrix, team: Team, plans: PlanTable | str, group_size: int | None = None
) -> Linear:
    """Makes a layer of packed weights. A value of `activations` as `plans` takes the planner's plans."""
    if isinstance(plans, str):
        plans = planner_of(team).table(matrix.ic, matrix.oc, plans, Form.of(matrix.format))
    layer = Linear.__new__(Linear)
    layer._adopt(matrix, team, plans, group_size)
    return layer
