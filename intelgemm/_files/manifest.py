"""The file that describes a prepared model, and how integers are stored. docs/low-bit.md has the format."""

import re
import zlib
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from intelgemm._layers.dtypes import Array

NAME = "prepared.json"
VERSION = 1
FLOATS = "floats"  # the format of a matrix that is not rounded

_Size = Annotated[int, msgspec.Meta(ge=1)]


def file_name(number: int) -> str:
    return f"prepared-{number:05}.safetensors"


def is_part(name: str) -> bool:
    """Whether a file belongs to a prepared model."""
    return name == NAME or bool(re.fullmatch(r"prepared-\d{5}\.safetensors", name))


class Record(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """One matrix. The fields from `values` on name tensors."""

    module: str
    half: int | None = None
    oc: _Size
    ic: _Size
    format: str
    group_size: _Size | None = None
    is_rotated: bool = False
    values: str
    scales: str | None = None
    offsets: str | None = None
    order: str | None = None
    bias: str | None = None
    column_factors: str | None = None
    row_divisors: str | None = None
    input_factors: str | None = None
    norm_divisors: str | None = None


class Manifest(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    version: int = VERSION
    bits: int  # of the most weights in its layers
    is_low_bit: bool
    is_from_gguf: bool
    tables: dict[str, list[int]]  # for each format that has one, the value of each code
    files: list[str]
    side_files: dict[str, int]  # the CRC-32 of each that holds settings or a vocabulary
    vectors: list[str]
    matrices: list[Record]
    # The attention layers that the trial gave two planes, by their number among those with a cache.
    uneven_attentions: list[int] | msgspec.UnsetType = msgspec.UNSET
    crc32: int = 0  # of its compact JSON, with 0 in this place

    def checksum(self) -> int:
        return zlib.crc32(msgspec.json.encode(msgspec.structs.replace(self, crc32=0)))

    def encoded(self) -> bytes:
        return msgspec.json.encode(msgspec.structs.replace(self, crc32=self.checksum()))


class _Versioned(msgspec.Struct):
    version: int


def read_manifest(path: Path) -> Manifest:
    data = path.read_bytes()
    try:
        version = msgspec.json.decode(data, type=_Versioned).version
        manifest = msgspec.json.decode(data, type=Manifest) if version == VERSION else None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} is damaged: {error!s:.200}") from None
    if manifest is None:
        raise ValueError(f"{path} has version {version} of its format, and this intelgemm reads {VERSION}")
    if manifest.crc32 != manifest.checksum():
        raise ValueError(f"{path} is damaged: it does not match its checksum")
    return manifest


def _field_widths(bits: int) -> list[int]:
    """The widths of the fields into which a code is cut, from its lowest bit up."""
    return [width for width in (8, 4, 2, 1) if bits & width]


def stored_width(ic: int, bits: int) -> int:
    """The bytes of a row."""
    return -(-ic // 8) * bits


def to_bytes(integers: Array, bits: int) -> Array:
    """Packs each row. A field of w bits cuts it into 8 / w equal runs, which share bytes."""
    oc, ic = integers.shape
    codes = np.zeros((oc, -(-ic // 8) * 8), np.uint8)
    codes[:, :ic] = integers.view(np.uint8) + np.uint8(1 << bits - 1)
    parts = []
    for width in _field_widths(bits):
        runs = (codes & np.uint8((1 << width) - 1)).reshape(oc, 8 // width, -1)
        parts.append(np.bitwise_or.reduce(runs << np.arange(0, 8, width, dtype=np.uint8)[:, None], axis=1))
        codes >>= np.uint8(width % 8)
    return np.concatenate(parts, axis=1)
