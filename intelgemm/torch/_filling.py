"""Fills a transformers model's tensors from a checkpoint, which may name and arrange them otherwise."""

import copy
import re
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from intelgemm._base import checks
from intelgemm._files import audit
from intelgemm._files.names import MIXTRAL_PARTS, MLP_PARTS, is_beside_the_text_model
from intelgemm._files.shards import Shards
from intelgemm._files.weight import Weight
from intelgemm._layers import arrays, dtypes, tensors
from intelgemm._layers.options import LayerOptions
from intelgemm._layers.team import workers_of
from intelgemm._weights.packing import round_and_pack
from intelgemm._weights.recipe import Recipe
from intelgemm.torch._modules import Int8Experts, Stack
from intelgemm.torch._quantize import Target

NUMPY_DTYPES = {torch.float32: np.float32, torch.float16: np.float16, torch.bfloat16: dtypes.BFLOAT16}
# The two names that files have for each of an expert's matrices, by the parameter that holds it in memory.
_GATE, _UP, _DOWN = zip(MLP_PARTS, MIXTRAL_PARTS, strict=True)
_EXPERT_PARTS = {"gate_up_proj": [_GATE, _UP], "down_proj": [_DOWN]}


@dataclass
class _Conversion:
    """How transformers makes a tensor by joining, splitting or reordering stored ones."""

    step: Any
    first_result: str
    sources: list[tuple[str, str]] = field(default_factory=list)  # the step's pattern, and a stored name


