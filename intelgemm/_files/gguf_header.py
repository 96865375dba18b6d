"""The header of a GGUF file. The `gguf` package would build a NumPy array for each token in it."""

import os
import struct
from pathlib import Path
from typing import Any, BinaryIO

from intelgemm._files.gguf_blocks import QUANTIZED_TYPES
from intelgemm._files.places import refuse_placeholder
from intelgemm._files.tensors import DTYPES, MAX_DIMENSIONS, Tensor, stamp_of

MAGIC = b"GGUF"
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_TENSOR_TYPES = {kind.number: name for name, kind in QUANTIZED_TYPES.items()}
_TENSOR_TYPES |= {0: "F32", 1: "F16", 28: "F64", 30: "BF16", 9: "Q8_1", 15: "Q8_K"}
_MAX_ENTRIES, _MAX_ITEMS, _MAX_TEXT, _MAX_EXPERTS = 1 << 20, 1 << 24, 1 << 27, 1 << 16


class _Reader:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path, self.file, self.size = path, file, os.fstat(file.fileno()).st_size

    def require(self, count: int) -> None:
        if count > self.size - self.file.tell():
            raise ValueError(f"{self.path} is cut short: its header runs past its {self.size} bytes")

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def count(self, code: str, most: int, what: str) -> int:
        if (count := int(self.number(code))) > most:
            raise ValueError(f"{self.path} claims {count} {what}, and the limit is {most}")
        return count

    def take(self, count: int) -> bytes:
        self.require(count)
        return self.file.read(count)

    def string(self) -> str:
        self.require(length := self.number("Q"))
        if length > _MAX_TEXT:
            raise ValueError(f"{self.path} claims a string of {length} bytes, and the limit is {_MAX_TEXT}")
        return self.file.read(length).decode(errors="replace")

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in _NUMBERS:
            return self.number(_NUMBERS[kind])
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY or depth > 4:
            raise ValueError(f"{self.path} has a metadata value of unknown type {kind}")
        inner, count = self.number("I"), self.count("Q", _MAX_ITEMS, "items in an array")
        if code := _NUMBERS.get(inner):
            return list(struct.unpack(f"<{count}{code}", self.take(count * struct.calcsize(code))))
        self.require(8 * count)
        return [self.value(inner, depth + 1) for _ in range(count)]


def read_header(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The metadata, and the tensors with their shapes outermost first."""
    with path.open("rb") as file:
        reader, stamp = _Reader(path, file), stamp_of(file)
        refuse_placeholder(path, head := file.read(32))
        if not head.startswith(MAGIC):
            raise ValueError(f"{path} is not a GGUF file")
        file.seek(len(MAGIC))
        if (version := reader.number("I")) not in (2, 3):
            raise ValueError(f"{path} is GGUF version {version}; we read little-endian versions 2 and 3")
        tensor_count = reader.count("Q", _MAX_ENTRIES, "tensors")
        value_count = reader.count("Q", _MAX_ENTRIES, "metadata values")
        metadata = {reader.string(): reader.value(reader.number("I")) for _ in range(value_count)}
        entries = []
        for _ in range(tensor_count):
            name = reader.string()
            dimensions = reader.count("I", MAX_DIMENSIONS, f"dimensions for {name}")
            sizes = [reader.number("Q") for _ in range(dimensions)]
            entries.append((name, tuple(reversed(sizes)), reader.number("I"), reader.number("Q")))
        if type(alignment := metadata.get("general.alignment", 32)) is not int or alignment < 1:
            raise ValueError(f"{path}: general.alignment must be a positive integer, got {alignment!r}")
        start = file.tell() + -file.tell() % alignment

    tensors = {}
    for name, shape, kind, offset in entries:
        dtype = _TENSOR_TYPES.get(kind, f"GGUF type {kind}")
        tensors[name] = tensor = Tensor(path, name, dtype, shape, start + offset, stamp)
        block = QUANTIZED_TYPES[dtype].weights if dtype in QUANTIZED_TYPES else 1
        if not shape or 0 in shape or shape[-1] % block or (len(shape) == 3 and shape[0] > _MAX_EXPERTS):
            raise tensor.error(f"cannot be {dtype} of shape {list(shape)}")
        if dtype in (*DTYPES, *QUANTIZED_TYPES) and (end := tensor.offset + tensor.nbytes) > reader.size:
            raise ValueError(f"{path} is cut short: it has {reader.size} bytes, and {name} ends at {end}")
    return metadata, tensors
