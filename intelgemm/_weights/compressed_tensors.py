"""The tensors and the settings of a checkpoint in the compressed-tensors format."""

import os
from collections.abc import Callable, Sequence

import numpy as np

from intelgemm._base.checks import Json
from intelgemm._files import names
from intelgemm._files.safetensors import Entry
from intelgemm._files.weight import Weight
from intelgemm._files.writing import Item
from intelgemm._layers.dtypes import BFLOAT16, Array
from intelgemm._planning.precision import Precision
from intelgemm._weights import rounding
from intelgemm._weights.recipe import Holding, Method

_SYMMETRIC_INT8 = {"num_bits": 8, "type": "int", "symmetric": True}
_W8A8 = {
    "targets": ["Linear"],
    "format": "int-quantized",
    "weights": _SYMMETRIC_INT8 | {"strategy": "channel", "dynamic": False},
    "input_activations": _SYMMETRIC_INT8 | {"strategy": "token", "dynamic": True},
}
_ROUTED_EXPERTS = r"re:.*\.experts\.\d+\..*"


def _into_words(integers: Array, bits: int) -> Array:
    """The bytes of int32 words, with half their range added to the values."""
    per_word = 32 // bits
    codes = integers.view(np.uint8) + np.uint8(1 << bits - 1)
    codes = np.pad(codes, ((0, 0), (0, -integers.shape[1] % per_word)))
    return codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4


def _plain_int8(weight: Weight) -> list[Array]:
    rows = rounding.to_int8(weight)
    return [rows.integers, rows.scales]


def _packed_int8(weight: Weight) -> list[Array]:
    rows = rounding.to_int8(weight)
    return [_into_words(rows.integers, 8), rows.scales, np.array([weight.oc, weight.ic], np.int64)]


def _packed_groups(weight: Weight, holding: Holding) -> list[Array]:
    bits, _ = holding.precision.for_floats

    def pack_block(rows: slice) -> tuple[Array, Array]:
        groups = rounding.to_groups(weight, holding, rows)
        return _into_words(groups.integers, bits), groups.scales.astype(BFLOAT16)

    words, scales = zip(*weight.map_blocks(pack_block, len(os.sched_getaffinity(0))), strict=True)
    return [np.concatenate(words), np.concatenate(scales), np.array([weight.oc, weight.ic], np.int64)]


def quantized_item(module: str, oc: int, ic: int, holding: Holding, read: Callable[[], Weight]) -> Item:
    """`read` gives the weight when its turn comes. One that was kept would hold on to what it has decoded."""
    bits, group_size = holding.precision.for_floats
    words = Entry(f"{module}.weight_packed", "I32", (oc, -(-ic * bits // 32)))
    shape = Entry(f"{module}.weight_shape", "I64", (2,))
    if holding.method is Method.ROUND_TO_GROUPS and group_size:
        scales = Entry(f"{module}.weight_scale", "BF16", (oc, ic // group_size))
        return Item(module, [words, scales, shape], lambda: _packed_groups(read(), holding))
    scales = Entry(f"{module}.weight_scale", "F32", (oc, 1))
    if names.is_routed_expert(module):  # transformers reads those only in the packed format
        return Item(module, [words, scales, shape], lambda: _packed_int8(read()))
    return Item(module, [Entry(f"{module}.weight", "I8", (oc, ic)), scales], lambda: _plain_int8(read()))


def _schemes(precision: Precision, has_experts: bool) -> tuple[str, Json]:
    """The overall format, and the `config_groups`."""
    bits, group_size = precision.for_floats
    if group_size:
        weights = _SYMMETRIC_INT8 | {"num_bits": bits, "group_size": group_size}
        weights |= {"strategy": "group", "dynamic": False}
        targets = ["Linear", _ROUTED_EXPERTS] if has_experts else ["Linear"]
        return "pack-quantized", {
            "group_0": {"targets": targets, "format": "pack-quantized", "weights": weights}
        }
    if has_experts:
        experts = _W8A8 | {"targets": [_ROUTED_EXPERTS], "format": "pack-quantized"}
        return "mixed-precision", {"group_0": _W8A8, "experts": experts}
    return "int-quantized", {"group_0": _W8A8}


def _ignored(left_float: Sequence[str]) -> list[str]:
    modules = [module for module in left_float if not names.is_embedding(module)]
    # A base model's checkpoint lacks the prefix that its modules get inside a model with a head.
    patterns = ["re:.*\\." + module.replace(".", "\\.") + "$" for module in modules if "." in module]
    if any(module.endswith((".gate", ".router")) for module in left_float):
        patterns.append(r"re:.*\.(gate|router)$")  # transformers renames some routers as it loads them
    return modules + patterns


def quantization_config(precision: Precision, quantized: Sequence[str], left_float: Sequence[str]) -> Json:
    """The two lists are of modules."""
    overall_format, schemes = _schemes(precision, has_experts=any(map(names.is_routed_expert, quantized)))
    return {
        "quant_method": "compressed-tensors",
        "format": overall_format,
        "quantization_status": "compressed",
        "config_groups": schemes,
        "ignore": _ignored(left_float),
    }
