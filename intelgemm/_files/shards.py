"""A safetensors checkpoint, in one file or many. A shard is opened only for a tensor that is in it."""

import re
from collections.abc import Callable, Collection
from pathlib import PurePosixPath

from intelgemm._base.checks import Json, listed
from intelgemm._base.objects import once
from intelgemm._files import audit, encodings, fp4, lora, names, safetensors, stacks
from intelgemm._files.checkpoint import Checkpoint
from intelgemm._files.places import MissingPartError, Place, read_json
from intelgemm._files.stacks import StackedMatrix, Stacking
from intelgemm._files.tensors import FLOATS, Tensor
from intelgemm._files.weight import Weight
from intelgemm._layers.dtypes import Array

_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_CONV1D_MODULES = ("c_attn", "c_proj", "c_fc", "q_attn")
_WIDENING_CONV1D = re.compile(r"c_(attn|fc)\.weight$")  # these have more outputs than inputs
_LOW_BIT_SETTING = re.compile(r"'(num_)?bits': [1-7]\b|(?i:fp4)")  # at any depth of the printed settings


class Shards(Checkpoint):
    def __init__(self, place: Place, files: list[str], stacking_of: Callable[[Json], Stacking]) -> None:
        """`files` is one index, or the shards themselves. `stacking_of` takes the model's config."""
        super().__init__(place)
        self._stacking_of = stacking_of
        self._headers: dict[str, dict[str, Tensor]] = {}
        self._shard_of: dict[str, str] = {}
        for file in files:
            held = self._index(file) if file.endswith(".json") else dict.fromkeys(self._header(file), file)
            for name, shard in held.items():
                other = self._shard_of.setdefault(name, shard)
                if other != shard:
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

    def _header(self, shard: str, needed_for: str = "the checkpoint") -> dict[str, Tensor]:
        if shard not in self._headers:
            path = self.place.fetch(shard)
            if path is None:
                raise MissingPartError(f"{self.place} lacks the shard {shard}, which {needed_for} needs")
            self._headers[shard] = safetensors.read_header(path)
        return self._headers[shard]

    def _header_at_hand(self, shard: str) -> dict[str, Tensor]:
        """A shard's tensors, or none if it is damaged or would have to be downloaded."""
        if shard not in self._headers and not self.place.at_hand(shard):
            return {}
        try:
            return self._header(shard)
        except ValueError:
            return {}  # raised again if one of its tensors is asked for

    def _stored(self, name: str) -> Tensor:
        shard = self._shard_of[name]
        header = self._header(shard, needed_for=name)
        if name not in header:
            raise ValueError(f"{self.place}: the index puts {name} in {shard}, which does not hold it")
        return header[name]

    def _stored_or_none(self, name: str) -> Tensor | None:
        return self._stored(name) if name in self._shard_of else None

    @once
    def _main_tensors(self) -> dict[str, str]:
        """For each module that is a matrix, the tensor that holds its weights."""
        headers = {shard: self._header_at_hand(shard) for shard in set(self._shard_of.values())}
        mains = {}
        for name, shard in self._shard_of.items():
            module, _, part = name.rpartition(".")
            if part not in encodings.MAIN_PARTS:
                continue
            tensor = headers[shard].get(name) if part == "weight" else None
            is_matrix = len(tensor.shape) == 2 if tensor else names.may_be_matrix(module)
            if is_matrix:
                mains[module] = name
        return mains

    @once
    def _parts(self) -> dict[str, list[str]]:
        """For each of those modules, the last names of the tensors that make up its matrix."""
        parts: dict[str, list[str]] = {module: [] for module in self._main_tensors}
        for name in self._shard_of:
            module, _, part = name.rpartition(".")
            if module in parts and part in encodings.PARTS:
                parts[module].append(part)
        return parts

    @once
    def stacked(self) -> dict[str, StackedMatrix]:
        """The matrices that are parts of a stack of experts, by module."""
        found: dict[str, StackedMatrix] = {}
        config = {**self.config, **self.overrides.settings}
        for stacking in dict.fromkeys([stacks.USUAL, self._stacking_of(config)]):
            found |= stacks.find_stacked_matrices(stacking, self._shard_of, self._stored, config)
        return found

    @once
    def _stacked_biases(self) -> dict[str, StackedMatrix]:
        return {f"{module}.bias": matrix for module, matrix in self.stacked.items() if "bias" in matrix.sides}

    def stored_names(self) -> Collection[str]:
        """The names of the tensors as the files have them."""
        return self._shard_of.keys()

    def matrices(self) -> list[str]:
        return [*self._main_tensors, *self.stacked]

    def others(self) -> list[str]:
        return list(self._others)

    @once
    def _others(self) -> list[str]:
        def belongs_to_a_matrix(name: str) -> bool:
            module, _, part = name.rpartition(".")
            return module in self._main_tensors and part in encodings.PARTS

        in_stacks = set(self._tensors_of_stacks(self.stacked))
        loose = [name for name in self._shard_of if not (name in in_stacks or belongs_to_a_matrix(name))]
        return [*loose, *self._stacked_biases]

    def _tensors_of_stacks(self, modules: Collection[str]) -> list[str]:
        matrices = (self.stacked[module] for module in modules)
        return list(dict.fromkeys(name for each in matrices for name in (each.stack, *each.sides.values())))

    def with_whole_stacks(self, modules: Collection[str]) -> tuple[list[str], list[str]]:
        """`matrices` and `others`, with the stacks that hold these modules among the others, as they are."""
        adapted = self.adapted.keys() & modules if modules else None
        if adapted:
            raise ValueError(f"{self.place}: its adapter changes {min(adapted)}, which stays in a stack")
        biases = {f"{module}.bias" for module in modules}
        matrices = [module for module in self.matrices() if module not in modules]
        others = [name for name in self.others() if name not in biases]
        return matrices, others + self._tensors_of_stacks(modules)

    def tensor(self, name: str) -> Tensor:
        if name in self._shard_of:
            return self._stored(name)
        bias = self._stacked_biases[name].side("bias", self._stored)
        assert bias
        return bias

    def shape_at_hand(self, name: str) -> tuple[int, ...] | None:
        if name in self._shard_of and self._header_at_hand(self._shard_of[name]):
            return self._stored(name).shape
        return None if name in self._shard_of else ()  # an expert's bias

    def read(self, name: str) -> Array | None:
        if name in self._shard_of:
            return self._stored(name).read()
        if name in self._stacked_biases:
            return self.tensor(name).read().reshape(-1)[self._stacked_biases[name].interleaved_rows]
        return None

    def _stored_quantization(self) -> Json:
        settings = audit.quantization_settings(self.config)
        if settings:
            return settings
        # Older files say it elsewhere.
        if any(name.endswith(".weight_scale_2") for name in self._shard_of):
            return {"quant_method": "modelopt", "quant_algo": "NVFP4"}
        if any(name.endswith(".qweight") for name in self._shard_of):
            settings = self.place.json("quantize_config.json")
        return {"quant_method": "gptq"} | settings if settings else {}

    @once
    def _quantization(self) -> Json:
        settings = self.overrides.applied_to(self._stored_quantization())
        audit.check_quantization(self.place, settings)
        return settings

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

    def check_settings(self) -> None:
        self._quantization  # noqa: B018
        if self._shard_of:  # a preview has no tensors to adapt
            self.adapted  # noqa: B018

    @property
    def is_low_bit(self) -> bool:
        return bool(_LOW_BIT_SETTING.search(str(self._quantization)))

    def weight(self, module: str) -> Weight:
        weight = self._stacked_weight(module) if module in self.stacked else self._lone_weight(module)
        return self.adapted[module].merged_into(weight) if module in self.adapted else weight

    def _lone_weight(self, module: str) -> Weight:
        settings = self._quantization
        main = self._stored(self._main_tensors[module])
        main_part = main.name.rpartition(".")[2]
        parts = [part for part in self._parts[module] if part != main_part]
        sides = encodings.SideTensors(parts, lambda part: self._stored(f"{module}.{part}"))
        if main_part == "weight" and main.dtype in FLOATS and self.is_conv1d(module):
            weight = encodings.from_columns(main)
        else:
            weight = encodings.decode(module, main, main_part, sides, settings)
        _require_all_used(module, weight, sides)
        return weight

    def _stacked_weight(self, module: str) -> Weight:
        settings = self._quantization
        matrix = self.stacked[module]
        main = matrix.main(self._stored)
        sides = encodings.SideTensors(matrix.sides, lambda part: matrix.side(part, self._stored))
        if matrix.stacking.is_interleaved:
            if main.dtype in FLOATS and len(main.shape) == 2:
                return encodings.from_columns(main, matrix.interleaved_rows)
            return fp4.decode(main, sides.get, matrix.interleaved_rows)
        weight = encodings.decode(module, main, "weight", sides, settings)
        _require_all_used(module, weight, sides)
        if matrix.half is None:
            return weight
        return weight.rows(matrix.half * weight.oc // 2, (matrix.half + 1) * weight.oc // 2)

    def is_conv1d(self, module: str) -> bool:
        """Whether it is stored as [ic, oc]. GPT-2 does that, under names that others use for [oc, ic]."""
        if module.rpartition(".")[2] not in _CONV1D_MODULES:
            return False
        if self.config.get("model_type"):
            return self.config["model_type"] in _CONV1D_MODELS
        for name in filter(_WIDENING_CONV1D.search, self._main_tensors.values()):
            rows, columns = self._matrix_shape(name)
            if rows != columns:
                return rows < columns
        rows, columns = self._matrix_shape(self._main_tensors[module])
        bias = self._stored_or_none(f"{module}.bias")
        if rows != columns and bias:
            return bias.shape == (columns,)
        problem = "may be stored as [oc, ic] or, as in GPT-2, as [ic, oc]: put config.json beside it"
        raise self._stored(self._main_tensors[module]).error(problem)

    def _matrix_shape(self, name: str) -> tuple[int, int]:
        return encodings.matrix_shape(self._stored(name))


def _require_all_used(module: str, weight: Weight, sides: encodings.SideTensors) -> None:
    if not sides.unused:
        return
    unused = audit.unused(stored=(f"{module}.{part}" for part in sides.unused), used=())
    if unused:
        raise weight.tensor.error(f"is {weight.format}, which has no use for the {listed(unused)} beside it")
