"""Writes any checkpoint that we read as compressed-tensors, one tensor at a time."""

import errno
import json
import os
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from intelgemm._base import files
from intelgemm._files import audit, names, safetensors
from intelgemm._files.checkpoint import Checkpoint
from intelgemm._files.gguf import Gguf
from intelgemm._files.shards import Shards
from intelgemm._files.tensors import DTYPES, FLOATS
from intelgemm._files.weight import Weight
from intelgemm._layers.dtypes import BFLOAT16, Array
from intelgemm._planning.precision import AS_STORED, Precision

SHARD_BYTES = 4 << 30
# Weights in any format, what describes their files, and hidden files. A numbered folder is a further module.
_NO_SIDE_FILE = re.compile(
    r"(?!\d+_\w+/).*\.(safetensors|gguf|bin|pth?|h5|msgpack|onnx|onnx_data|ot|tflite|mlmodel|index\.json)"
    r"|(hf_|adapter_)?(quant(ize)?_)?config\.json|(.*/)?\..*"
)
_USUAL_SIDE_FILES = """LICENSE chat_template.jinja chat_template.json special_tokens_map.json merges.txt
vocab.json added_tokens.json tokenizer.model tiktoken.model preprocessor_config.json processor_config.json"""
_FROM_GGUF = ("tokenizer.json", "tokenizer_config.json", "generation_config.json")
_INT8 = {"num_bits": 8, "type": "int", "symmetric": True}
_WEIGHTS = _INT8 | {"strategy": "channel", "dynamic": False}
_ROWS = _INT8 | {"strategy": "token", "dynamic": True}
_W8A8 = {"targets": ["Linear"], "format": "int-quantized", "weights": _WEIGHTS, "input_activations": _ROWS}
# transformers reads int8 routed experts only in the packed format.
_EXPERTS = r"re:.*\.experts\.\d+\..*"
_PACKED_EXPERTS = _W8A8 | {"targets": [_EXPERTS], "format": "pack-quantized"}


