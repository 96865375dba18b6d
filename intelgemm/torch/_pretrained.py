"""Builds a transformers model around int8 layers, straight from a checkpoint."""

import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn

from intelgemm._base import checks
from intelgemm._checkpoints.load import Source, open_checkpoint
from intelgemm._checkpoints.shards import Shards
from intelgemm._checkpoints.weight import Weight
from intelgemm._layers import dtypes, tensors
from intelgemm._layers.linear import Linear
from intelgemm._layers.team import Team
from intelgemm.torch._modules import Int8Experts, Stack
from intelgemm.torch._quantize import Target, convert, find_targets, torch_team

# An expert's matrices on disk, by the parameter that holds them in memory.
_EXPERT_PARTS = {
    "gate_up_proj": (("gate_proj", "w1"), ("up_proj", "w3")),
    "down_proj": (("down_proj", "w2"),),
}
_NUMPY_DTYPES = {torch.float32: np.float32, torch.float16: np.float16, torch.bfloat16: dtypes.BFLOAT16}


@contextmanager
def _parameters_without_memory() -> Iterator[None]:
    """Buffers stay real, because a checkpoint does not hold computed ones such as rotary frequencies."""
    thread = threading.get_ident()

    def to_meta(module: nn.Module, name: str, value: nn.Parameter) -> Any:
        ours = threading.get_ident() == thread and not value.is_meta
        return nn.Parameter(value.to("meta"), value.requires_grad) if ours else None

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


def _empty_model(checkpoint: Shards, dtype: torch.dtype | None) -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ImportError(
            f"from_pretrained needs transformers, from {checks.extra('torch')}: {error}"
        ) from error
    settings = {
        key: value
        for key, value in checkpoint.config.items()
        if key not in ("quantization_config", "compression_config")
    }
    if (model_type := settings.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"{checkpoint.place} needs a config.json with a model_type that transformers has, got "
            f"{model_type!r}"
        )
    config = transformers.CONFIG_MAPPING[model_type].from_dict(settings)
    dtype = dtype or (config.dtype if config.dtype in _NUMPY_DTYPES else torch.float32)
    factory = (
        transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    )
    with _parameters_without_memory():
        model = factory.from_config(config, dtype=dtype)
    if path := checkpoint.place.fetch("generation_config.json"):
        model.generation_config = transformers.GenerationConfig.from_pretrained(path.parent)
    return model.eval()


