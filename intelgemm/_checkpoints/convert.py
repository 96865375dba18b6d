"""Writes any checkpoint that we read as compressed-tensors W8A8, one tensor at a time."""

import json
import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from intelgemm._base import files
from intelgemm._checkpoints import names, safetensors
from intelgemm._checkpoints.shards import Shards
from intelgemm._checkpoints.tensors import DTYPES, FLOATS
from intelgemm._checkpoints.weight import Checkpoint
from intelgemm._layers.dtypes import Array

SHARD_BYTES = 4 << 30
_COMPANIONS = (
    *("generation_config.json", "preprocessor_config.json", "processor_config.json", "LICENSE"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "tiktoken.model"),
    *("vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja", "chat_template.json"),
)
_INT8 = {"num_bits": 8, "type": "int", "symmetric": True}
_W8A8 = {
    "targets": ["Linear"],
    "format": "int-quantized",
    "weights": {**_INT8, "strategy": "channel", "dynamic": False},
    "input_activations": {**_INT8, "strategy": "token", "dynamic": True},
}
# transformers reads int8 routed experts only in the packed format.
_PACKED_EXPERTS = _W8A8 | {"targets": [r"re:.*\.experts\.\d+\..*"], "format": "pack-quantized"}


def _packed(q: Array, scale: Array) -> tuple[Array, ...]:
    shifted = np.pad(q.view(np.uint8) ^ np.uint8(128), ((0, 0), (0, -q.shape[1] % 4)))
    return shifted, scale, np.array(q.shape, np.int64)


@dataclass(frozen=True)
class Item:
    """Tensors that are made together: the name, dtype and shape of each."""

    label: str
    tensors: Sequence[tuple[str, str, tuple[int, ...]]]
    make: Callable[[], tuple[Array | None, ...]]

    @property
    def nbytes(self) -> int:
        return sum(prod(shape) * DTYPES[dtype].itemsize for _, dtype, shape in self.tensors)


