"""NumPy's types, as the extension knows them."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from intelgemm import _core

Array = NDArray[Any]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
DTYPE_CODES: dict[np.dtype[Any], int] = {np.dtype(name): code for code, name in enumerate(_core.DTYPES)}


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def is_float(dtype: np.dtype[Any]) -> bool:
    return np.issubdtype(dtype, np.floating) or dtype == BFLOAT16