class _Loader:
    """Finds each of the model's tensors in the checkpoint, which may call it something else."""

    def __init__(self, checkpoint: Shards, model: Any) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming

        self._checkpoint, self._model = checkpoint, model
        self._matrices = {f"{module}.weight": module for module in checkpoint.matrices()}
        renamings = [step for step in get_model_conversion_mapping(model) if isinstance(step, WeightRenaming)]
        self._stored: dict[str, str] = {}
        for stored in chain(self._matrices, checkpoint.others()):
            name = stored
            for renaming in renamings:
                name = renaming.rename_source_key(name)[0]
            for spelling in (name, stored):
                self._stored.setdefault(spelling, stored)
        self._aliases: dict[int, list[str]] = {}
        for name, value in model.named_parameters(remove_duplicate=False):
            self._aliases.setdefault(id(value), []).append(name)

    def find(self, *names: str) -> str | None:
        prefix = f"{self._model.base_model_prefix}."
        spellings = (
            spelling for name in names for spelling in (name, name.removeprefix(prefix), prefix + name)
        )
        return next((self._stored[spelling] for spelling in spellings if spelling in self._stored), None)

    def require(self, *names: str) -> str:
        if (stored := self.find(*names)) is None:
            raise ValueError(f"{self._checkpoint.place} lacks {names[0]}, which its config.json calls for")
        return stored

    def weight(self, shape: tuple[int, ...], *names: str) -> Weight:
        if (stored := self.require(*names)) not in self._matrices:
            raise self._checkpoint.tensor(stored).error("must be a matrix")
        weight = self._checkpoint.weight(self._matrices[stored])
        if (weight.oc, weight.ic) != shape:
            raise weight.tensor.error(
                f"is {weight.oc} x {weight.ic}, and config.json calls for {shape[0]} x {shape[1]}"
            )
        return weight

    def expert_weights(self, module: str, name: str, shape: tuple[int, ...]) -> list[Weight]:
        """The matrices of a stack [experts, oc, ic] that the file holds one by one."""
        parts = _EXPERT_PARTS[name]
        each = shape[1] // len(parts), shape[2]
        return [
            self.weight(each, *(f"{module}.{index}.{spelling}.weight" for spelling in part))
            for index in range(shape[0])
            for part in parts
        ]

    def floats(self, name: str, like: torch.Tensor) -> torch.Tensor:
        module, _, leaf = name.rpartition(".")
        kept = getattr(self._model, "_keep_in_fp32_modules_strict", None) or ()
        dtype = torch.float32 if any(re.search(pattern, name) for pattern in kept) else like.dtype
        if leaf in _EXPERT_PARTS and like.dim() == 3 and not self.find(name):
            matrices = [
                tensors.from_numpy(weight.dense()).to(dtype)
                for weight in self.expert_weights(module, leaf, tuple(like.shape))
            ]
            return torch.stack(matrices).reshape(like.shape)
        stored = self.require(name, *self._aliases.get(id(like), ()))
        if stored in self._matrices:
            values = tensors.from_numpy(
                self._checkpoint.weight(self._matrices[stored]).dense(_NUMPY_DTYPES[dtype])
            )
            values = values.T.contiguous() if self._checkpoint.is_conv1d(self._matrices[stored]) else values
        elif (tensor := self._checkpoint.tensor(stored)).dtype.startswith(
            ("F8", "I8", "U8")
        ) and like.is_floating_point():
            raise tensor.error(
                f"is {tensor.dtype} with {len(tensor.shape)} dimensions, which intelgemm does not read"
            )
        else:
            values = tensors.from_numpy(tensor.read())
        if values.shape != like.shape:
            raise ValueError(
                f"{self._checkpoint.place}: {stored} is {list(values.shape)}, and config.json calls for "
                f"{list(like.shape)}"
            )
        return values.to(dtype)

    def fill_floats(self, targets: list[Target]) -> None:
        """Everything but the weights that are about to be packed. Tied parameters stay tied."""
        leaving = {(id(target.module), name) for target in targets for name in target.stacks}
        places = [
            (f"{path}.{name}".lstrip("."), module, name, value)
            for path, module in self._model.named_modules()
            for name, value in module._parameters.items()
            if value is not None
        ]
        filled: dict[int, nn.Parameter] = {}
        for full_name, module, name, value in places:
            if (id(module), name) not in leaving and id(value) not in filled:
                filled[id(value)] = nn.Parameter(self.floats(full_name, value), value.requires_grad)
                self._aliases[id(filled[id(value)])] = self._aliases[id(value)]
        self._replaced = places  # keeps the old parameters, whose ids are keys, from being reused
        for _, module, name, value in places:
            module._parameters[name] = filled.get(id(value), value)
        for path, module in self._model.named_modules():
            for name, value in module._buffers.items():
                if value is not None and name not in module._non_persistent_buffers_set:
                    module._buffers[name] = self.floats(f"{path}.{name}".lstrip("."), value)

    def pack(self, target: Target, name: str, team: Team, activations: str) -> Stack:
        stack, full_name = target.stacks[name], f"{target.name}.{name}"
        bias, value = target.module._parameters.get(stack.bias_name), getattr(target.module, name)
        if target.kind is Int8Experts and self.find(full_name):
            return stack.packed(self.floats(full_name, value), bias, team, activations)
        shape = (*stack.shape[:-2], *stack.shape[:-3:-1]) if stack.transposed else stack.shape
        if target.kind is Int8Experts:
            weights = self.expert_weights(target.name, name, shape)
        else:
            weights = [self.weight(shape, full_name, *self._aliases[id(value)])]
        biases: Any = [None] * len(weights) if bias is None else bias.reshape(len(weights), -1)
        layers = [
            Linear.from_int8(*weight.int8(), own, team=team, activations=activations)
            for weight, own in zip(weights, biases, strict=True)
        ]
        return replace(stack, layers=layers)


def from_pretrained(
    source: Source,
    *,
    skip: str | Iterable[str] = (),
    team: Team | None = None,
    activations: str = "int8x2",
    dtype: torch.dtype | str | None = None,
) -> Any:
    """A transformers model that can `generate`, from a safetensors checkpoint that `load` reads.

    The float model is never held. `dtype` is that of what stays float, by default the config's. The
    other options are those of `quantize`.
    """
    checks.choice("activations", activations, checks.PLANES)
    if isinstance(dtype, str):  # as transformers takes it
        dtype = None if dtype == "auto" else getattr(torch, dtype, dtype)
    if isinstance(dtype, str) or (dtype is not None and dtype not in _NUMPY_DTYPES):
        raise TypeError(f"dtype must be torch.float32, torch.bfloat16 or torch.float16, got {dtype!r}")
    if not isinstance(checkpoint := open_checkpoint(source), Shards):
        raise ValueError(
            f"{source} is GGUF, and from_pretrained reads safetensors: run `intelgemm convert` on it first"
        )
    model = _empty_model(checkpoint, dtype)
    targets, loader, chosen = find_targets(model, skip), _Loader(checkpoint, model), torch_team(team)
    loader.fill_floats(targets)
    convert(model, targets, lambda target, name: loader.pack(target, name, chosen, activations))
    return model
