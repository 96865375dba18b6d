"""The header of a GGUF file. The `gguf` package would build a NumPy array for each token in it."""

import re
import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from intelgemm import _core
from intelgemm._base.checks import Json
from intelgemm._files.open_files import Stamp, stamp_of
from intelgemm._files.places import refuse_placeholder
from intelgemm._files.tensors import DTYPES, MAX_DIMENSIONS, Tensor

MAGIC = b"GGUF"
_SPLIT = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf")
# The types of a metadata value. Those of numbers come with their codes for `struct`.
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_TENSOR_TYPES = {kind.number: name for name, kind in _core.BLOCK_TYPES.items()}
_TENSOR_TYPES |= {0: "F32", 1: "F16", 28: "F64", 30: "BF16", 9: "Q8_1", 15: "Q8_K"}
_MAX_ENTRIES = 1 << 20
_MAX_ITEMS = 1 << 24
_MAX_TEXT = 1 << 27
_MAX_EXPERTS = 1 << 16


class _Reader:
    """Reads a header's values in turn. It checks each length before it allocates for it."""

    def __init__(self, path: Path, file: BinaryIO, size: int) -> None:
        self.path = path
        self.file = file
        self.size = size
        self.position = 0

    def require(self, count: int) -> None:
        if count > self.size - self.position:
            raise ValueError(f"{self.path} is cut short: its header runs past its {self.size} bytes")

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def count(self, code: str, most: int, what: str) -> int:
        count = int(self.number(code))
        if count > most:
            raise ValueError(f"{self.path} claims {count} {what}, and the limit is {most}")
        return count

    def take(self, count: int) -> bytes:
        self.require(count)
        data = self.file.read(count)
        if len(data) < count:
            raise OSError(f"{self.path} ended while its header was read")
        self.position += count
        return data

    def string(self) -> str:
        length = self.number("Q")
        self.require(length)
        if length > _MAX_TEXT:
            raise ValueError(f"{self.path} claims a string of {length} bytes, and the limit is {_MAX_TEXT}")
        return self.take(length).decode(errors="replace")

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in _NUMBERS:
            return self.number(_NUMBERS[kind])
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY or depth > 4:
            raise ValueError(f"{self.path} has a metadata value of unknown type {kind}")
        inner = self.number("I")
        count = self.count("Q", _MAX_ITEMS, "items in an array")
        if inner in _NUMBERS:
            code = _NUMBERS[inner]
            return list(struct.unpack(f"<{count}{code}", self.take(count * struct.calcsize(code))))
        self.require(8 * count)
        return [self.value(inner, depth + 1) for _ in range(count)]


class _Entry(NamedTuple):
    name: str
    shape: tuple[int, ...]  # outermost first, which is the reverse of the file's order
    type_number: int
    offset: int


def _read_entry(reader: _Reader) -> _Entry:
    name = reader.string()
    dimensions = reader.count("I", MAX_DIMENSIONS, f"dimensions for {name}")
    sizes = [reader.number("Q") for _ in range(dimensions)]
    return _Entry(name, tuple(reversed(sizes)), type_number=reader.number("I"), offset=reader.number("Q"))


def _require_plausible(tensor: Tensor, file_size: int) -> None:
    shape = tensor.shape
    block = _core.BLOCK_TYPES[tensor.dtype].weights if tensor.dtype in _core.BLOCK_TYPES else 1
    if not shape or 0 in shape or shape[-1] % block or (len(shape) == 3 and shape[0] > _MAX_EXPERTS):
        raise tensor.error(f"cannot be {tensor.dtype} of shape {list(shape)}")
    if tensor.dtype in DTYPES or tensor.dtype in _core.BLOCK_TYPES:
        end = tensor.offset + tensor.nbytes
        if end > file_size:
            problem = f"it has {file_size} bytes, and {tensor.name} ends at {end}"
            raise ValueError(f"{tensor.path} is cut short: {problem}")


def read_header(path: Path) -> tuple[Json, dict[str, Tensor]]:
    """The metadata and the tensors."""
    with path.open("rb") as file:
        return read_header_from(file, path, stamp_of(file.fileno()))


def read_header_from(file: BinaryIO, path: Path, stamp: Stamp) -> tuple[Json, dict[str, Tensor]]:
    """As `read_header`, from a stream that need not be a file on this machine."""
    reader = _Reader(path, file, stamp.size)
    magic = reader.take(min(len(MAGIC), stamp.size))
    if magic != MAGIC:
        refuse_placeholder(path, magic + file.read(32))
        raise ValueError(f"{path} is not a GGUF file")
    version = reader.number("I")
    if version not in (2, 3):
        raise ValueError(f"{path} is GGUF version {version}; we read little-endian versions 2 and 3")
    tensor_count = reader.count("Q", _MAX_ENTRIES, "tensors")
    value_count = reader.count("Q", _MAX_ENTRIES, "metadata values")
    metadata = {reader.string(): reader.value(reader.number("I")) for _ in range(value_count)}
    entries = [_read_entry(reader) for _ in range(tensor_count)]
    header_end = reader.position

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1:
        raise ValueError(f"{path}: general.alignment must be a positive integer, got {alignment!r}")
    data_start = header_end + -header_end % alignment
    tensors = {}
    for entry in entries:
        dtype = _TENSOR_TYPES.get(entry.type_number, f"GGUF type {entry.type_number}")
        tensors[entry.name] = Tensor(path, entry.name, dtype, entry.shape, data_start + entry.offset, stamp)
        _require_plausible(tensors[entry.name], stamp.size)
    return metadata, tensors


def split_files(name: str) -> list[str]:
    """All the files of the set that this one belongs to."""
    split = _SPLIT.fullmatch(name)
    if not split:
        return [name]
    return [
        f"{split['stem']}-{index + 1:05}-of-{split['count']}.gguf" for index in range(int(split["count"]))
    ]