def _packed(q: Array, scale: Array, bits: int) -> tuple[Array, ...]:
    codes = np.pad(q.view(np.uint8) + np.uint8(1 << bits - 1), ((0, 0), (0, -q.shape[1] % (32 // bits))))
    return codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4, scale, np.array(q.shape, np.int64)


def _require_a_whole_config(checkpoint: Gguf) -> None:
    if checkpoint.describes_a_model and "model_type" not in checkpoint.config:
        problem = (
            "config.json has no place for all that this GGUF file says, so the result would be incomplete"
        )
        raise ValueError(f"{checkpoint.place}: {problem}. intelgemm loads the GGUF file as it is")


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

    def __init__(self, checkpoint: Checkpoint, out: Path, precision: Precision = AS_STORED) -> None:
        self._checkpoint, self._out, self._precision = checkpoint, out.resolve(), precision
        self._bits, self._group = precision.for_floats
        if self._bits not in (4, 8):
            raise ValueError(f"convert writes 4 or 8 bits, got {self._bits}")
        if str(checkpoint.config.get("model_type")).startswith("llama4"):
            raise ValueError(f"{checkpoint.place} is a llama4, whose layout of experts we do not write")
        if checkpoint.is_low_bit and precision.bits is None:
            advice = "which intelgemm loads as they are; to quantize them again, give --bits"
            raise ValueError(f"{checkpoint.place} has weights of under 8 bits, {advice}")
        known = {*checkpoint.config, *audit.quantization_settings(checkpoint.config)}
        if others := checkpoint.overrides.settings.keys() - known:
            raise ValueError(f"convert changes only the settings of config.json, which lacks {min(others)}")
        if isinstance(checkpoint, Gguf):
            _require_a_whole_config(checkpoint)
        if self._out.exists() and (not self._out.is_dir() or any(self._out.iterdir())):
            raise FileExistsError(f"{out} is there already; name a new or empty folder")
        self._out.parent.mkdir(parents=True, exist_ok=True)
        # A folder that is there may be a mount point, which cannot be replaced, so it is filled from inside.
        self._partial = files.sibling(self._out / "model" if self._out.exists() else self._out)
        files.require_writable(self._partial)
        self.left_float: list[str] = [] if "lm_head" in checkpoint.matrices() else ["lm_head"]
        self.exact = self.requantized = self.unshrunk = 0
        self._has_experts = False
        # Float stacks of experts load to the same 8 bits. transformers reads Gemma 4's in no other form.
        stay = not self._group or str(checkpoint.config.get("model_type")).startswith("gemma4")
        stacked = checkpoint.stacked if isinstance(checkpoint, Shards) and stay else {}
        stacks = {module: each.stack for module, each in stacked.items()}
        stacks = {module: name for module, name in stacks.items() if checkpoint.tensor(name).dtype in FLOATS}
        if isinstance(checkpoint, Shards) and (adapted := stacks.keys() & checkpoint.adapted.keys()):
            raise ValueError(
                f"{checkpoint.place}: its adapter changes {min(adapted)}, which stays in a stack"
            )
        matrices = [module for module in checkpoint.matrices() if module not in stacks]
        copied = [*checkpoint.others(), *dict.fromkeys(stacks.values())]
        self.items = [*map(self._matrix, matrices), *map(self._copy, copied)]
        self._side_files = self._find_side_files()
        if not any(not names.is_embedding(module) for module in checkpoint.matrices()):
            raise ValueError(f"{checkpoint.place} has no linear layer to convert")
        size = sum(item.nbytes for item in self.items)
        if size > (free := shutil.disk_usage(self._partial.parent).free):
            raise OSError(f"{out} needs {size / 1e6:.0f} MB, and its disk has {free / 1e6:.0f} MB free")

    def _find_side_files(self) -> dict[str, Path | bytes]:
        """A GGUF file holds its own. What lies beside it may belong to other models."""
        checkpoint = self._checkpoint
        if not isinstance(checkpoint, Gguf):
            try:
                wanted = [name for name in checkpoint.place.names(4) if not _NO_SIDE_FILE.fullmatch(name)]
            except FileNotFoundError:
                audit.warn(checkpoint.place, "its files are not listed, so only the usual ones are kept")
                wanted = [*_FROM_GGUF, *_USUAL_SIDE_FILES.split(), names.TOOL_TEMPLATE]
            return {name: path for name in wanted if (path := checkpoint.place.fetch(name))}
        made = {name: checkpoint.side_file(name) for name in _FROM_GGUF}
        return {name: json.dumps(own).encode() for name, own in made.items() if own and made[_FROM_GGUF[0]]}

    def _copy(self, name: str) -> Item:
        tensor = self._checkpoint.tensor(name)
        tensor.read(slice(0))  # refuses a type that we cannot read
        if len(tensor.shape) > 2 and re.match("[FIU]8", tensor.dtype) and not audit.is_harmless(name):
            raise tensor.error(f"is a stack of {tensor.dtype} matrices, which convert does not read")
        self.unshrunk += len(tensor.shape) == 3 and ".experts." in name
        dtype = tensor.dtype if tensor.dtype in DTYPES else "F32"
        return Item(name, [(name, dtype, tensor.shape)], lambda: (self._checkpoint.read(name),))

    def _matrix(self, module: str) -> Item:
        checkpoint, read = self._checkpoint, partial(self._checkpoint.weight, module)
        weight = checkpoint.usable_weight(module)
        shape, is_float = (weight.oc, weight.ic), weight.tensor.dtype in FLOATS
        is_adapted = isinstance(checkpoint, Shards) and module in checkpoint.adapted
        # transformers quantizes only nn.Linear. Loading quantizes these to the same bits anyway.
        is_embedding = names.is_embedding(module)
        is_conv1d = is_float and isinstance(checkpoint, Shards) and checkpoint.is_conv1d(module)
        is_exact = bool(weight.exact) and not self._group
        # transformers' groups must fill a row.
        is_ragged = self._group and weight.ic % self._group
        if is_ragged and names.is_routed_expert(module):
            raise weight.tensor.error(f"has {weight.ic} columns, which groups of {self._group} do not fill")
        is_spared = names.is_head_or_router(module) or names.is_spared(module, self._bits)
        if is_embedding or is_conv1d or is_ragged or (is_spared and not is_exact):
            self.unshrunk += is_conv1d
            self.left_float.append(module)
            if is_float and not is_adapted:
                return self._copy(f"{module}.weight")
            if is_conv1d:
                return Item(module, [(f"{module}.weight", "F32", shape[::-1])], lambda: (read().dense().T,))
            return Item(module, [(f"{module}.weight", "F32", shape)], lambda: (read().dense(),))
        self.exact, self.requantized = self.exact + is_exact, self.requantized + (not is_exact)
        scale = f"{module}.weight_scale", "F32", (weight.oc, weight.ic // (self._group or weight.ic))
        self._has_experts |= names.is_routed_expert(module)
        if not (self._group or names.is_routed_expert(module)):
            return Item(module, [(f"{module}.weight", "I8", shape), scale], lambda: read().int8())

        def make() -> tuple[Array, ...]:
            if not self._group:
                return _packed(*read().int8(), 8)
            parts = (own := read()).in_blocks(partial(some, own), len(os.sched_getaffinity(0)))
            return *map(np.concatenate, zip(*parts, strict=True)), np.array(shape, np.int64)

        def some(own: Weight, rows: slice) -> tuple[Array, ...]:
            groups = own.groups(self._precision, rows)
            return _packed(groups.integers, groups.scales.astype(BFLOAT16), self._bits)[:2]

        words = f"{module}.weight_packed", "I32", (weight.oc, -(-weight.ic * self._bits // 32))
        scale = scale[0], "BF16" if self._group else "F32", scale[2]
        return Item(module, [words, scale, (f"{module}.weight_shape", "I64", (2,))], make)

    def config(self) -> dict[str, Any]:
        groups = {"group_0": _W8A8} | ({"experts": _PACKED_EXPERTS} if self._has_experts else {})
        format = "mixed-precision" if self._has_experts else "int-quantized"
        if self._group:
            scheme = _INT8 | {"num_bits": self._bits, "group_size": self._group}
            scheme |= {"strategy": "group", "dynamic": False}
            format, targets = "pack-quantized", ["Linear"] + [_EXPERTS] * self._has_experts
            groups = {"group_0": {"targets": targets, "format": format, "weights": scheme}}
        settings: dict[str, Any] = {"quant_method": "compressed-tensors", "format": format}
        settings |= {"quantization_status": "compressed", "config_groups": groups}
        ignored = [module for module in self.left_float if not names.is_embedding(module)]
        # A base model's checkpoint lacks the prefix that its modules get inside a model with a head.
        ignored += ["re:.*\\." + module.replace(".", "\\.") + "$" for module in ignored if "." in module]
        if any(module.endswith((".gate", ".router")) for module in self.left_float):
            ignored.append(r"re:.*\.(gate|router)$")  # transformers renames some routers as it loads them
        config = audit.without_quantization(self._checkpoint.overrides.applied_to(self._checkpoint.config))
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
        return {f"model-{at:05}-of-{len(shards):05}.safetensors": own for at, own in enumerate(shards, 1)}

    def write(self, step: Callable[[str], None]) -> None:
        """Fills a hidden folder, which gets its name only when it is whole."""
        folder, shards = self._partial, self._shards()
        dump = partial(json.dumps, indent=2)
        try:
            folder.mkdir()
            if len(shards) > 1:  # first, or the shards that a kill leaves would pass for a whole model
                file_of = {each[0]: name for name in shards for item in shards[name] for each in item.tensors}
                size = sum(item.nbytes for item in self.items)
                index = {"metadata": {"total_size": size}, "weight_map": file_of}
                files.write_atomically(folder / "model.safetensors.index.json", dump(index))
            for name, items in shards.items():
                _write_shard(folder / name, items, step)
            for name, data in self._side_files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(data.read_bytes() if isinstance(data, Path) else data)
            files.write_atomically(folder / "config.json", dump(self.config()))
            self._publish(folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _publish(self, folder: Path) -> None:
        """If that fails, the work is kept under another name."""
        try:
            if folder.parent != self._out:
                folder.replace(self._out)
            elif list(self._out.iterdir()) != [folder]:
                raise FileExistsError(errno.EEXIST, "something else has been put there")
            else:  # the weights come last, so that a part never loads as the whole
                for path in sorted(folder.iterdir(), key=lambda path: path.suffix == ".safetensors"):
                    path.replace(self._out / path.name)
        except OSError as error:
            kept = folder.replace(folder.with_name(folder.name.strip(".").removesuffix(".partial")))
            raise OSError(f"cannot finish {self._out}: {error.strerror}. The result is in {kept}") from None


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
