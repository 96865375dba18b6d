"""NumPy's types, as the extension knows them."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from intelgemm import _core

Array = NDArray[Any]
# These have no closer type, since torch is optional and a layer gives back the kind that it was given.
ArrayOrTensor: TypeAlias = Any
AnyDtype: TypeAlias = Any  # NumPy's or torch's

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
DTYPE_CODES: dict[np.dtype[Any], int] = {np.dtype(name): code for code, name in enumerate(_core.DTYPES)}


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The same dtype in this machine's byte order."""
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def is_float(dtype: np.dtype[Any]) -> bool:
    return np.issubdtype(dtype, np.floating) or dtype == BFLOAT16


def refuse_fp8(name: str, dtype: AnyDtype) -> None:
    """FP8 values mean nothing without their scales, which come in many layouts."""
    if "float8" in str(dtype):
        advice = (
            "Turn it into float32 and multiply it by its scales, or read its checkpoint with intelgemm.load"
        )
        raise TypeError(f"{name} is {dtype}, and FP8 is not taken. {advice}")
