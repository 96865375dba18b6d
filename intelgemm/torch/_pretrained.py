"""Builds a transformers model around int8 layers, straight from a checkpoint."""

import copy
import re
import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from intelgemm._base import checks
from intelgemm._files import audit
from intelgemm._files.names import MIXTRAL_PARTS, MLP_PARTS
from intelgemm._files.shards import Shards
from intelgemm._files.stacks import MXFP4_SUFFIX
from intelgemm._files.weight import Weight
from intelgemm._graph.wrappers import is_beside_the_text_model
from intelgemm._layers import arrays, dtypes, tensors
from intelgemm._layers.options import LayerOptions
from intelgemm._layers.team import Team
from intelgemm._machine.cpu import this_cpu_flags
from intelgemm._models.opening import Source, open_checkpoint
from intelgemm._weights.recipe import options_in_a_model
from intelgemm.torch._modules import Int8Experts, Stack
from intelgemm.torch._quantize import Target, convert, find_targets, torch_team
from intelgemm.torch._skeleton import empty_model

# An expert's matrices on disk, by the parameter that holds them in memory.
_SPELLINGS = list(zip(MLP_PARTS, MIXTRAL_PARTS, strict=True))
_EXPERT_PARTS = {"gate_up_proj": _SPELLINGS[:2], "down_proj": _SPELLINGS[2:]}
_HUB_OPTIONS = "token", "cache_dir", "local_files_only", "force_download"
_MODEL_OPTIONS = "attn_implementation", "experts_implementation"
# We never run a checkpoint's code, always read safetensors, and never hold the float model.
_OTHER_OPTIONS = "torch_dtype", "device_map", "trust_remote_code", "use_safetensors", "low_cpu_mem_usage"
_FAST_WITH = {torch.bfloat16: {"avx512_bf16", "amx_bf16", "bf16"}, torch.float16: {"avx512_fp16", "asimdhp"}}
_NUMPY_DTYPES = {torch.float32: np.float32, torch.float16: np.float16, torch.bfloat16: dtypes.BFLOAT16}


