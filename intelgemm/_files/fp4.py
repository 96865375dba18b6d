"""Weights that are 4-bit floats in safetensors: MXFP4 with groups of 32, and NVFP4 with groups of 16."""

from collections.abc import Callable

import numpy as np

from intelgemm import _core
from intelgemm._files.tensors import Tensor
from intelgemm._files.weight import Grouped, Weight
from intelgemm._layers.dtypes import Array
from intelgemm._layers.groups import Groups

_EXPONENTS = "U8", "F8_E8M0"


def as_scales(dtype: str, stored: Array) -> Array:
    """Scales of one byte that are no FP8 are exponents."""
    if dtype not in _EXPONENTS:
        return stored
    exponents = stored.astype(np.int32)
    return np.where(exponents == 255, np.nan, np.ldexp(1.0, np.minimum(exponents, 254) - 127))


def _factor(parts: Callable[[str], Tensor | None]) -> float:
    """Of the whole matrix. ModelOpt's multiplies, and that of compressed-tensors divides."""
    for name, power in (("weight_scale_2", 1), ("weight_global_scale", -1)):
        if tensor := parts(name):
            if (values := tensor.read()).size != 1 or not 0 < (value := float(values.item())) < np.inf:
                raise tensor.error("must be one positive number")
            return value**power
    return 1


def decode(main: Tensor, parts: Callable[[str], Tensor | None], first: int = 0, step: int = 1) -> Weight:
    """Each byte has two neighbouring weights. The matrix is every `step`-th row, from `first` on."""
    stored_rows, ic = main.shape[0], 2 * main.nbytes // max(main.shape[0], 1)
    scale = parts("weight_scale")
    size = 32 if scale and scale.dtype in _EXPONENTS else 16
    if main.dtype != "U8" or not scale or ic % size or scale.shape != (stored_rows, ic // size):
        raise main.error(f"is {main.dtype}, and 4-bit floats must be U8, with a weight_scale for each {size}")
    name, factor = "fp4" if size == 32 else "nvfp4", _factor(parts) / 2  # the integers are twice the values

    def groups(rows: slice) -> Groups:
        start, stop, _ = rows.indices(stored_rows // step)
        pairs, scales = (each.read(slice(start * step, stop * step))[first::step] for each in (main, scale))
        codes = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(len(pairs), ic)
        with _core.DefaultFloatMode(), np.errstate(all="ignore"):
            scales = (as_scales(scale.dtype, scales).astype(np.float64) * factor).astype(np.float32)
        return Groups(name, size, codes.view(np.int8) - np.int8(8), scales)

    kept = Grouped(_core.FORMATS[name], size, groups)
    words = "MXFP4" if size == 32 else "NVFP4"
    return Weight(main, stored_rows // step, ic, words, lambda rows: groups(rows).to_float(), grouped=kept)
