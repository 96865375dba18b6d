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
    """Each `run` bytes hold several runs of values, the first in their lowest bits."""
    runs = data.reshape(*data.shape[:-1], data.shape[-1] // run, 1, run)
    fields: Array = runs >> np.arange(0, 8, bits, dtype=np.uint8)[:, None] & np.uint8((1 << bits) - 1)
    return fields.reshape(*data.shape[:-1], data.shape[-1] * 8 // bits)


def _small(blocks: Array) -> Fields:
    names, codes = blocks.dtype.names or (), _fields_of(blocks["low"], 4, 16)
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
    number: int
    weights: int
    format: str
    group_size: int
    fields: Callable[[Array], Fields]
    dtype: np.dtype[Any]

    @property
    def traits(self) -> _core.Traits:
        return _core.FORMATS[self.format]

    def floats(self, blocks: Array) -> Array:
        return self.groups(blocks).to_float()

    def groups(self, blocks: Array) -> Groups:
        """Of [rows, blocks]."""
        rows, ic, centre = len(blocks), blocks.shape[1] * self.weights, 1 << self.traits.bits - 1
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
    """A number is that many bytes."""
    return np.dtype([(name, ("u1", kind) if type(kind) is int else kind) for name, kind in fields.items()])


_HALF = "<f2"
_K: dict[str, int | str] = {"scale": _HALF, "minimum": _HALF, "factors": 12}
BLOCK_TYPES = {
    "Q4_0": BlockType(2, 32, "4-bit", 32, _small, _layout(scale=_HALF, low=16)),
    "Q4_1": BlockType(3, 32, "4-bit", 32, _small, _layout(scale=_HALF, minimum=_HALF, low=16)),
    "Q5_0": BlockType(6, 32, "5-bit", 32, _small, _layout(scale=_HALF, high=4, low=16)),
    "Q5_1": BlockType(7, 32, "5-bit", 32, _small, _layout(scale=_HALF, minimum=_HALF, high=4, low=16)),
    "Q8_0": BlockType(8, 32, "8-bit", 32, _q8, _layout(scale=_HALF, low=32)),
    "Q4_K": BlockType(12, 256, "4-bit", 32, _q4_or_q5_k, _layout(**_K, low=128)),
    "Q5_K": BlockType(13, 256, "5-bit", 32, _q4_or_q5_k, _layout(**_K, high=32, low=128)),
    "Q6_K": BlockType(14, 256, "6-bit", 16, _q6_k, _layout(low=128, high=64, factors="16i1", scale=_HALF)),
    "MXFP4": BlockType(39, 32, "fp4", 32, _small, _layout(exponent="u1", low=16)),
    "Q2_K": BlockType(10, 256, "2-bit", 16, _q2_k, _layout(factors=16, low=64, scale=_HALF, minimum=_HALF)),
    "Q3_K": BlockType(11, 256, "3-bit", 16, _q3_k, _layout(high=32, low=64, factors=8, top=4, scale=_HALF)),
    "IQ4_NL": BlockType(20, 32, "iq4", 32, _small, _layout(scale=_HALF, low=16)),
    "IQ4_XS": BlockType(23, 256, "iq4", 32, _iq4_xs, _layout(scale=_HALF, top=2, factors=4, low=128)),
}
_WIDENED = {"IQ2_XXS": (16, 66), "IQ2_XS": (17, 74), "IQ3_XXS": (18, 98), "IQ1_S": (19, 50)}
_WIDENED |= {"IQ3_S": (21, 110), "IQ2_S": (22, 82), "IQ1_M": (29, 56), "TQ1_0": (34, 54), "TQ2_0": (35, 66)}
WIDENED_TYPES = {name: WidenedType(code, 256, _layout(data=size)) for name, (code, size) in _WIDENED.items()}
WIDENED_TYPES["NVFP4"] = WidenedType(40, 64, _layout(data=36))
QUANTIZED_TYPES: dict[str, BlockType | WidenedType] = {**BLOCK_TYPES, **WIDENED_TYPES}
