"""The safetensors container. Its own NumPy loader cannot read FP8, or write a file piece by piece."""

import json
from collections.abc import Iterable
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

from intelgemm._base.files import json_object
from intelgemm._files.gguf_blocks import QUANTIZED_TYPES
from intelgemm._files.places import refuse_placeholder
from intelgemm._files.tensors import DTYPES, MAX_DIMENSIONS, Tensor, stamp_of

MAX_HEADER_BYTES = 100_000_000


def _sizes(values: Any, most: int) -> bool:
    is_short_list = isinstance(values, list) and len(values) <= most
    return is_short_list and all(type(v) is int and 0 <= v < 1 << 60 for v in values)


def read_header(path: Path) -> dict[str, Tensor]:
    with path.open("rb") as file:
        _, size, _ = stamp = stamp_of(file)
        refuse_placeholder(path, head := file.read(32))
        length = int.from_bytes(head[:8], "little")
        if length > MAX_HEADER_BYTES:
            raise ValueError(f"{path} is not a safetensors or GGUF file: its header takes {length} bytes")
        if 8 + length > size:
            raise ValueError(f"{path} is cut short: it has {size} bytes, and its header ends at {8 + length}")
        file.seek(8)
        header = json_object(file.read(length), f"{path}: the header")
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        fields = entry if isinstance(entry, dict) else {}
        dtype, shape, offsets = (fields.get(key, ()) for key in ("dtype", "shape", "data_offsets"))
        is_range = _sizes(offsets, 2) and len(offsets) == 2
        if not (isinstance(dtype, str) and _sizes(shape, MAX_DIMENSIONS) and is_range):
            raise ValueError(f"{path}: the entry for {name} needs a dtype, a shape and two data_offsets")
        tensors[name] = tensor = Tensor(path, name, dtype, tuple(shape), 8 + length + offsets[0], stamp)
        if dtype in QUANTIZED_TYPES or (dtype in DTYPES and tensor.nbytes != offsets[1] - offsets[0]):
            raise tensor.error(f"has {offsets[1] - offsets[0]} bytes, not {dtype} of shape {shape}")
        if (end := 8 + length + offsets[1]) > size:
            raise ValueError(f"{path} is cut short: it has {size} bytes, and {name} ends at {end}")
    return tensors


def write_header(file: BinaryIO, tensors: Iterable[tuple[str, str, tuple[int, ...]]]) -> dict[str, int]:
    """Takes each tensor's name, dtype and shape. Returns where in the file its data belongs."""
    header: dict[str, Any] = {}
    end = 0
    for name, dtype, shape in sorted(tensors, key=lambda each: -DTYPES[each[1]].itemsize):  # so they align
        start, end = end, end + prod(shape) * DTYPES[dtype].itemsize
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps({"__metadata__": {"format": "pt"}, **header}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    return {name: 8 + len(text) + entry["data_offsets"][0] for name, entry in header.items()}
