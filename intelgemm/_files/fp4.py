"""Weights that are 4-bit floats in safetensors: MXFP4 with groups of 32, and NVFP4 with groups of 16."""

from collections.abc import Callable

import numpy as np

from intelgemm import _core
from intelgemm._files.stored import Stored
from intelgemm._files.tensors import Tensor
from intelgemm._files.weight import Weight

_EXPONENTS = "U8", "F8_E8M0"


def _positive_number(tensor: Tensor) -> float:
    values = tensor.read()
    if values.size != 1 or not 0 < float(values.item()) < np.inf:
        raise tensor.error("must be one positive number")
    return float(values.item())


def _matrix_scale(sides: Callable[[str], Tensor | None]) -> float:
    """The factor of the whole matrix. ModelOpt stores it, and compressed-tensors stores its inverse."""
    factor = sides("weight_scale_2")
    if factor:
        return _positive_number(factor)
    divisor = sides("weight_global_scale")
    return _positive_number(divisor) ** -1 if divisor else 1


def decode(main: Tensor, sides: Callable[[str], Tensor | None], taken: slice) -> Weight:
    """The matrix of the stored rows `taken`, which has a start and a step. A byte has two neighbours."""
    stored_rows = main.shape[0]
    oc = stored_rows // taken.step
    ic = 2 * main.nbytes // max(stored_rows, 1)
    scale = sides("weight_scale")
    is_mxfp4 = scale is not None and scale.dtype in _EXPONENTS
    size = 32 if is_mxfp4 else 16
    if main.dtype != "U8" or not scale or ic % size or scale.shape != (stored_rows, ic // size):
        raise main.error(f"is {main.dtype}, and 4-bit floats must be U8, with a weight_scale for each {size}")
    if scale.dtype not in _core.STORED_TYPES and not is_mxfp4:
        raise scale.error(f"must be floats, got {scale.dtype}")
    stored = Stored(
        layout="fields",
        values=main,
        oc=oc,
        ic=ic,
        traits=_core.FORMATS["fp4" if is_mxfp4 else "nvfp4"],
        first_row=taken.start,
        row_step=taken.step,
        scales=scale,
        group_size=size,
        scale_factor=_matrix_scale(sides) / 2,  # the table's integers are twice the values
    )
    return Weight.of(stored, "MXFP4" if is_mxfp4 else "NVFP4")
