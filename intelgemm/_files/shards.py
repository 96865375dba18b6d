"""A safetensors checkpoint, in one file or many. A shard is opened only for a tensor that is in it."""

import copy
import re
from pathlib import PurePosixPath
from typing import Any

from intelgemm._base.checks import listed
from intelgemm._base.objects import once
from intelgemm._files import audit, encodings, fp4, lora, names, safetensors
from intelgemm._files.checkpoint import Checkpoint
from intelgemm._files.older_vocabularies import from_older_files
from intelgemm._files.places import Folder, MissingPartError, read_json
from intelgemm._files.stacks import Stacked, find_alternating_stacks, find_stacks
from intelgemm._files.tensors import FLOATS, Tensor
from intelgemm._files.weight import Weight
from intelgemm._layers.dtypes import Array

_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_CONV1D_MODULES = ("c_attn", "c_proj", "c_fc", "q_attn")


class Shards(Checkpoint):
    def __init__(self, place: Folder, files: list[str]) -> None:
        """`files` is one index, or the shards themselves."""
        super().__init__(place)
        self._headers: dict[str, dict[str, Tensor]] = {}
        self._file_of: dict[str, str] = {}
        for file in files:
            held = self._index(file) if file.endswith(".json") else dict.fromkeys(self._header(file), file)
            for name, shard in held.items():
                if (other := self._file_of.setdefault(name, shard)) != shard:
                    raise ValueError(f"{place}: both {other} and {shard} hold {name}; name one file")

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

    def for_decoder(self) -> "Shards":
        twin = copy.copy(self)
        vars(twin).pop("_strangers", None)
        vars(twin)["stacked"] = self.stacked | find_alternating_stacks(self._file_of, self.tensor)
        return twin

    def side_file(self, name: str) -> dict[str, Any]:
        if (found := super().side_file(name)) or name != "tokenizer.json":
            return found
        try:
            return from_older_files(self.place, self.tokenizer_config())
        except (ImportError, OSError):
            raise
        except Exception as error:  # protobuf has errors of its own
            raise ValueError(f"{self.place} lacks tokenizer.json, and {error!s:.200}") from None

    def _stack_with_bias(self, name: str) -> Stacked | None:
        module, _, part = name.rpartition(".")
        stacked = self.stacked.get(module) if part == "bias" and name not in self._file_of else None
        return stacked if stacked and stacked.alternates else None

    def tensor(self, name: str) -> Tensor:
        if (stacked := self._stack_with_bias(name)) and (bias := stacked.side("bias", self.tensor)):
            return bias
        if (found := self._header(file := self._file_of[name], name).get(name)) is None:
            raise ValueError(f"{self.place}: the index puts {name} in {file}, which does not hold it")
        return found

    def _find(self, name: str) -> Tensor | None:
        return self.tensor(name) if name in self._file_of else None

    @once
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

    @once
    def stacked(self) -> dict[str, Stacked]:
        """The matrices that are parts of a stack of experts."""
        return find_stacks(self._file_of, self.tensor)

    def matrices(self) -> list[str]:
        return [*self._main_tensors, *self.stacked]

    def others(self) -> list[str]:
        owned = (*encodings.MAIN_PARTS, *encodings.SIDE_PARTS)
        in_stacks = {name for each in self.stacked.values() for name in (each.stack, *each.sides.values())}
        split = ((name, *name.rpartition(".")) for name in self._file_of if name not in in_stacks)
        mains = self._main_tensors
        own = [name for name, module, _, part in split if module not in mains or part not in owned]
        return own + [f"{module}.bias" for module, each in self.stacked.items() if each.alternates]

    def shape_at_hand(self, name: str) -> tuple[int, ...] | None:
        return self.tensor(name).shape if self._opens(self._file_of[name]) else None

    def read(self, name: str) -> Array | None:
        if stacked := self._stack_with_bias(name):
            return self.tensor(name).read().reshape(-1)[stacked.rows]
        return found.read() if (found := self._find(name)) else None

    @once
    def _quantization(self) -> dict[str, Any]:
        settings = audit.quantization_settings(self.config)
        if not settings and any(name.endswith(".weight_scale_2") for name in self._file_of):
            settings = {"quant_method": "modelopt", "quant_algo": "NVFP4"}  # older files say so elsewhere
        if not settings and any(name.endswith(".qweight") for name in self._file_of):
            settings = (own := self.side_file("quantize_config.json")) and {"quant_method": "gptq"} | own
        settings = self.overrides.applied_to(settings)
        audit.check_quantization(self.place, settings)
        return settings

    def check_settings(self) -> None:
        self._quantization  # noqa: B018
        self.adapted  # noqa: B018

    @once
    def adapted(self) -> dict[str, lora.Update]:
        """The matrices that an adapter beside the model changes."""
        updates = lora.read_adapter(self.place)
        for module in updates:
            if module not in self._main_tensors and module not in self.stacked:
                raise lora.refusal(self.place, f"the model stores no matrix {module}")
            if module == self.tied_head():
                raise lora.refusal(self.place, f"{module} is the embedding too")
        return updates

    @once
    def is_low_bit(self) -> bool:
        return bool(re.search(r"""'(num_)?bits': [1-7]\b|(?i:fp4)""", str(self._quantization)))

    def weight(self, module: str) -> Weight:
        weight = self._stored_weight(module)
        return self.adapted[module].merged_into(weight) if module in self.adapted else weight

    def _stored_weight(self, module: str) -> Weight:
        settings = self._quantization
        if stacked := self.stacked.get(module):
            main, part = self.tensor(stacked.stack).part(stacked.expert), "weight"
        else:
            main = self.tensor(self._main_tensors[module])
            part = main.name.rpartition(".")[2]
        asked = {part}

        def parts(name: str) -> Tensor | None:
            asked.add(name)
            return stacked.side(name, self.tensor) if stacked else self._find(f"{module}.{name}")

        if stacked and stacked.alternates:
            if main.dtype in FLOATS and len(main.shape) == 2:
                return encodings.from_columns(main, stacked.rows.start, stacked.rows.step)
            return fp4.decode(main, parts, stacked.rows.start, stacked.rows.step)
        weight = encodings.decode(main, part, module, parts, settings, lambda: self.is_conv1d(module))
        known = (*encodings.MAIN_PARTS, *encodings.SIDE_PARTS)
        named = [name for name in known if f"{module}.{name}" in self._file_of]
        there = list(stacked.sides) if stacked else named
        if left := audit.unused((f"{module}.{name}" for name in there if name not in asked), ()):
            raise main.error(f"is {weight.format}, which has no use for the {listed(left)} beside it")
        if stacked and stacked.half is not None:
            return weight.rows(stacked.half * weight.oc // 2, (stacked.half + 1) * weight.oc // 2)
        return weight

    def is_conv1d(self, module: str) -> bool:
        """GPT-2 stores [ic, oc] under names that other models use for [oc, ic]."""
        if module.rpartition(".")[2] not in _CONV1D_MODULES:
            return False
        if model_type := self.config.get("model_type"):
            return model_type in _CONV1D_MODELS
        for other in filter(re.compile(r"c_(attn|fc)\.weight$").search, self._main_tensors.values()):
            rows, columns = self.tensor(other).shape  # these two widen their input
            if rows != columns:
                return rows < columns
        rows, columns = (main := self.tensor(self._main_tensors[module])).shape
        if rows != columns and (bias := self._find(f"{module}.bias")):
            return bias.shape == (columns,)
        raise main.error("may be stored as [oc, ic] or, as in GPT-2, as [ic, oc]: put config.json beside it")