class Conversion:
    """Reads all the headers first, so that a source that cannot be read fails before the long work."""

    def __init__(self, checkpoint: Checkpoint, out: Path) -> None:
        self._checkpoint, self._out = checkpoint, out.resolve()
        if self._out.exists() and (not self._out.is_dir() or any(self._out.iterdir())):
            raise FileExistsError(f"{out} is there already; name a new or empty folder")
        self._out.parent.mkdir(parents=True, exist_ok=True)
        files.require_writable(self._out.with_name(f"{self._out.name}.trial"))
        self.left_float: list[str] = [] if "lm_head" in checkpoint.matrices() else ["lm_head"]
        self.exact = self.requantized = self.conv1d = 0
        self._has_experts = False
        self.items = [*map(self._matrix, checkpoint.matrices()), *map(self._copy, checkpoint.others())]
        if not any(not names.is_embedding(module) for module in checkpoint.matrices()):
            raise ValueError(f"{checkpoint.place} has no linear layer to convert")
        if (size := sum(item.nbytes for item in self.items)) > (
            free := shutil.disk_usage(self._out.parent).free
        ):
            raise OSError(f"{out} needs {size / 1e6:.0f} MB, and its disk has {free / 1e6:.0f} MB free")

    def _copy(self, name: str) -> Item:
        tensor = self._checkpoint.tensor(name)
        tensor.read(slice(0))  # refuses a type that we cannot read
        if len(tensor.shape) > 2 and tensor.dtype.startswith(("F8", "I8")):
            raise tensor.error(f"is a stack of {tensor.dtype} matrices, which intelgemm does not read")
        dtype = tensor.dtype if tensor.dtype in DTYPES else "F32"
        return Item(name, [(name, dtype, tensor.shape)], lambda: (self._checkpoint.read(name),))

    def _matrix(self, module: str) -> Item:
        checkpoint = self._checkpoint
        weight = checkpoint.weight(module)
        shape, is_float = (weight.oc, weight.ic), weight.tensor.dtype in FLOATS
        # transformers quantizes only nn.Linear. Loading quantizes these to the same bits anyway.
        is_embedding = names.is_embedding(module)
        is_conv1d = (
            not is_embedding and is_float and isinstance(checkpoint, Shards) and checkpoint.is_conv1d(module)
        )
        if is_embedding or is_conv1d or (names.is_head_or_router(module) and not weight.exact):
            self.conv1d += is_conv1d
            self.left_float.append(module)
            if is_float:
                return self._copy(f"{module}.weight")
            return Item(
                module, [(f"{module}.weight", "F32", shape)], lambda: (checkpoint.weight(module).dense(),)
            )
        self.exact, self.requantized = self.exact + bool(weight.exact), self.requantized + (not weight.exact)
        scale = f"{module}.weight_scale", "F32", (weight.oc, 1)
        if not names.is_routed_expert(module):
            return Item(
                module, [(f"{module}.weight", "I8", shape), scale], lambda: checkpoint.weight(module).int8()
            )
        self._has_experts = True
        words = f"{module}.weight_packed", "I32", (weight.oc, -(-weight.ic // 4))
        return Item(
            module,
            [words, scale, (f"{module}.weight_shape", "I64", (2,))],
            lambda: _packed(*checkpoint.weight(module).int8()),
        )

    def config(self) -> dict[str, Any]:
        groups = {"group_0": _W8A8} | ({"experts": _PACKED_EXPERTS} if self._has_experts else {})
        settings = {
            "quant_method": "compressed-tensors",
            "format": "mixed-precision" if self._has_experts else "int-quantized",
            "quantization_status": "compressed",
            "config_groups": groups,
        }
        ignored = [module for module in self.left_float if not names.is_embedding(module)]
        # A base model's checkpoint lacks the prefix that its modules get inside a model with a head.
        ignored += ["re:.*\\." + module.replace(".", "\\.") + "$" for module in ignored if "." in module]
        config = {key: value for key, value in self._checkpoint.config.items() if key != "compression_config"}
        return config | {"quantization_config": settings | {"ignore": ignored}}

    def _shards(self) -> dict[str, list[Item]]:
        shards: list[list[Item]] = []
        filled = 0
        for item in self.items:
            if not shards or filled + item.nbytes > SHARD_BYTES:
                shards.append([])
                filled = 0
            shards[-1].append(item)
            filled += item.nbytes
        if len(shards) == 1:
            return {"model.safetensors": shards[0]}
        return {
            f"model-{index + 1:05}-of-{len(shards):05}.safetensors": items
            for index, items in enumerate(shards)
        }

    def write(self, step: Callable[[str], None]) -> None:
        """Fills a hidden folder, which gets its name only when it is whole."""
        folder, shards = files.sibling(self._out), self._shards()
        dump = partial(json.dumps, indent=2)
        try:
            folder.mkdir()
            if len(shards) > 1:  # first, or the shards that a kill leaves would pass for a whole model
                file_of = {
                    tensor[0]: name
                    for name, items in shards.items()
                    for item in items
                    for tensor in item.tensors
                }
                index = {
                    "metadata": {"total_size": sum(item.nbytes for item in self.items)},
                    "weight_map": file_of,
                }
                files.write_atomically(folder / "model.safetensors.index.json", dump(index))
            for name, items in shards.items():
                _write_shard(folder / name, items, step)
            place = self._checkpoint.place
            code = (
                [name for name in place.names() if name.endswith(".py")]
                if "auto_map" in self.config()
                else []
            )
            for path in filter(None, map(place.fetch, [*_COMPANIONS, *code])):
                shutil.copyfile(path, folder / path.name)
            files.write_atomically(folder / "config.json", dump(self.config()))
            folder.replace(self._out)
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _write_shard(path: Path, items: list[Item], step: Callable[[str], None]) -> None:
    # Under another name until it is whole, since even the hidden folder outlives a kill.
    with (partial_path := path.with_suffix(".partial")).open("wb") as file:
        offsets = safetensors.write_header(file, (tensor for item in items for tensor in item.tensors))
        for item in items:
            step(item.label)
            for (name, _, _), array in zip(item.tensors, item.make(), strict=True):
                file.seek(offsets[name])
                file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        file.flush()
        os.fsync(file.fileno())
    partial_path.replace(path)
