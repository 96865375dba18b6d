"""GGUF's quantized types. Each stores a row as blocks of 32 or 256 weights, with their scales."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from intelgemm import _core
from intelgemm._layers.dtypes import Array
from intelgemm._layers.groups import Groups

# The blocks' codes, and the scale and the minimum of each group. A weight is scale * code + minimum.
Fields = tuple[Array, Array, Array | None]


def _fields_of(data: Array, bits: int, run: int) -> Array:
    """Unpacks values of so many bits. In each `run` bytes, the lowest bits of all come first, and so on."""
    runs = data.reshape(*data.shape[:-1], data.shape[-1] // run, 1, run)
    fields: Array = runs >> np.arange(0, 8, bits, dtype=np.uint8)[:, None] & np.uint8((1 << bits) - 1)
    return fields.reshape(*data.shape[:-1], data.shape[-1] * 8 // bits)


def _one_group(blocks: Array) -> Fields:
    """For the types whose block is one group of 32."""
    names = blocks.dtype.names or ()
    codes = _fields_of(blocks["low"], 4, 16)
    if "high" in names:
        codes |= np.unpackbits(blocks["high"], axis=-1, bitorder="little") << 4
    if "exponent" in names:  # halved, since the integers are twice the values
        return codes, np.ldexp(np.float32(1), blocks["exponent"].astype(np.int32) - 128), None
    return codes, blocks["scale"], blocks["minimum"] if "minimum" in names else None


def _q8(blocks: Array) -> Fields:
    return blocks["low"] ^ np.uint8(128), blocks["scale"], None


def _q4_or_q5_k(blocks: Array) -> Fields:
    codes = _fields_of(blocks["low"], 4, 32)
    if "high" in (blocks.dtype.names or ()):
        codes |= _fields_of(blocks["high"], 1, 32) << 4
    first, second, rest = np.split(blocks["factors"], 3, axis=-1)
    scales = np.concatenate([first & 63, rest & 15 | first >> 6 << 4], axis=-1)
    minimums = np.concatenate([second & 63, rest >> 4 | second >> 6 << 4], axis=-1)
    scale, minimum = (blocks[name].astype(np.float32)[..., None] for name in ("scale", "minimum"))
    return codes, scales * scale, minimums * -minimum


def _q6_k(blocks: Array) -> Fields:
    codes = _fields_of(blocks["low"], 4, 64) | _fields_of(blocks["high"], 2, 32) << 4
    return codes, blocks["factors"] * blocks["scale"].astype(np.float32)[..., None], None


def _q2_k(blocks: Array) -> Fields:
    scale, minimum = (blocks[name].astype(np.float32)[..., None] for name in ("scale", "minimum"))
    factors = blocks["factors"]
    return _fields_of(blocks["low"], 2, 32), (factors & 15) * scale, (factors >> 4) * -minimum


def _six_bit_scales(blocks: Array, low_run: int, high_run: int) -> Array:
    factors = _fields_of(blocks["factors"], 4, low_run) | _fields_of(blocks["top"], 2, high_run) << 4
    return np.asarray((factors.astype(np.float32) - 32) * blocks["scale"].astype(np.float32)[..., None])


def _q3_k(blocks: Array) -> Fields:
    codes = _fields_of(blocks["low"], 2, 32) | _fields_of(blocks["high"], 1, 32) << 2
    return codes, _six_bit_scales(blocks, 8, 4), None


def _iq4_xs(blocks: Array) -> Fields:
    return _fields_of(blocks["low"], 4, 16), _six_bit_scales(blocks, 1, 1), None


class BlockType(NamedTuple):
    """A type whose codes our kernels take."""

    number: int  # in a file's header
    weights: int  # in a block
    format: str  # ours, in cpp/formats/format.h
    group_size: int
    fields: Callable[[Array], Fields]
    dtype: np.dtype[Any]  # of a block

    @property
    def traits(self) -> _core.Traits:
        return _core.FORMATS[self.format]

    def floats(self, blocks: Array) -> Array:
        return self.groups(blocks).to_float()

    def groups(self, blocks: Array) -> Groups:
        """Decodes an array [rows, blocks]."""
        rows = len(blocks)
        ic = blocks.shape[1] * self.weights
        centre = 1 << self.traits.bits - 1
        with _core.DefaultFloatMode(), np.errstate(all="ignore"):
            codes, scales, minimums = self.fields(blocks)
            scales = scales.astype(np.float32).reshape(rows, ic // self.group_size)
            offsets = None if minimums is None else minimums.reshape(scales.shape) + centre * scales
        integers = (codes - np.uint8(centre)).view(np.int8).reshape(rows, ic)
        return Groups(self.format, self.group_size, integers, scales, offsets)


class WidenedType(NamedTuple):
    """No kernel takes its weights, so the `gguf` package turns them into floats."""

    number: int
    weights: int
    dtype: np.dtype[Any]

    def floats(self, blocks: Array) -> Array:
        import gguf

        with _core.DefaultFloatMode(), np.errstate(all="ignore"):
            return np.asarray(gguf.dequantize(blocks.view(np.uint8), gguf.GGMLQuantizationType(self.number)))


def _layout(**fields: int | str) -> np.dtype[Any]:
    """A block's dtype, from its fields in order. A field is a dtype, or a number of bytes.

    `low` and `high` hold the bits of the codes. `factors` and `top` hold those of each group's small integer
    scale, which `scale` multiplies, and of its minimum, which `minimum` multiplies.
    """
    return np.dtype([(name, ("u1", kind) if type(kind) is int else kind) for name, kind in fields.items()])


_HALF = "<f2"
# fmt: off
BLOCK_TYPES = {
    "Q4_0": BlockType(number=2, weights=32, format="4-bit", group_size=32, fields=_one_group,
                      dtype=_layout(scale=_HALF, low=16)),
    "Q4_1": BlockType(number=3, weights=32, format="4-bit", group_size=32, fields=_one_group,
                      dtype=_layout(scale=_HALF, minimum=_HALF, low=16)),
    "Q5_0": BlockType(number=6, weights=32, format="5-bit", group_size=32, fields=_one_group,
                      dtype=_layout(scale=_HALF, high=4, low=16)),
    "Q5_1": BlockType(number=7, weights=32, format="5-bit", group_size=32, fields=_one_group,
                      dtype=_layout(scale=_HALF, minimum=_HALF, high=4, low=16)),
    "Q8_0": BlockType(number=8, weights=32, format="8-bit", group_size=32, fields=_q8,
                      dtype=_layout(scale=_HALF, low=32)),
    "Q4_K": BlockType(number=12, weights=256, format="4-bit", group_size=32, fields=_q4_or_q5_k,
                      dtype=_layout(scale=_HALF, minimum=_HALF, factors=12, low=128)),
    "Q5_K": BlockType(number=13, weights=256, format="5-bit", group_size=32, fields=_q4_or_q5_k,
                      dtype=_layout(scale=_HALF, minimum=_HALF, factors=12, high=32, low=128)),
    "Q6_K": BlockType(number=14, weights=256, format="6-bit", group_size=16, fields=_q6_k,
                      dtype=_layout(low=128, high=64, factors="16i1", scale=_HALF)),
    "MXFP4": BlockType(number=39, weights=32, format="fp4", group_size=32, fields=_one_group,
                       dtype=_layout(exponent="u1", low=16)),
    "Q2_K": BlockType(number=10, weights=256, format="2-bit", group_size=16, fields=_q2_k,
                      dtype=_layout(factors=16, low=64, scale=_HALF, minimum=_HALF)),
    "Q3_K": BlockType(number=11, weights=256, format="3-bit", group_size=16, fields=_q3_k,
                      dtype=_layout(high=32, low=64, factors=8, top=4, scale=_HALF)),
    "IQ4_NL": BlockType(number=20, weights=32, format="iq4", group_size=32, fields=_one_group,
                        dtype=_layout(scale=_HALF, low=16)),
    "IQ4_XS": BlockType(number=23, weights=256, format="iq4", group_size=32, fields=_iq4_xs,
                        dtype=_layout(scale=_HALF, top=2, factors=4, low=128)),
}
# fmt: on
WIDENED_TYPES = {
    "IQ2_XXS": WidenedType(number=16, weights=256, dtype=_layout(data=66)),
    "IQ2_XS": WidenedType(number=17, weights=256, dtype=_layout(data=74)),
    "IQ3_XXS": WidenedType(number=18, weights=256, dtype=_layout(data=98)),
    "IQ1_S": WidenedType(number=19, weights=256, dtype=_layout(data=50)),
    "IQ3_S": WidenedType(number=21, weights=256, dtype=_layout(data=110)),
    "IQ2_S": WidenedType(number=22, weights=256, dtype=_layout(data=82)),
    "IQ1_M": WidenedType(number=29, weights=256, dtype=_layout(data=56)),
    "TQ1_0": WidenedType(number=34, weights=256, dtype=_layout(data=54)),
    "TQ2_0": WidenedType(number=35, weights=256, dtype=_layout(data=66)),
    "NVFP4": WidenedType(number=40, weights=64, dtype=_layout(data=36)),
}
QUANTIZED_TYPES: dict[str, BlockType | WidenedType] = {**BLOCK_TYPES, **WIDENED_TYPES}
