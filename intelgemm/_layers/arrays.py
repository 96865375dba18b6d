"""Turns the caller's arrays into what the extension takes, or says what is wrong with them."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from intelgemm import _core
from intelgemm._base import checks
from intelgemm._layers.dtypes import DTYPE_CODES, AnyDtype, Array, is_float, native


def torch_support(value: object) -> ModuleType | None:
    """The module that handles torch tensors, if this is one. It never imports torch."""
    if not isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        return None
    return sys.modules.get("intelgemm._layers.tensors") or import_module("intelgemm._layers.tensors")


def as_array(name: str, value: object) -> Array:
    """An array of numbers, which shares the memory of an array or a tensor."""
    tensors = torch_support(value)
    if tensors is not None:
        value = tensors.to_numpy(name, value)
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array, got a {type(value).__name__}: {error}") from None
    if array.dtype.kind in "OUS" and not isinstance(value, np.ndarray):
        raise TypeError(f"{name} must be an array of numbers, got {type(value).__name__}")
    return array


def activations(x: Array, ic: int | None = None) -> Array:
    """Checks x, and gives it as a contiguous [..., ic] of a dtype that the kernels read."""
    checks.of_type("x", x, np.ndarray, "an array of bfloat16, float16 or float32")
    if native(x.dtype) not in DTYPE_CODES:
        advice = "; int8 needs its scales=" if x.dtype == np.int8 else ""
        raise TypeError(f"x must be bfloat16, float16 or float32, got {x.dtype}{advice}")
    check_width(x.shape, ic)
    return np.ascontiguousarray(x, native(x.dtype))


def given_rows(x: object, scales: object, ic: int) -> tuple[Array, Array]:
    """Checks rows that are int8 already, and gives them with a float32 copy of their scales."""
    if not isinstance(x, np.ndarray) or x.dtype != np.int8:
        raise TypeError(f"scales goes with an x of int8, got {getattr(x, 'dtype', type(x).__name__)}")
    check_width(x.shape, ic)
    scales = as_array("scales", scales)
    if not is_float(scales.dtype):
        raise TypeError(f"scales must be an array of floats, got {scales.dtype}")
    if scales.shape not in (x.shape[:-1], (*x.shape[:-1], 1)):
        wanted = f"shape {list(x.shape[:-1])}, one for each row"
        raise ValueError(f"scales must have {wanted}, got {list(scales.shape)}")
    with _core.DefaultFloatMode():
        return np.ascontiguousarray(x), scales.astype(np.float32, order="C")


def result_dtype(x: Array, outs: Sequence[object], asked: AnyDtype | None) -> np.dtype[Any]:
    """The dtype that is asked for, or else out's, or else x's, or float32 for int8."""
    name = "out_dtype"
    if asked is None:
        given = next((out for out in outs if isinstance(out, np.ndarray)), None)
        if given is None:
            return x.dtype if x.dtype in DTYPE_CODES else np.dtype(np.float32)
        name = "out"
        asked = given.dtype
    with suppress(TypeError, ValueError):
        is_torch = str(asked).startswith("torch.")
        dtype = native(np.dtype(str(asked).removeprefix("torch.") if is_torch else asked))
        if dtype in DTYPE_CODES:
            return dtype
    raise TypeError(f"{name} must be bfloat16, float16 or float32, got {asked}")


def check_width(shape: tuple[int, ...], ic: int | None) -> None:
    if not shape or ic not in (None, shape[-1]):
        raise ValueError(f"x must have shape [..., {'ic' if ic is None else ic}], got {list(shape)}")


def check_out(out: Array, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    checks.of_type("out", out, np.ndarray, "a NumPy array as x is")
    if native(out.dtype) != dtype:
        raise TypeError(f"out must have the result's dtype, {dtype}, got {out.dtype}")
    if out.shape != shape:
        raise ValueError(f"out must have shape {list(shape)}, got {list(out.shape)}")
    if not out.flags.writeable:
        raise ValueError("out must be writeable, got a read-only array")
    if out.size and not out.flags.forc and _overlaps_itself(out):
        raise ValueError(f"out must have a place for each result, got strides {out.strides}")


def _overlaps_itself(array: Array) -> bool:
    """Whether two of its elements share a byte."""
    strides_and_sizes = zip(array.strides, array.shape, strict=True)
    axes = sorted((abs(stride), size) for stride, size in strides_and_sizes if size > 1)
    reach = array.itemsize  # the bytes that the axes so far span
    for stride, size in axes:
        if stride < reach:  # the axes interleave, so only the places themselves can tell
            places = reduce(np.add.outer, (step * np.arange(count) for step, count in axes))
            return bool(np.diff(np.sort(places, axis=None)).min() < array.itemsize)
        reach += stride * (size - 1)
    return False


def check_weight_shape(weight: Array) -> None:
    if weight.ndim != 2 or 0 in weight.shape:
        raise ValueError(f"weight must have shape [oc, ic], both at least 1, got {list(weight.shape)}")
    if weight.shape[1] > _core.MAX_IC:
        raise ValueError(f"weight's ic must be at most {_core.MAX_IC} for exact sums, got {weight.shape[1]}")
    if weight.shape[0] > _core.MAX_OC:
        raise ValueError(f"weight's oc must be at most {_core.MAX_OC}, got {weight.shape[0]}")


def per_channel(name: str, value: object, *shapes: tuple[int, ...]) -> NDArray[np.float32]:
    """A finite float32 copy of a scale or a bias."""
    array = as_array(name, value)
    if not is_float(array.dtype):
        raise TypeError(f"{name} must be an array of floats, got {array.dtype}")
    if array.shape not in shapes:
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"{name} must have shape {wanted}, one for each channel, got {list(array.shape)}")
    with _core.DefaultFloatMode(), np.errstate(over="ignore", invalid="ignore"):
        values = array.astype(np.float32, order="C").reshape(-1)
    finite = np.isfinite(values)
    if not finite.all():
        channel = int(np.argmin(finite))
        raise ValueError(f"{name} must be finite in float32, got {array.flat[channel]} for channel {channel}")
    return values
