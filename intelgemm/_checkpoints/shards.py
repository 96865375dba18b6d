"""A safetensors checkpoint, in one file or many. A shard is opened only for a tensor that is in it."""

from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

from intelgemm._checkpoints import encodings, names, safetensors
from intelgemm._checkpoints.files import Folder, MissingPartError, read_json
from intelgemm._checkpoints.tensors import Tensor
from intelgemm._checkpoints.weight import Checkpoint, Weight
from intelgemm._layers.dtypes import Array

_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_CONV1D_MODULES = ("c_attn", "c_proj", "c_fc", "q_attn")
_TIED_BY_DEFAULT = (
    *("gpt2", "openai-gpt", "gpt_neo", "gpt_bigcode", "bloom", "opt"),
    *("falcon", "starcoder2", "cohere", "gemma", "t5", "mamba"),
)


class Shards(Checkpoint):
    def __init__(self, place: Folder, files: list[str]) -> None:
        """`files` is one index, or the shards themselves."""
        super().__init__(place)
        self._headers: dict[str, dict[str, Tensor]] = {}
        self._file_of: dict[str, str] = {}
        for file in files:
            for name, shard in (
                self._index(file).items()
                if file.endswith(".json")
                else dict.fromkeys(self._header(file), file).items()
            ):
                if self._file_of.setdefault(name, shard) != shard:
                    raise ValueError(
                        f"{place}: both {self._file_of[name]} and {shard} hold {name}; name one file"
                    )

    def _index(self, file: str) -> dict[str, str]:
        path = self.place.fetch(file)
        shards = read_json(path).get("weight_map") if path else None
        if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
            raise ValueError(f"{path} must have a weight_map from tensor names to files")
        for shard in set(shards.values()):
            if shard.startswith("/") or ".." in PurePosixPath(shard).parts:
                raise ValueError(f"{path} names a shard outside its folder: {shard}")
        return shards

    def _header(self, file: str, needed_for: str = "the checkpoint") -> dict[str, Tensor]:
        if file not in self._headers:
            if (path := self.place.fetch(file)) is None:
                raise MissingPartError(f"{self.place} lacks the shard {file}, which {needed_for} needs")
            self._headers[file] = safetensors.read_header(path)
        return self._headers[file]

    def tensor(self, name: str) -> Tensor:
        if (found := self._header(file := self._file_of[name], name).get(name)) is None:
            raise ValueError(f"{self.place}: the index puts {name} in {file}, which does not hold it")
        return found

    def _find(self, name: str) -> Tensor | None:
        return self.tensor(name) if name in self._file_of else None

    @cached_property
    def _main_tensors(self) -> dict[str, str]:
        readable = {file for file in set(self._file_of.values()) if self._opens(file)}
        mains = {}
        for name, file in self._file_of.items():
            module, _, part = name.rpartition(".")
            if part in encodings.MAIN_PARTS:
                known = self._headers[file].get(name) if file in readable and part == "weight" else None
                if len(known.shape) == 2 if known else names.may_be_matrix(module):
                    mains[module] = name
        return mains

    def _opens(self, file: str) -> bool:
        try:
            return file in self._headers or bool(self.place.at_hand(file) and self._header(file))
        except ValueError:
            return False  # raised again if one of its tensors is asked for

    def matrices(self) -> list[str]:
        return list(self._main_tensors)

    def others(self) -> list[str]:
        owned = (*encodings.MAIN_PARTS, *encodings.SIDE_PARTS)
        split = ((name, *name.rpartition(".")) for name in self._file_of)
        return [
            name for name, module, _, part in split if module not in self._main_tensors or part not in owned
        ]

    def read(self, name: str) -> Array | None:
        return found.read() if (found := self._find(name)) else None

    def _settings(self) -> dict[str, Any]:
        settings = self.config.get("quantization_config") or self.config.get("compression_config")
        return settings if isinstance(settings, dict) else {}

    def weight(self, module: str) -> Weight:
        main = self.tensor(self._main_tensors[module])
        return encodings.decode(
            main,
            module,
            lambda part: self._find(f"{module}.{part}"),
            self._settings,
            lambda: self.is_conv1d(module),
        )

    def is_conv1d(self, module: str) -> bool:
        """GPT-2 stores [ic, oc] under names that other models use for [oc, ic]."""
        if module.rpartition(".")[2] not in _CONV1D_MODULES:
            return False
        if model_type := self.config.get("model_type"):
            return model_type in _CONV1D_MODELS
        for other in (
            name for name in self._main_tensors.values() if name.endswith(("c_attn.weight", "c_fc.weight"))
        ):
            rows, columns = self.tensor(other).shape  # these two widen their input
            if rows != columns:
                return rows < columns
        rows, columns = (main := self.tensor(self._main_tensors[module])).shape
        if rows != columns and (bias := self._find(f"{module}.bias")):
            return bias.shape == (columns,)
        raise main.error("may be stored as [oc, ic] or, as in GPT-2, as [ic, oc]: put config.json beside it")

    def tied_embedding(self) -> str | None:
        embeddings = list(filter(names.is_token_embedding, self._main_tensors))
        if not embeddings or "lm_head" in self._main_tensors:
            return None
        by_default = str(self.config.get("model_type")).startswith(_TIED_BY_DEFAULT)
        return embeddings[0] if self.config.get("tie_word_embeddings", by_default) else None
