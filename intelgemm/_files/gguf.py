"""A GGUF checkpoint, under transformers' names and in its order of rows where the architecture is known."""

import copy
import re
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from itertools import pairwise
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from intelgemm import _core
from intelgemm._base.objects import once
from intelgemm._files import audit, gguf_config, gguf_header
from intelgemm._files.checkpoint import Checkpoint
from intelgemm._files.gguf_blocks import BLOCK_TYPES, WIDENED_TYPES
from intelgemm._files.gguf_config import Names
from intelgemm._files.gguf_vocabulary import Vocabulary
from intelgemm._files.places import Folder, MissingPartError
from intelgemm._files.tensors import ALL, Tensor
from intelgemm._files.weight import Direct, Grouped, Weight
from intelgemm._layers.dtypes import Array

_INTERLEAVED = "llama", "granite", "smollm3", "mistral3"  # the halves of each head of q and k
_ADDS_ONE_TO_NORMS = "gemma3", "qwen3next", "qwen35", "qwen35moe"
_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


def split_files(name: str) -> list[str]:
    """All the files of the set that this one belongs to."""
    if not (split := _SPLIT.fullmatch(name)):
        return [name]
    return [f"{split[1]}-{index + 1:05}-of-{split[2]}.gguf" for index in range(int(split[2]))]


def _require_all_parts(place: Folder, file: str, metadata: dict[str, Any], tensors: int) -> None:
    count = metadata.get("split.count")
    has_all_tensors = metadata.get("split.tensors.count", tensors) == tensors
    if type(count) is int and count > 1 and (count != len(split_files(file)) or not has_all_tensors):
        names = f"NAME-00001-of-{count:05}.gguf and so on"
        advice = f"Keep them as {names}, or join them with llama-gguf-split --merge"
        raise ValueError(f"{place}: {file} is one part of a model that is split into {count}. {advice}")