class _Loader:
    """Finds each of the model's tensors in the checkpoint, which may call it something else."""

    def __init__(self, checkpoint: Shards, model: Any) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming, dot_natural_key

        self._checkpoint, self._model = checkpoint, model
        self._matrices = {f"{module}.weight": module for module in checkpoint.matrices()}
        steps = get_model_conversion_mapping(model)
        self._stored: dict[str, str] = {}
        # For tensors that transformers joins, splits or reorders: the step, its first result and its sources.
        self._converted: dict[str, tuple[Any, str, list[tuple[str, str]]]] = {}
        for stored in sorted([*self._matrices, *checkpoint.others()], key=dot_natural_key):
            name = stored
            for step in sorted(steps, key=lambda step: not isinstance(step, WeightRenaming)):
                result, pattern = step.rename_source_key(name)
                if pattern is not None and not isinstance(step, WeightRenaming):
                    for target in step.target_patterns:
                        key = result.replace(step.target_patterns[0], target)
                        self._converted.setdefault(key, (step, result, []))[2].append((pattern, stored))
                    break
                name = result
            for spelling in (name, stored):
                self._stored.setdefault(spelling, stored)
        self._used: set[str] = set()
        self._aliases: dict[int, list[str]] = {}
        for name, value in model.named_parameters(remove_duplicate=False):
            self._aliases.setdefault(id(value), []).append(name)

    def _spellings(self, *names: str) -> list[str]:
        prefix = f"{self._model.base_model_prefix}."
        return [each for name in names for each in (name, name.removeprefix(prefix), prefix + name)]

    def find(self, *names: str) -> str | None:
        return next(filter(None, map(self._stored.get, self._spellings(*names))), None)

    def _conversion(self, name: str) -> str | None:
        return next(filter(self._converted.__contains__, self._spellings(name)), None)

    def require(self, *names: str) -> str:
        if (stored := self.find(*names)) is None:
            raise ValueError(f"{self._checkpoint.place} lacks {names[0]}, which its config.json calls for")
        self._used.add(stored)
        return stored

    def require_all_used(self) -> None:
        expected = "|".join(getattr(self._model, "_keys_to_ignore_on_load_unexpected", None) or ["(?!)"])
        tied = (self.find(name) for names in self._aliases.values() if len(names) > 1 for name in names)
        unused = audit.unused(self._stored.values(), [*self._used, *filter(None, tied)])
        unused = [name for name in unused if not (re.search(expected, name) or self._changes_no_logit(name))]
        if unused:
            problem = f"the model has no use for the tensor {checks.listed(unused)}"
            raise ValueError(f"{self._checkpoint.place}: {problem}")

    def _changes_no_logit(self, name: str) -> bool:
        """An encoder beside a text model, or a layer that guesses tokens further ahead."""
        config = self._checkpoint.config.get("text_config") or self._checkpoint.config
        layer = re.search(r"\.layers\.(\d+)\.", name)
        predicts = config.get("num_nextn_predict_layers") or config.get("num_mtp_layers")
        is_past_the_last = layer and int(layer[1]) >= config.get("num_hidden_layers", 0)
        return bool(predicts and is_past_the_last) or is_beside_the_text_model(name)

    def weight(self, shape: tuple[int, ...], *names: str) -> Weight:
        if (stored := self.require(*names)) not in self._matrices:
            raise self._checkpoint.tensor(stored).error("must be a matrix")
        weight = self._checkpoint.usable_weight(self._matrices[stored])
        weight.require_shape(*shape)
        return weight

    def expert_weights(self, module: str, name: str, shape: tuple[int, ...]) -> list[Weight]:
        """The matrices of a stack [experts, oc, ic] that the file holds one by one."""
        parts = _EXPERT_PARTS[name]
        each = shape[1] // len(parts), shape[2]
        names = [[f"{module}.{at}.{own}.weight" for own in part] for at in range(shape[0]) for part in parts]
        return [self.weight(each, *spellings) for spellings in names]

    def _read(self, stored: str, dtype: torch.dtype) -> torch.Tensor:
        self._used.add(stored)
        if module := self._matrices.get(stored):
            values = tensors.from_numpy(self._checkpoint.weight(module).dense(_NUMPY_DTYPES[dtype]))
            return values.T.contiguous() if self._checkpoint.is_conv1d(module) else values
        tensor = self._checkpoint.tensor(stored)
        if tensor.dtype.startswith(("F8", "I8", "U8")) and dtype.is_floating_point:
            raise tensor.error(f"is {tensor.dtype} with {len(tensor.shape)} dimensions, which we do not read")
        return tensors.from_numpy(tensor.read()).to(dtype)

    def floats(self, name: str, like: torch.Tensor) -> torch.Tensor:
        module, _, leaf = name.rpartition(".")
        if key := self._conversion(name):
            step, first, sources = self._converted[key]
            step = copy.deepcopy(step)
            for pattern, stored in sources:
                step.add_tensor(first, stored, pattern, self._read(stored, like.dtype))
            values = step.convert(first, model=self._model, config=self._model.config)[key]
            values = values[0] if isinstance(values, list) else values
        elif leaf in _EXPERT_PARTS and like.dim() == 3 and not self.find(name):
            weights = self.expert_weights(module, leaf, tuple(like.shape))
            values = torch.stack([tensors.from_numpy(each.dense()).to(like.dtype) for each in weights])
            values = values.reshape(like.shape)
        else:
            values = self._read(self.require(name, *self._aliases.get(id(like), ())), like.dtype)
        if values.shape != like.shape:
            problem = f"is {list(values.shape)}, and config.json calls for {list(like.shape)}"
            raise ValueError(f"{self._checkpoint.place}: {name} {problem}")
        return torch.Tensor.contiguous(values)

    def fill_floats(self, targets: list[Target]) -> None:
        """Everything but the weights that are about to be packed. Tied parameters stay tied."""
        leaving = {(id(target.module), name) for target in targets for name in target.stacks}
        places = []
        for path, module in self._model.named_modules():
            own = module._parameters.items()
            places += [(f"{path}.{key}".lstrip("."), module, key, it) for key, it in own if it is not None]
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

    def pack(self, target: Target, name: str, options: LayerOptions) -> Stack:
        stack, full_name = target.stacks[name], f"{target.name}.{name}"
        bias, value = target.module._parameters.get(stack.bias_name), getattr(target.module, name)
        first_expert = (f"{target.name}.0.{spelling}.weight" for spelling in _SPELLINGS[0])
        if not self.find(*first_expert) if target.kind is Int8Experts else self._conversion(full_name):
            return stack.packed(self.floats(full_name, value), bias, options)
        shape = (*stack.shape[:-2], *stack.shape[:-3:-1]) if stack.transposed else stack.shape
        if target.kind is Int8Experts:
            weights = self.expert_weights(target.name, name, shape)
        else:
            weights = [self.weight(shape, full_name, *self._aliases[id(value)])]
        size = sum(self._checkpoint.packed_bytes(weight, options.precision) for weight in weights)
        self._checkpoint.require_room(torch_team(options.given_team), size)
        parts = [None] * len(weights) if bias is None else bias.reshape(len(weights), -1)
        biases = [own if own is None else arrays.per_channel("bias", own, (weights[0].oc,)) for own in parts]
        layers = [self._checkpoint.linear_of(*each, options) for each in zip(weights, biases, strict=True)]
        return replace(stack, layers=layers)


