"""The ways in which a safetensors checkpoint stores one matrix. docs/checkpoints.md lists them."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from intelgemm import _core
from intelgemm._files import fp4, gptq
from intelgemm._files.gptq import fields_of, groups_of
from intelgemm._files.tensors import FLOATS, Tensor
from intelgemm._files.weight import Direct, Grouped, Weight
from intelgemm._layers.dtypes import Array
from intelgemm._layers.groups import Groups
from intelgemm._layers.quantize import Quantized
from intelgemm._planning.precision import integers_of

# A module's tensor by its last name, or None.
Parts = Callable[[str], Tensor | None]
Settings = dict[str, Any]  # the checkpoint's quantization_config
Rows = Callable[[slice], Array]

MAIN_PARTS = ("weight", "weight_packed", "qweight", "compressed")
SIDE_PARTS = """weight_scale weight_scale_inv weight_zero_point weight_shape weight_g_idx input_scale
input_zero_point SCB weight_format qzeros scales g_idx weight_global_scale weight_scale_2 input_global_scale
""".split()


def _schemes(module: str, settings: dict[str, Any]) -> list[dict[str, Any]]:
    """The compressed-tensors schemes for a module: those that name it, else those for a class."""
    named, by_class = [], []
    groups = settings.get("config_groups")
    for group in groups.values() if isinstance(groups, dict) else ():
        if type(group) is dict and type(group.get("weights")) is dict and type(group.get("targets")) is list:
            for target in map(str, group["targets"]):
                try:
                    if target == module or (target.startswith("re:") and re.match(target[3:], module)):
                        named.append(group["weights"])
                except re.error as error:
                    problem = f"the target {target!r} is no regular expression: {error}"
                    raise ValueError(f"config.json: {problem}") from None
                if target.isidentifier() and target[0].isupper():
                    by_class.append(group["weights"])
    return named or by_class


def _unpacked(words: Array, bits: int) -> Array:
    """The values are too large by half their range."""
    return (fields_of(words, bits) - np.uint8(1 << bits - 1)).view(np.int8)


def _packed_values(main: Tensor, parts: Parts, bits: Any) -> tuple[int, int, Rows]:
    """Its ic, its bits and its rows."""
    stored_shape = parts("weight_shape")
    if stored_shape is None or stored_shape.shape != (2,) or stored_shape.dtype[0] != "I":
        raise main.error("lacks a weight_shape of two integers")
    oc, ic = map(int, stored_shape.read())
    fitting = [each for each in (8, 4) if bits in (None, each) and main.shape == (oc, -(-ic * each // 32))]
    if main.dtype != "I32" or not fitting:
        packing = f"it packs {oc} x {ic} weights into {main.dtype} of shape {list(main.shape)}"
        raise main.error(f"is {f'{bits}-bit, and ' if bits else ''}not 8-bit or 4-bit: {packing}")
    return ic, fitting[0], lambda rows: _unpacked(main.read(rows), fitting[0])[:, :ic]


def _scale_grid(scale: Tensor, oc: int) -> Array:
    """Two-dimensional float32, with a row for each row or block of rows."""
    if len(scale.shape) > 2 or 0 in scale.shape:
        raise scale.error(f"cannot have shape {list(scale.shape)}")
    if scale.dtype not in (*FLOATS, "U8", "F8_E8M0"):
        raise scale.error(f"must be floats, got {scale.dtype}")
    values = fp4.as_scales(scale.dtype, scale.read())
    if values.ndim < 2 and values.size not in (1, oc):
        raise scale.error(f"must have 1 or {oc} values, got {values.size}")
    with np.errstate(all="ignore"):
        grid = values.astype(np.float32).reshape(len(values) if values.ndim else 1, -1)
        return grid / np.float32(127) if scale.name.endswith(".SCB") else grid  # SCB is a row's largest


def _block_size(scale: Tensor, grid: Array, oc: int, ic: int, sizes: list[Any]) -> tuple[int, int]:
    """Never from the ratio of the shapes, which edge blocks make wrong."""
    if grid.shape in ((1, 1), (oc, 1)):
        return oc // len(grid), ic
    for size in sizes:
        usable = type(size) is list and len(size) == 2 and all(type(one) is int and one > 0 for one in size)
        if usable and size and grid.shape == (-(-oc // size[0]), -(-ic // size[1])):
            return min(size[0], oc), min(size[1], ic)
    problem = "config.json gives no block or group size that fits"
    raise scale.error(f"has shape {list(scale.shape)} for {oc} x {ic} weights, and {problem}")


def _zero_points(stored: Tensor | None, grid: Array, bits: int) -> Array | None:
    if stored is None:
        return None
    zeros = stored.read()
    if bits and stored.dtype == "I32" and zeros.shape == (-(-len(grid) * bits // 32), grid.shape[1]):
        zeros = _unpacked(zeros.T, bits)[:, : len(grid)].T
    if zeros.size != grid.size:
        raise stored.error(f"must have its scale's shape, {list(grid.shape)}, got {list(stored.shape)}")
    return values if (values := zeros.astype(np.float32).reshape(grid.shape)).any() else None


def _scaled(main: Tensor, ic: int, bits: int, values: Rows, parts: Parts, sizes: list[Any]) -> Weight:
    """`sizes` are those that the settings allow for a block of weights with one scale."""
    oc, is_fp8 = main.shape[0], main.dtype.startswith("F8")
    if (scale := parts("weight_scale") or parts("weight_scale_inv") or parts("SCB")) is None:
        raise main.error(f"is {main.dtype} but lacks a scale: no weight_scale, weight_scale_inv or SCB")
    Weight(main, oc, ic, "", values)  # checks the sizes before they size anything
    grid, name = _scale_grid(scale, oc), "FP8" if is_fp8 else f"{'packed ' * (main.dtype == 'I32')}int{bits}"
    if scale.name.endswith(".SCB"):
        if (layout := parts("weight_format")) and layout.read().any():
            raise layout.error("names an old GPU layout; save the model again with a current bitsandbytes")
        name = "bitsandbytes int8"
    height, width = _block_size(scale, grid, oc, ic, sizes)
    zeros = _zero_points(parts("weight_zero_point"), grid, bits * (main.dtype == "I32"))
    groups = np.arange(ic) // width
    if (order := parts("weight_g_idx")) and not ((reordered := order.read()) == -1).all():
        if order.dtype[0] != "I" or order.shape != (ic,) or not np.isin(reordered, groups).all():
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

    def kept(rows: slice) -> Groups:
        own = np.arange(*rows.indices(oc)) // height
        integers, offsets = values(rows), None if zeros is None else -zeros[own] * grid[own]
        if bits < 8 and (integers >> bits - 1 != integers >> 7).any():
            raise main.error(f"holds values that do not fit the {bits} bits which config.json gives")
        return groups_of(main, bits, width, integers, grid[own], offsets, groups)

    by = "channel" if (height, width) == (1, ic) else f"block of {height} x {width}"
    by = "tensor" if grid.size == 1 and oc > 1 else by
    name += f", a scale for each {by}" + ("" if zeros is None else ", with zero points")
    is_exact = not is_fp8 and bits == 8 and zeros is None and width == ic
    is_direct = main.dtype != "I32" and zeros is None and not order and (is_fp8 or is_exact)
    grouped = None if is_fp8 else Grouped(integers_of(bits), None if width == ic else width, kept)
    direct = Direct(main, np.ascontiguousarray(grid), height, width) if is_direct else None
    return Weight(main, oc, ic, name, floats, exact if is_exact else None, grouped, direct)


def from_columns(main: Tensor, first: int = 0, step: int = 1) -> Weight:
    """Its rows are every `step`-th of the file's columns, so the tensor is read once and kept."""
    whole, (ic, oc) = cache(lambda: main.read().T[first::step]), main.shape
    return Weight(main, oc // step, ic, f"{main.dtype}, stored as [ic, oc]", lambda rows: whole()[rows])


def decode(
    main: Tensor, part: str, module: str, parts: Parts, settings: Settings, transposed: Callable[[], bool]
) -> Weight:
    if part == "compressed":
        raise main.error("is in a sparse format, which intelgemm does not read")
    if len(main.shape) != 2:
        raise main.error(f"must be a matrix, got shape {list(main.shape)}")
    if part == "qweight":
        return gptq.decode(main, parts, settings)
    oc, ic = main.shape
    if main.dtype in FLOATS and part == "weight":
        if transposed():
            return from_columns(main)
        direct = None if main.dtype == "F64" else Direct(main)
        return Weight(main, oc, ic, main.dtype, main.read, direct=direct)
    scheme = next(iter(_schemes(module, settings)), {})
    if (part == "weight_packed" and scheme.get("type") == "float") or parts("weight_scale_2"):
        return fp4.decode(main, parts)
    if part == "weight_packed":
        ic, bits, values = _packed_values(main, parts, scheme.get("num_bits"))
    elif main.dtype in ("I8", "F8_E4M3", "F8_E5M2"):
        bits, values = 4 if main.dtype == "I8" and scheme.get("num_bits") == 4 else 8, main.read
    else:
        raise main.error(f"is {main.dtype}; intelgemm reads floats, int8 and FP8")
    sizes = [settings.get("weight_block_size")]
    for scheme in _schemes(module, settings):
        sizes += [scheme.get("block_structure"), [1, scheme.get("group_size")]]
    with _core.DefaultFloatMode():
        return _scaled(main, ic, bits, values, parts, sizes)