def _with_qkv_apart(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """The converter may join them. The output matrix shows how many of the rows are queries."""
    apart = dict(stored)
    for name, joined in stored.items():
        block, found, part = name.partition(".attn_qkv.")
        if found and (output := stored.get(f"{block}.attn_output.weight")):
            queries, rows = output.shape[-1], joined.shape[0]
            if queries < rows and (rows - queries) % 2 == 0:
                del apart[name]
                edges = 0, queries, (queries + rows) // 2, rows
                for letter, bounds in zip("qkv", pairwise(edges), strict=True):
                    own = f"{block}.attn_{letter}.{part}"
                    apart[own] = replace(joined.rows(*bounds), name=own)
    return apart


class Gguf(Checkpoint):
    lists_its_tokens = True

    def __init__(self, place: Folder, file: str) -> None:
        super().__init__(place)
        self._metadata: dict[str, Any] = {}
        stored: dict[str, Tensor] = {}
        for name in split_files(file):
            if (path := place.fetch(name)) is None:
                raise MissingPartError(f"{place} lacks {name}, which belongs with {file}")
            metadata, tensors = gguf_header.read_header(Path(path))
            self._metadata, stored = metadata | self._metadata, stored | tensors
        _require_all_parts(place, file, self._metadata, len(stored))
        self._architecture = str(self._metadata.get("general.architecture"))
        self._in_file = stored
        self._index(self._architecture in gguf_config.PLAIN)

    def for_decoder(self) -> "Gguf":
        twin = copy.copy(self)
        vars(twin).pop("_strangers", None)
        if self._architecture != "phi3":  # whose own checkpoints have them joined
            twin._in_file = _with_qkv_apart(self._in_file)
        twin._index(self._architecture in gguf_config.MODEL_TYPES)
        return twin

    def _index(self, translates: bool) -> None:
        self._names = Names(self._architecture) if translates else None
        self._tensors: dict[str, Tensor] = {}
        count, extra = self._setting("block_count"), self._setting("nextn_predict_layers")
        # Those layers guess tokens further ahead.
        skipped = range(count - extra, count) if translates and type(count) is type(extra) is int else ()
        for name, tensor in self._in_file.items():
            module, _, part = name.rpartition(".")
            if (block := re.match(r"blk\.(\d{1,9})\.", name)) and int(block[1]) in skipped:
                continue
            if module.endswith("ffn_gate_inp_shexp") and len(tensor.shape) == 1:  # a matrix of one row
                tensor = replace(tensor, shape=(1, *tensor.shape))
            if translates and module.endswith("ssm_conv1d"):
                tensor = replace(tensor, shape=(tensor.shape[0], 1, *tensor.shape[1:]))
            if module.endswith("_exps") and (part, len(tensor.shape)) in (("weight", 3), ("bias", 2)):
                self._add_experts(module, part, tensor)
            else:
                self._tensors[self._names.tensor(name) if self._names else name] = tensor
        self._key_halves: dict[str, Tensor] = {}
        for name in [name for name in self._tensors if name.endswith(".k_b_proj.weight")]:
            self._join_latent_halves(name.removesuffix("k_b_proj.weight"))

    def _add_experts(self, module: str, part: str, stack: Tensor) -> None:
        if module.endswith("ffn_gate_up_exps") and stack.shape[1] % 2 == 0:
            halves = replace(stack, shape=(2 * stack.shape[0], stack.shape[1] // 2, *stack.shape[2:]))
            both = [module.replace("gate_up", half) for half in ("gate", "up")]
            parts = {(both[at % 2], at // 2): halves.part(at) for at in range(halves.shape[0])}
        else:
            parts = {(module, index): stack.part(index) for index in range(stack.shape[0])}
        for (name, index), each in parts.items():
            self._tensors[f"{self.canonical(f'{name}.{index}')}.{part}"] = each

    def _join_latent_halves(self, prefix: str) -> None:
        """The file has each head's two halves of `kv_b_proj` apart, and that for keys transposed."""
        keys, values = (self._tensors.pop(f"{prefix}{half}_b_proj.weight", None) for half in "kv")
        if keys and f"{prefix}kv_b_proj.weight" not in self._tensors:
            if not (values and len(values.shape) == 3 and keys.shape[:-1] == values.shape[::2]):
                raise keys.error("must be [heads, rank, size], beside an attn_v_b of [heads, size, rank]")
            self._tensors[f"{prefix}kv_b_proj.weight"], self._key_halves[f"{prefix}kv_b_proj"] = values, keys

    def canonical(self, module: str) -> str:
        return self._names.module(module) if self._names else module

    def _setting(self, key: str) -> Any:
        return self._metadata.get(f"{self._architecture}.{key}")

    @property
    def describes_a_model(self) -> bool:
        """Otherwise it is just some tensors."""
        return self._setting("block_count") is not None and "token_embd.weight" in self._in_file

    def _heads(self, tensor: Tensor) -> int:
        """How many heads have their rows interleaved in this tensor, or 0."""
        found = re.search(r"\.attn_([qk])\.(weight|bias)$", tensor.name)
        if not (found and self._names and self._architecture in _INTERLEAVED):
            return 0
        key = "attention.head_count"
        heads = (found[1] == "k" and self._setting(f"{key}_kv")) or self._setting(key)
        heads = gguf_config.same_in_all(heads)
        if type(heads) is not int or heads < 1 or tensor.shape[0] % (2 * heads):
            rows = f"its {tensor.shape[0]} rows"
            raise tensor.error(f"needs a {self._architecture}.{key} that fits {rows}, got {heads!r}")
        return heads

    def _stored(self, tensor: Tensor, rows: slice = ALL) -> Array:
        if not (heads := self._heads(tensor)):
            return tensor.stored(rows)
        (start, stop, _), size = rows.indices(tensor.shape[0]), tensor.shape[0] // heads
        first = start // size * size
        block = tensor.stored(slice(first, -(-stop // size) * size))
        halves = np.swapaxes(block.reshape(-1, size // 2, 2, *block.shape[1:]), 1, 2)
        return halves.reshape(block.shape)[start - first : stop - first]

    def tensor(self, name: str) -> Tensor:
        return self._tensors[name]

    def matrices(self) -> list[str]:
        return [name.removesuffix(".weight") for name in self._tensors if self._is_matrix(name)]

    def others(self) -> list[str]:
        in_settings = gguf_config.ROPE_FACTORS.values() if self._names else ()
        return [name for name in self._tensors if not self._is_matrix(name) and name not in in_settings]

    def _is_matrix(self, name: str) -> bool:
        module = name.removesuffix(".weight")
        return module != name and (len(self._tensors[name].shape) == 2 or module in self._key_halves)

    def read(self, name: str) -> Array | None:
        if not (tensor := self._tensors.get(name)):
            return None
        values = self._readable(tensor).decoded(self._stored(tensor))
        adds_one = self._names and self._architecture in _ADDS_ONE_TO_NORMS
        if adds_one and re.search(r"(?<!linear_attn\.)norm\.weight$", name):
            with _core.DefaultFloatMode():
                return values.astype(np.float32) - np.float32(1)
        return values

    def _readable(self, tensor: Tensor) -> Tensor:
        tensor.stored(slice(0))  # refuses a type that we cannot read
        if tensor.dtype in WIDENED_TYPES:
            if not find_spec("gguf"):
                raise tensor.error(f"is {tensor.dtype}, which needs the gguf package: pip install gguf")
            self._widening_is_announced  # noqa: B018
        return tensor

    @once
    def _widening_is_announced(self) -> bool:
        widened = [tensor for tensor in self._in_file.values() if tensor.dtype in WIDENED_TYPES]
        before = sum(tensor.nbytes for tensor in widened) / 1e6
        after = sum(prod(tensor.shape) for tensor in widened) / 1e6
        kinds = ", ".join(sorted({tensor.dtype for tensor in widened}))
        change = f"no kernel takes {kinds}, so {len(widened)} of its tensors are widened to 8 bits"
        audit.warn(self.place, f"{change}, and take {after:.1f} MB of memory in place of {before:.1f} MB")
        return True

    def weight(self, module: str) -> Weight:
        tensor = self._readable(self._tensors[f"{module}.weight"])
        words = f"GGUF {tensor.dtype}"
        if module in self._key_halves:
            keys, (heads, size, rank) = self._readable(self._key_halves[module]), tensor.shape
            whole = cache(lambda: np.hstack([keys.read().swapaxes(1, 2), tensor.read()], dtype=np.float32))
            oc = heads * (keys.shape[2] + size)
            return Weight(tensor, oc, rank, words, lambda rows: whole().reshape(oc, rank)[rows])
        (oc, ic), is_in_order = tensor.shape, not self._heads(tensor)
        weight = Weight(tensor, oc, ic, words, lambda rows: tensor.decoded(self._stored(tensor, rows)))
        if kind := BLOCK_TYPES.get(tensor.dtype):
            own = Grouped(kind.traits, kind.group_size, lambda rows: kind.groups(self._stored(tensor, rows)))
            return replace(weight, grouped=own)
        is_direct = is_in_order and tensor.dtype in ("F32", "F16", "BF16")
        return replace(weight, direct=Direct(tensor)) if is_direct else weight

    @once
    def is_low_bit(self) -> bool:
        low = {*WIDENED_TYPES, *(name for name, kind in BLOCK_TYPES.items() if kind.traits.bits < 8)}
        return any(tensor.dtype in low for tensor in self._tensors.values())

    @property
    def config(self) -> dict[str, Any]:
        """transformers' settings, where the metadata gives them in full. Else whether the head is tied."""
        config, unknown = gguf_config.translate(self._metadata, self._tensors)
        is_whole = not unknown and "rope_freqs.weight" not in self._tensors
        embedding, head = (f"{self.canonical(module)}.weight" for module in ("token_embd", "output"))
        is_tied = embedding in self._tensors and head not in self._tensors
        return {"tie_word_embeddings": is_tied} | (config if is_whole else {})

    @property
    def settings(self) -> dict[str, Any]:
        twin = self.for_decoder()
        config, unknown = gguf_config.translate(self._metadata, twin._tensors)
        return twin.config | config | unknown

    def side_file(self, name: str) -> dict[str, Any]:
        make = getattr(Vocabulary(self._metadata), name.removesuffix(".json"), dict)
        try:
            return dict(make())
        except ValueError as error:
            raise ValueError(f"{self.place}: {error}") from None
