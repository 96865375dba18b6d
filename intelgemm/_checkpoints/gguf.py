"""A GGUF checkpoint, under transformers' names and in its order of rows where the architecture is known."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from intelgemm._base.once import once
from intelgemm._checkpoints import gguf_config, gguf_header
from intelgemm._checkpoints.checkpoint import Checkpoint
from intelgemm._checkpoints.files import Folder, MissingPartError
from intelgemm._checkpoints.gguf_blocks import BLOCK_TYPES
from intelgemm._checkpoints.gguf_vocabulary import Vocabulary
from intelgemm._checkpoints.tensors import ALL, Tensor
from intelgemm._checkpoints.weight import Direct, Grouped, Weight
from intelgemm._layers.dtypes import Array

_TOP = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_IN_BLOCK = {
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    **{f"ffn_{name}_shexp": f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down")},
    "attn_output": "self_attn.o_proj",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}
_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


def split_files(name: str) -> list[str]:
    """All the files of the set that this one belongs to."""
    if not (split := _SPLIT.fullmatch(name)):
        return [name]
    return [f"{split[1]}-{index + 1:05}-of-{split[2]}.gguf" for index in range(int(split[2]))]


class Gguf(Checkpoint):
    def __init__(self, place: Folder, file: str) -> None:
        super().__init__(place)
        self._metadata: dict[str, Any] = {}
        stored: dict[str, Tensor] = {}
        for name in split_files(file):
            if (path := place.fetch(name)) is None:
                raise MissingPartError(f"{place} lacks {name}, which belongs with {file}")
            metadata, tensors = gguf_header.read_header(Path(path))
            self._metadata, stored = metadata | self._metadata, stored | tensors
        self._architecture = str(self._metadata.get("general.architecture"))
        self._tensors: dict[str, Tensor] = {}
        for name, tensor in stored.items():
            module, _, part = name.rpartition(".")
            if module.endswith("ffn_gate_inp_shexp") and len(tensor.shape) == 1:  # a matrix of one row
                tensor = replace(tensor, shape=(1, *tensor.shape))
            if part == "weight" and len(tensor.shape) == 3 and module.endswith("_exps"):
                self._add_experts(module, tensor, f"{module}.bias" in stored)
            else:
                self._tensors[f"{self.canonical(module)}.{part}" if module else name] = tensor

    def _add_experts(self, module: str, stack: Tensor, has_bias: bool) -> None:
        if has_bias:
            raise stack.error("has a bias for each expert, which intelgemm does not read from GGUF")
        if module.endswith("ffn_gate_up_exps") and stack.shape[1] % 2 == 0:
            halves = replace(stack, shape=(2 * stack.shape[0], stack.shape[1] // 2, stack.shape[2]))
            parts = {
                (module.replace("gate_up", ("gate", "up")[i % 2]), i // 2): halves.part(i)
                for i in range(halves.shape[0])
            }
        else:
            parts = {(module, index): stack.part(index) for index in range(stack.shape[0])}
        self._tensors |= {
            f"{self.canonical(f'{name}.{index}')}.weight": part for (name, index), part in parts.items()
        }

    def canonical(self, module: str) -> str:
        if self._architecture not in gguf_config.MODEL_TYPES:
            return module
        if expert := re.fullmatch(r"blk\.(\d+)\.ffn_(gate|up|down)_exps\.(\d+)", module):
            return f"model.layers.{expert[1]}.mlp.experts.{expert[3]}.{expert[2]}_proj"
        if (block := re.fullmatch(r"blk\.(\d+)\.(\w+)", module)) and block[2] in _IN_BLOCK:
            return f"model.layers.{block[1]}.{_IN_BLOCK[block[2]]}"
        return _TOP.get(module, module)

    def _setting(self, key: str) -> Any:
        return self._metadata.get(f"{self._architecture}.{key}")

    def _heads(self, tensor: Tensor) -> int:
        """How many heads have their rows interleaved in this tensor, or 0."""
        if self._architecture != "llama" or not (
            found := re.search(r"\.attn_([qk])\.(weight|bias)$", tensor.name)
        ):
            return 0
        heads = (found[1] == "k" and self._setting("attention.head_count_kv")) or self._setting(
            "attention.head_count"
        )
        if type(heads) is not int or heads < 1 or tensor.shape[0] % (2 * heads):
            raise tensor.error(
                f"needs a llama.attention.head_count that fits its {tensor.shape[0]} rows, got {heads!r}"
            )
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
        return [name for name in self._tensors if not self._is_matrix(name)]

    def _is_matrix(self, name: str) -> bool:
        return name.endswith(".weight") and len(self._tensors[name].shape) == 2

    def read(self, name: str) -> Array | None:
        return tensor.decoded(self._stored(tensor)) if (tensor := self._tensors.get(name)) else None

    def weight(self, module: str) -> Weight:
        tensor = self._tensors[f"{module}.weight"]
        tensor.read(slice(0))  # refuses a type that we cannot read
        (oc, ic), is_in_order = tensor.shape, not self._heads(tensor)
        weight = Weight(
            tensor, oc, ic, f"GGUF {tensor.dtype}", lambda rows: tensor.decoded(self._stored(tensor, rows))
        )
        if kind := BLOCK_TYPES.get(tensor.dtype):
            own = Grouped(kind.traits, kind.group_size, lambda rows: kind.groups(self._stored(tensor, rows)))
            return replace(weight, grouped=own)
        return replace(weight, direct=Direct(tensor)) if is_in_order and tensor.dtype != "F64" else weight

    @once
    def is_low_bit(self) -> bool:
        kinds = (BLOCK_TYPES.get(tensor.dtype) for tensor in self._tensors.values())
        return any(kind and kind.traits.bits < 8 for kind in kinds)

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
        config, unknown = gguf_config.translate(self._metadata, self._tensors)
        return self.config | config | unknown

    def side_file(self, name: str) -> dict[str, Any]:
        make = getattr(Vocabulary(self._metadata), name.removesuffix(".json"), dict)
        try:
            return dict(make())
        except ValueError as error:
            raise ValueError(f"{self.place}: {error}") from None
