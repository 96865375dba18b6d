"""The safetensors container. Its own NumPy loader cannot read FP8, or write a file piece by piece."""

import json
from collections.abc import Iterable
from math import prod
from pathlib import Path
from typing import Annotated, BinaryIO, NamedTuple

import msgspec

from intelgemm import _core
from intelgemm._base.checks import Json
from intelgemm._base.files import json_object
from intelgemm._files.open_files import stamp_of
from intelgemm._files.places import refuse_placeholder
from intelgemm._files.tensors import DTYPES, MAX_DIMENSIONS, Tensor

MAX_HEADER_BYTES = 100_000_000
_LENGTH_BYTES = 8  # a file starts with its header's length


class Entry(NamedTuple):
    """A tensor that is to be written."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * DTYPES[self.dtype].itemsize


_Size = Annotated[int, msgspec.Meta(ge=0, lt=1 << 60)]


class _StoredEntry(msgspec.Struct):
    dtype: str
    shape: Annotated[tuple[_Size, ...], msgspec.Meta(max_length=MAX_DIMENSIONS)]
    data_offsets: tuple[_Size, _Size]


def read_header(path: Path) -> dict[str, Tensor]:
    with path.open("rb") as file:
        stamp = stamp_of(file.fileno())
        head = file.read(32)
        refuse_placeholder(path, head)
        length = int.from_bytes(head[:_LENGTH_BYTES], "little")
        data_start = _LENGTH_BYTES + length
        if length > MAX_HEADER_BYTES:
            raise ValueError(f"{path} is not a safetensors or GGUF file: its header takes {length} bytes")
        cut_short = f"{path} is cut short: it has {stamp.size} bytes"
        if data_start > stamp.size:
            raise ValueError(f"{cut_short}, and its header ends at {data_start}")
        file.seek(_LENGTH_BYTES)
        header = json_object(file.read(length), f"{path}: the header")
    header.pop("__metadata__", None)

    tensors = {}
    for name, fields in header.items():
        try:
            entry = msgspec.convert(fields, _StoredEntry)
        except msgspec.ValidationError:
            problem = f"the entry for {name} needs a dtype, a shape and two data_offsets"
            raise ValueError(f"{path}: {problem}") from None
        start, end = entry.data_offsets
        tensor = Tensor(path, name, entry.dtype, entry.shape, data_start + start, stamp)
        if entry.dtype in _core.BLOCK_TYPES or (entry.dtype in DTYPES and tensor.nbytes != end - start):
            raise tensor.error(f"has {end - start} bytes, not {entry.dtype} of shape {list(entry.shape)}")
        if data_start + end > stamp.size:
            raise ValueError(f"{cut_short}, and {name} ends at {data_start + end}")
        tensors[name] = tensor
    return tensors


def write_header(file: BinaryIO, entries: Iterable[Entry]) -> dict[str, int]:
    """Returns where in the file each tensor's data belongs."""
    header: Json = {"__metadata__": {"format": "pt"}}
    starts = {}
    end = 0
    for entry in sorted(entries, key=lambda entry: -DTYPES[entry.dtype].itemsize):  # so that all are aligned
        starts[entry.name] = end
        offsets = [end, end + entry.nbytes]
        header[entry.name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": offsets}
        end += entry.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
    return {name: _LENGTH_BYTES + len(text) + start for name, start in starts.items()}