class Filler:
    def __init__(self, checkpoint: Shards, model: Any, options: LayerOptions) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import dot_natural_key

        self._checkpoint = checkpoint
        self._model = model
        self._options = options
        self._recipe = Recipe.of_model(options, checkpoint)
        # transformers itself knows how to read stacks that are laid out in a family's own way.
        unusual = {module for module, matrix in checkpoint.stacked.items() if not matrix.stacking.is_usual}
        matrices, others = checkpoint.with_whole_stacks(unusual)
        self._matrices = {f"{module}.weight": module for module in matrices}

        self._stored: dict[str, str] = {}  # by the model's name for it
        self._conversions: dict[str, _Conversion] = {}
        steps = get_model_conversion_mapping(model)
        for stored in sorted([*self._matrices, *others], key=dot_natural_key):
            self._stored.setdefault(self._follow(stored, steps), stored)
            self._stored.setdefault(stored, stored)
        self._used: set[str] = set()

        self._aliases: dict[int, list[str]] = {}  # all the names of a parameter, by its id
        self._replaced: list[nn.Parameter] = []  # kept alive, so that no other object gets their ids
        for name, value in model.named_parameters(remove_duplicate=False):
            self._aliases.setdefault(id(value), []).append(name)

    def _follow(self, stored: str, steps: list[Any]) -> str:
        """Returns what transformers renames a tensor to, and notes a conversion that then takes it."""
        from transformers.core_model_loading import WeightRenaming

        name = stored
        for step in steps:
            if isinstance(step, WeightRenaming):
                name, _ = step.rename_source_key(name)
        for step in steps:
            if isinstance(step, WeightRenaming):
                continue
            result, pattern = step.rename_source_key(name)
            if pattern is not None:
                for target in step.target_patterns:
                    key = result.replace(step.target_patterns[0], target)
                    conversion = self._conversions.setdefault(key, _Conversion(step, result))
                    conversion.sources.append((pattern, stored))
                break
        return name

    def _spellings(self, *names: str) -> list[str]:
        """A base model's checkpoint lacks the prefix that its tensors have in a model with a head."""
        prefix = f"{self._model.base_model_prefix}."
        return [each for name in names for each in (name, name.removeprefix(prefix), prefix + name)]

    def _find(self, *names: str) -> str | None:
        """The stored name of the first of these that the checkpoint has."""
        return next(filter(None, map(self._stored.get, self._spellings(*names))), None)

    def _conversion_key(self, name: str) -> str | None:
        return next(filter(self._conversions.__contains__, self._spellings(name)), None)

    def _require(self, *names: str) -> str:
        stored = self._find(*names)
        if stored is None:
            raise ValueError(f"{self._checkpoint.place} lacks {names[0]}, which its config.json calls for")
        self._used.add(stored)
        return stored

    def require_all_used(self) -> None:
        ignored = getattr(self._model, "_keys_to_ignore_on_load_unexpected", None) or ()
        tied = (self._find(name) for names in self._aliases.values() if len(names) > 1 for name in names)
        unused = [
            name
            for name in audit.unused(self._stored.values(), used=[*self._used, *filter(None, tied)])
            if not any(re.search(pattern, name) for pattern in ignored) and not self._changes_no_logit(name)
        ]
        if unused:
            problem = f"the model has no use for the tensor {checks.listed(unused)}"
            raise ValueError(f"{self._checkpoint.place}: {problem}")

    def _changes_no_logit(self, name: str) -> bool:
        """Whether it belongs to an encoder beside a text model, or to a layer that guesses further ahead."""
        config = self._checkpoint.config.get("text_config") or self._checkpoint.config
        layer = re.search(r"\.layers\.(\d+)\.", name)
        predicts = config.get("num_nextn_predict_layers") or config.get("num_mtp_layers")
        is_past_the_last = layer and int(layer[1]) >= config.get("num_hidden_layers", 0)
        return bool(predicts and is_past_the_last) or is_beside_the_text_model(name)

    def _weight(self, shape: tuple[int, ...], *names: str) -> Weight:
        stored = self._require(*names)
        if stored not in self._matrices:
            raise self._checkpoint.tensor(stored).error("must be a matrix")
        weight = self._checkpoint.usable_weight(self._matrices[stored])
        weight.require_shape(*shape)
        return weight

    def _expert_weights(self, module: str, parameter: str, shape: tuple[int, ...]) -> list[Weight]:
        """The matrices of a stack [experts, oc, ic] that the file holds one by one."""
        parts = _EXPERT_PARTS[parameter]
        experts, oc, ic = shape
        return [
            self._weight((oc // len(parts), ic), *(f"{module}.{index}.{name}.weight" for name in names))
            for index in range(experts)
            for names in parts
        ]

    def _read(self, stored: str, dtype: torch.dtype) -> torch.Tensor:
        self._used.add(stored)
        if stored in self._matrices:
            module = self._matrices[stored]
            values = tensors.from_numpy(self._checkpoint.weight(module).dense(NUMPY_DTYPES[dtype]))
            return values.T.contiguous() if self._checkpoint.is_conv1d(module) else values
        tensor = self._checkpoint.tensor(stored)
        if tensor.dtype.startswith(("F8", "I8", "U8")) and dtype.is_floating_point:
            raise tensor.error(f"is {tensor.dtype} with {len(tensor.shape)} dimensions, which we do not read")
        return tensors.from_numpy(tensor.read()).to(dtype)

    def _converted(self, key: str, dtype: torch.dtype) -> torch.Tensor:
        conversion = self._conversions[key]
        step = copy.deepcopy(conversion.step)  # it collects the tensors that it is given
        for pattern, stored in conversion.sources:
            step.add_tensor(conversion.first_result, stored, pattern, self._read(stored, dtype))
        results = step.convert(conversion.first_result, model=self._model, config=self._model.config)
        values: torch.Tensor = results[key][0] if isinstance(results[key], list) else results[key]
        return values

    def _floats(self, name: str, like: torch.Tensor) -> torch.Tensor:
        """The values of one of the model's tensors, in the dtype and shape of `like`."""
        module, _, parameter = name.rpartition(".")
        conversion_key = self._conversion_key(name)
        if conversion_key:
            values = self._converted(conversion_key, like.dtype)
        elif parameter in _EXPERT_PARTS and like.dim() == 3 and not self._find(name):
            weights = self._expert_weights(module, parameter, tuple(like.shape))
            values = torch.stack([tensors.from_numpy(weight.dense()).to(like.dtype) for weight in weights])
            values = values.reshape(like.shape)
        else:
            values = self._read(self._require(name, *self._aliases.get(id(like), ())), like.dtype)
        if values.shape != like.shape:
            problem = f"is {list(values.shape)}, and config.json calls for {list(like.shape)}"
            raise ValueError(f"{self._checkpoint.place}: {name} {problem}")
        return torch.Tensor.contiguous(values)

    def fill_floats(self, targets: list[Target]) -> None:
        """Fills everything but the weights that are about to be packed. Tied parameters stay tied."""
        leaving = {(id(target.module), name) for target in targets for name in target.stacks}
        modules = list(self._model.named_modules())
        filled: dict[int, nn.Parameter] = {}
        for path, module in modules:
            for name, empty in module._parameters.items():
                if empty is None or (id(module), name) in leaving or id(empty) in filled:
                    continue
                full = nn.Parameter(self._floats(f"{path}.{name}".lstrip("."), empty), empty.requires_grad)
                filled[id(empty)] = full
                self._aliases[id(full)] = self._aliases[id(empty)]
                self._replaced.append(empty)
        for path, module in modules:
            for name, parameter in module._parameters.items():
                module._parameters[name] = filled.get(id(parameter), parameter)
            for name, buffer in module._buffers.items():
                if buffer is not None and name not in module._non_persistent_buffers_set:
                    module._buffers[name] = self._floats(f"{path}.{name}".lstrip("."), buffer)

    def _is_stored_as_matrices(self, target: Target, name: str) -> bool:
        """Whether the checkpoint holds this parameter in a form that can be packed as it is read."""
        if target.kind is Int8Experts:
            return bool(self._find(*(f"{target.name}.0.{gate}.weight" for gate in _GATE)))
        return not self._conversion_key(f"{target.name}.{name}")

    def pack(self, target: Target, name: str) -> Stack:
        """Packs one parameter of a module that is being converted."""
        stack = target.stacks[name]
        full_name = f"{target.name}.{name}"
        parameter = getattr(target.module, name)
        bias = target.module._parameters.get(stack.bias_name)
        if not self._is_stored_as_matrices(target, name):
            options = replace(self._options, precision=self._recipe.precision_of(target.name))
            return stack.packed(self._floats(full_name, parameter), bias, options)

        *experts, rows, columns = stack.shape
        shape = (*experts, columns, rows) if stack.transposed else tuple(stack.shape)
        if target.kind is Int8Experts:
            weights = self._expert_weights(target.name, name, shape)
        else:
            weights = [self._weight(shape, full_name, *self._aliases[id(parameter)])]
        holdings = [self._recipe.holding(target.name, weight) for weight in weights]
        team = self._options.team
        size = sum(holding.nbytes(weight) for weight, holding in zip(weights, holdings, strict=True))
        workers_of(team).make_room(size, f"the weights of {self._checkpoint.place}")

        layers = []
        for index, weight in enumerate(weights):
            part = None if bias is None else bias.reshape(len(weights), -1)[index]
            layer_bias = None if part is None else arrays.per_channel("bias", part, (weight.oc,))
            layers.append(round_and_pack(weight, holdings[index], layer_bias, team))
        return replace(stack, layers=layers)
