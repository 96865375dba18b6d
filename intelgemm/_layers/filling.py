"""Arrays as the extension's stored matrices, which it rounds and packs."""

from collections.abc import Sequence

import ml_dtypes
import numpy as np

from intelgemm import _core
from intelgemm._layers.dtypes import Array
from intelgemm._layers.team import Team, workers_of
from intelgemm._machine.cpu import candidate_isas

# One call of `fill` should take some tens of milliseconds, since the team runs nothing else meanwhile.
BATCH_WEIGHTS_FOR_A_THREAD = 32 << 20

_TYPE_NAMES = {
    np.dtype(np.float32): "F32",
    np.dtype(ml_dtypes.bfloat16): "BF16",
    np.dtype(np.float16): "F16",
    np.dtype(np.int8): "I8",
}
_ROWS = _core.LAYOUTS.index("rows")


def tensor_in(matrix: Array) -> _core.StoredTensor:
    """It shares the array's memory, unless that needs a copy. Other floats become float32."""
    if matrix.dtype not in _TYPE_NAMES:
        with _core.DefaultFloatMode(), np.errstate(over="ignore"):
            matrix = matrix.astype(np.float32)
    return _core.StoredTensor(
        np.ascontiguousarray(matrix), _core.STORED_TYPES.index(_TYPE_NAMES[matrix.dtype])
    )


def floats_in(matrix: Array) -> _core.StoredMatrix:
    return _core.StoredMatrix(_ROWS, tensor_in(matrix), matrix.shape[1])


def integers_in(
    format: str, integers: Array, scales: Array, group_size: int | None = None, offsets: Array | None = None
) -> _core.StoredMatrix:
    """The arguments are those of `Groups`."""
    oc, ic = integers.shape
    shape = oc, -(-ic // (group_size or ic))
    if integers.dtype != np.int8 or scales.shape != shape or (offsets is not None and offsets.shape != shape):
        raise ValueError(f"{oc} x {ic} weights must be int8, with {shape[0]} x {shape[1]} scales")
    stored = _core.StoredMatrix(_ROWS, tensor_in(integers), ic)
    stored.set_integers(_core.FORMATS[format])
    stored.set_scales(tensor_in(scales), height=1, width=group_size or ic, factor=1, divisor=1)
    if offsets is not None:
        stored.set_offsets(tensor_in(offsets))
    return stored


def fill(team: Team, fillings: Sequence[_core.Filling]) -> None:
    """Fills the matrices on the whole team. Each filling's `outcome` must be looked at afterwards."""
    _core.fill(workers_of(team).executor, candidate_isas()[0], fillings)
