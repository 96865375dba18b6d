"""Weights that are 4-bit floats in safetensors: MXFP4 with groups of 32, and NVFP4 with groups of 16."""

from collections.abc import Callable

import numpy as np

from intelgemm import _core
from intelgemm._files.tensors import Tensor
from intelgemm._files.weight import StoredGroups, Weight
from intelgemm._layers.dtypes import Array
from intelgemm._layers.groups import Groups

_EXPONENTS = "U8", "F8_E8M0"


def as_scales(dtype: str, stored: Array) -> Array:
    """Stored scales as numbers. Those of one byte that are no FP8 are exponents of two."""
    if dtype not in _EXPONENTS:
        return stored
    exponents = stored.astype(np.int32)
    return np.where(exponents == 255, np.nan, np.ldexp(1.0, np.minimum(exponents, 254) - 127))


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
    traits = _core.FORMATS["fp4" if is_mxfp4 else "nvfp4"]
    factor = _matrix_scale(sides) / 2  # the table's integers are twice the values

    def groups(rows: slice) -> Groups:
        start, stop, _ = rows.indices(oc)
        stored = slice(start * taken.step, stop * taken.step)
        pairs = main.read(stored)[taken]
        codes = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(len(pairs), ic)
        with _core.DefaultFloatMode(), np.errstate(all="ignore"):
            scales = as_scales(scale.dtype, scale.read(stored)[taken]).astype(np.float64) * factor
            return Groups(traits.name, size, codes.view(np.int8) - np.int8(8), scales.astype(np.float32))

    return Weight(
        tensor=main,
        oc=oc,
        ic=ic,
        format="MXFP4" if is_mxfp4 else "NVFP4",
        floats=lambda rows: groups(rows).to_float(),
        groups=StoredGroups(traits, size, groups),
    )
