"""The ways in which a safetensors checkpoint stores one matrix. docs/models.md lists them."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from intelgemm import _core
from intelgemm._checkpoints.tensors import FLOATS, Tensor
from intelgemm._checkpoints.weight import Weight
from intelgemm._layers.dtypes import Array
from intelgemm._layers.quantize import Quantized

# A module's tensor by its last name, or None.
Parts = Callable[[str], Tensor | None]
# The checkpoint's quantization_config, fetched only if the tensors do not say enough.
Settings = Callable[[], dict[str, Any]]
Rows = Callable[[slice], Array]

MAIN_PARTS = ("weight", "weight_packed", "qweight", "compressed")
SIDE_PARTS = (
    *("weight_scale", "weight_scale_inv", "weight_zero_point", "weight_shape", "weight_g_idx"),
    *("input_scale", "input_zero_point", "SCB", "weight_format"),
)


def _schemes(module: str, settings: dict[str, Any]) -> list[dict[str, Any]]:
    """The compressed-tensors schemes for a module: those that name it, else those for a class."""
    named, by_class = [], []
    groups = settings.get("config_groups")
    for group in groups.values() if isinstance(groups, dict) else ():
        if (
            isinstance(group, dict)
            and isinstance(group.get("weights"), dict)
            and isinstance(group.get("targets"), list)
        ):
            for target in map(str, group["targets"]):
                try:
                    if target == module or (target.startswith("re:") and re.match(target[3:], module)):
                        named.append(group["weights"])
                except re.error as error:
                    raise ValueError(
                        f"config.json: the target {target!r} is no regular expression: {error}"
                    ) from None
                if target.isidentifier() and target[0].isupper():
                    by_class.append(group["weights"])
    return named or by_class


def _unpacked(words: Array) -> Array:
    """Four values to an int32, the first in its lowest byte, each 128 too large."""
    return (np.ascontiguousarray(words).view(np.uint8) ^ np.uint8(128)).view(np.int8)


def _packed_values(main: Tensor, parts: Parts, schemes: list[dict[str, Any]]) -> tuple[int, Rows]:
    if (
        (stored_shape := parts("weight_shape")) is None
        or stored_shape.shape != (2,)
        or stored_shape.dtype[0] != "I"
    ):
        raise main.error("lacks a weight_shape of two integers")
    oc, ic = map(int, stored_shape.read())
    if (
        main.dtype != "I32"
        or main.shape != (oc, -(-ic // 4))
        or any(scheme.get("num_bits", 8) != 8 for scheme in schemes[:1])
    ):
        raise main.error(
            f"is not 8-bit: it packs {oc} x {ic} weights into {main.dtype} of shape {list(main.shape)}"
        )
    return ic, lambda rows: _unpacked(main.read(rows))[:, :ic]


def _scale_grid(scale: Tensor, oc: int) -> Array:
    """Two-dimensional float32, with a row for each row or block of rows."""
    if len(scale.shape) > 2 or 0 in scale.shape:
        raise scale.error(f"cannot have shape {list(scale.shape)}")
    if scale.dtype in ("U8", "F8_E8M0"):
        exponents = scale.read().astype(np.int32)
        values = np.where(exponents == 255, np.nan, np.ldexp(1.0, np.minimum(exponents, 254) - 127))
    elif scale.dtype in FLOATS:
        values = scale.read()
    else:
        raise scale.error(f"must be floats, got {scale.dtype}")
    if values.ndim < 2 and values.size not in (1, oc):
        raise scale.error(f"must have 1 or {oc} values, got {values.size}")
    with np.errstate(all="ignore"):
        return values.astype(np.float32).reshape(len(values) if values.ndim else 1, -1)


def _block_size(
    scale: Tensor, grid: Array, oc: int, ic: int, module: str, settings: Settings
) -> tuple[int, int]:
    """Never from the ratio of the shapes, which edge blocks make wrong."""
    if grid.shape in ((1, 1), (oc, 1)):
        return oc // len(grid), ic
    sizes = [settings().get("weight_block_size")]
    for scheme in _schemes(module, settings()):
        sizes += [scheme.get("block_structure"), [1, scheme.get("group_size")]]
    for size in sizes:
        usable = (
            isinstance(size, list) and len(size) == 2 and all(type(side) is int and side > 0 for side in size)
        )
        if usable and size and grid.shape == (-(-oc // size[0]), -(-ic // size[1])):
            return min(size[0], oc), min(size[1], ic)
    raise scale.error(
        f"has shape {list(scale.shape)} for {oc} x {ic} weights, and config.json gives no block or group "
        "size that fits"
    )


def _zero_points(stored: Tensor | None, grid: Array, packed: bool) -> Array | None:
    if stored is None:
        return None
    zeros = stored.read()
    if packed and stored.dtype == "I32" and zeros.shape == (-(-len(grid) // 4), grid.shape[1]):
        zeros = _unpacked(zeros.T)[:, : len(grid)].T
    if zeros.size != grid.size:
        raise stored.error(f"must have its scale's shape, {list(grid.shape)}, got {list(stored.shape)}")
    return values if (values := zeros.astype(np.float32).reshape(grid.shape)).any() else None


def _scaled(main: Tensor, ic: int, values: Rows, module: str, parts: Parts, settings: Settings) -> Weight:
    oc, is_fp8 = main.shape[0], main.dtype.startswith("F8")
    if (scale := parts("weight_scale") or parts("weight_scale_inv") or parts("SCB")) is None:
        raise main.error(
            f"is {main.dtype} but lacks a scale: there is no weight_scale, weight_scale_inv or SCB"
        )
    Weight(main, oc, ic, "", values)  # checks the sizes before they size anything
    grid, name = _scale_grid(scale, oc), "FP8" if is_fp8 else "packed int8" if main.dtype == "I32" else "int8"
    if scale.name.endswith(".SCB"):
        if (layout := parts("weight_format")) and layout.read().any():
            raise layout.error("names an old GPU layout; save the model again with a current bitsandbytes")
        grid, name = grid / np.float32(127), "bitsandbytes int8"
    height, width = _block_size(scale, grid, oc, ic, module, settings)
    zeros = _zero_points(parts("weight_zero_point"), grid, main.dtype == "I32")
    groups = np.arange(ic) // width
    if (order := parts("weight_g_idx")) and not ((reordered := order.read()) == -1).all():
        if (
            order.dtype[0] != "I"
            or order.shape != (ic,)
            or reordered.min() < 0
            or reordered.max() >= grid.shape[1]
        ):
            raise order.error(f"must give each of {ic} columns one of {grid.shape[1]} groups")
        groups = reordered

    def spread(table: Array, rows: slice) -> Array:
        own = table[np.arange(*rows.indices(oc)) // height]
        return own if own.shape[1] == 1 else own[:, groups]

    def floats(rows: slice) -> Array:
        centred = values(rows).astype(np.float32) - (0 if zeros is None else spread(zeros, rows))
        return np.asarray(centred * spread(grid, rows))

    def exact(rows: slice) -> Quantized:
        return values(rows), spread(grid, rows)[:, 0]

    by = "channel" if (height, width) == (1, ic) else f"block of {height} x {width}"
    by = "tensor" if grid.size == 1 and oc > 1 else by
    name += f", a scale for each {by}" + ("" if zeros is None else ", with zero points")
    return Weight(main, oc, ic, name, floats, exact if not is_fp8 and zeros is None and width == ic else None)


def decode(
    main: Tensor, module: str, parts: Parts, settings: Settings, transposed: Callable[[], bool]
) -> Weight:
    part = main.name.rpartition(".")[2]
    if part in ("qweight", "compressed"):
        raise main.error("is in a GPTQ, AWQ or sparse format, which intelgemm does not read")
    if len(main.shape) != 2:
        raise main.error(f"must be a matrix, got shape {list(main.shape)}")
    oc, ic = main.shape
    if main.dtype in FLOATS and part == "weight":
        if not transposed():
            return Weight(main, oc, ic, main.dtype, main.read)
        whole: list[Array] = []  # its rows are the file's columns, so it is read once and kept

        def columns(rows: slice) -> Array:
            whole[:] = whole or [main.read().T]
            return whole[0][rows]

        return Weight(main, ic, oc, f"{main.dtype}, stored as [ic, oc]", columns)
    transforms = settings().get("transform_config")
    if isinstance(transforms, dict) and transforms.get("config_groups"):
        raise main.error(
            "needs the rotations in config.json's transform_config, which intelgemm does not apply"
        )
    if part == "weight_packed":
        ic, values = _packed_values(main, parts, _schemes(module, settings()))
    elif main.dtype in ("I8", "F8_E4M3", "F8_E5M2"):
        values = main.read
    else:
        raise main.error(f"is {main.dtype}; intelgemm reads floats, int8 and FP8")
    with _core.DefaultFloatMode():
        return _scaled(main, ic, values, module, parts, settings)