def _warn_if_slow(dtype: torch.dtype) -> None:
    if dtype != torch.float32 and not _FAST_WITH[dtype] & this_cpu_flags():
        problem = f"this CPU has no instructions for {dtype}, so attention and norms are slow in it"
        warnings.warn(f"{problem}; pass dtype=torch.float32", RuntimeWarning, stacklevel=3)


def from_pretrained(
    source: Source,
    *,
    skip: str | Iterable[str] = (),
    team: Team | None = None,
    activations: str = "int8x2",
    dtype: torch.dtype | str | None = None,
    bits: int | None = None,
    group_size: int | None = None,
    revision: str | None = None,
    **usual: Any,
) -> Any:
    """A transformers model that can `generate`, from a safetensors checkpoint that `load` reads.

    The float model is never held. `dtype` is that of what stays float, by default the config's. The
    other options are those of `quantize`, and the usual ones of transformers' `from_pretrained`.
    """
    options = LayerOptions.of(torch_team(team), activations, bits, group_size)
    if unknown := set(usual) - {*_HUB_OPTIONS, *_MODEL_OPTIONS, *_OTHER_OPTIONS, "gguf_file"}:
        raise TypeError(f"from_pretrained does not take {checks.listed(sorted(unknown))}")
    if str(usual.get("device_map")) not in ("None", "cpu", "auto", str({"": "cpu"})):
        raise ValueError(f"the model stays on the CPU, so device_map cannot be {usual['device_map']!r}")
    dtype = usual.get("torch_dtype") if dtype is None else dtype
    if isinstance(dtype, str):  # as transformers takes it
        dtype = None if dtype == "auto" else getattr(torch, dtype, dtype)
    if isinstance(dtype, str) or (dtype is not None and dtype not in _NUMPY_DTYPES):
        raise TypeError(f"dtype must be torch.float32, torch.bfloat16 or torch.float16, got {dtype!r}")
    hub_options = {name: usual[name] for name in _HUB_OPTIONS if name in usual}
    checkpoint = None if usual.get("gguf_file") else open_checkpoint(source, revision, **hub_options)
    if not isinstance(checkpoint, Shards):
        raise ValueError(f"{source} is GGUF, and we read safetensors here: run `intelgemm convert` first")
    if any(name.endswith("_proj" + MXFP4_SUFFIX) for name in checkpoint.others()):
        raise ValueError(f"{source} has gpt-oss's experts in MXFP4, which only ig.Decoder and ig.LLM read")
    checkpoint.check_settings()
    model = empty_model(checkpoint, dtype, **{name: usual[name] for name in _MODEL_OPTIONS if name in usual})
    _warn_if_slow(model.dtype)
    targets, loader = find_targets(model, skip), _Loader(checkpoint, model)
    loader.fill_floats(targets)
    convert(
        model,
        targets,
        lambda target, name: loader.pack(target, name, options_in_a_model(options, target.name)),
    )
    loader.require_all_used()
    return model
