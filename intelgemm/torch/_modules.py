"""The modules that converted ones become.

A module is converted by changing its class, so its attributes, its hooks and every reference to it
stay. Its state dict keeps the float module's keys, so either can load the other's.

Saved models name the classes here, their attributes and `after_loading`, so none can move or be renamed.
"""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from intelgemm import _core
from intelgemm._layers.fused import GatedMLP, MoE
from intelgemm._layers.groups import Groups
from intelgemm._layers.layer import PICKLE_VERSION, check_pickle_version
from intelgemm._layers.linear import Linear, linear_of, plans_of, weights_of
from intelgemm._layers.options import LayerOptions
from intelgemm._layers.quantize import quantize_weight
from intelgemm._layers.tensors import is_captured
from intelgemm._planning.plan import INT8
from intelgemm._planning.precision import Precision
from intelgemm.torch._calls import Call
from intelgemm.torch._lazy import lazy_parameter

_is_compiling = torch.compiler.is_compiling
_STALE = b""  # no bias holds this, so the next call packs the bias again


def _has_groups(layer: Linear) -> bool:
    return plans_of(layer).form != INT8


def _exact_int8(matrix: torch.Tensor, scale: torch.Tensor) -> torch.Tensor | None:
    """The int8 that gives this matrix with these scales, unless someone has edited it."""
    integers = (matrix.double() / scale[:, None]).nan_to_num(0).round().clamp(-128, 127).to(torch.int8)
    return integers if torch.equal(integers * scale[:, None], matrix.float()) else None


def _contents(values: torch.Tensor) -> bytes:
    dense = values.contiguous()
    return ctypes.string_at(dense.data_ptr(), dense.nbytes)


@dataclass(frozen=True)
class Stack:
    """A former parameter: a matrix, or one for each expert, made of `parts` layers on top of each other."""

    shape: tuple[int, ...]
    transposed: bool
    bias_name: str
    parts: int = 1
    layers: Sequence[Linear] = ()

    def matrices(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """Cuts a tensor of this shape into a view [oc, ic] for each layer."""
        tensor = tensor.mT if self.transposed else tensor
        stacked = tensor if len(self.shape) == 3 else [tensor]
        return [part for matrix in stacked for part in matrix.chunk(self.parts)]

    def dense(self) -> torch.Tensor:
        """The layers' weights as one tensor of float32."""
        values = torch.empty(self.shape, dtype=torch.float32, device="cpu")
        for matrix, layer in zip(self.matrices(values), self.layers, strict=True):
            matrix.numpy()[...] = layer.to_float()
        return values

    def lost_scales(self, values: torch.Tensor) -> torch.Tensor | None:
        """The layers' scales, if quantizing `values` would not find them again, as with an imported -128."""
        if any(_has_groups(layer) for layer in self.layers):
            return None
        scales = np.stack([layer.to_int8()[1] for layer in self.layers])
        found = np.stack([quantize_weight(matrix.numpy())[1] for matrix in self.matrices(values)])
        return None if np.array_equal(scales, found) else torch.from_numpy(scales)

    def packed(
        self,
        values: torch.Tensor,
        bias: torch.Tensor | None,
        options: LayerOptions,
        scales: torch.Tensor | None = None,
    ) -> "Stack":
        """A stack with new layers, made of `values`. With `lost_scales`, unedited values keep their bits."""
        matrices = self.matrices(values.detach())
        layers = []
        for index, matrix in enumerate(matrices):
            layer_bias = None if bias is None else bias.reshape(len(matrices), -1)[index]
            scale = None if scales is None else scales[index]
            layers.append(self._new_layer(index, matrix, layer_bias, scale, options))
        return replace(self, layers=layers)

    def _new_layer(
        self,
        index: int,
        matrix: torch.Tensor,
        bias: torch.Tensor | None,
        scale: torch.Tensor | None,
        options: LayerOptions,
    ) -> Linear:
        team = options.team
        activations = options.activations
        groups = self._unchanged_groups(index, matrix)
        if groups is not None:
            return linear_of(groups, bias, team, activations)
        integers = None if scale is None else _exact_int8(matrix, scale)
        if integers is not None:
            return Linear.from_int8(integers, scale, bias, team=team, activations=activations)
        bits, group_size = options.precision
        return Linear(matrix, bias, team=team, activations=activations, bits=bits, group_size=group_size)

    def _unchanged_groups(self, index: int, matrix: torch.Tensor) -> Groups | None:
        """A layer's groups, if `matrix` is just their values. Quantizing it again would not find them."""
        if not self.layers or not _has_groups(self.layers[index]):
            return None
        groups = weights_of(self.layers[index])
        assert isinstance(groups, Groups)
        return groups if torch.equal(torch.from_numpy(groups.to_float()), matrix.float()) else None

    @property
    def options(self) -> LayerOptions:
        """The options with which new weights become layers like its present ones."""
        first = self.layers[0]
        group_size = first.group_size
        if group_size is None and first.bits != 8:
            group_size = _core.MAX_IC  # a whole row, where None would give the usual groups
        return LayerOptions(first.team, first.activations, Precision(first.bits, group_size))


class Quantized(nn.Module):
    """A module whose matrices are held by our layers, and still look like parameters."""

    _stacks: dict[str, Stack]
    # Parameters that another module still holds as floats, such as an embedding that is tied to the head.
    _tied: dict[str, torch.Tensor]
    _dtype: torch.dtype
    _call: Call
    _packed_biases: dict[str, bytes]  # what each stack's bias held when its layers copied it

    @classmethod
    def take_over(
        cls, module: nn.Module, stacks: dict[str, Stack], tied: dict[str, torch.Tensor], **attributes: object
    ) -> None:
        """Turns a float module into one of this class, with `stacks` in the place of its matrices."""
        dtype = getattr(module, next(iter(stacks))).dtype
        for name, stack in stacks.items():
            del module._parameters[name]
            bias = module._parameters.get(stack.bias_name)
            if bias is not None:
                bias.requires_grad_(False)
        module.__class__ = cls
        vars(module).update(attributes, _stacks=stacks, _tied=tied, _dtype=dtype, _is_hf_initialized=True)
        assert isinstance(module, cls)
        module._note_biases()
        module._link()

    def _note_biases(self, *names: str) -> None:
        """Records what the biases of these stacks, or of all, hold now."""
        noted = vars(self).setdefault("_packed_biases", {})
        for name in names or self._stacks:
            bias = self._parameters.get(self._stacks[name].bias_name)
            if bias is None:
                noted.pop(name, None)
            else:
                noted[name] = _contents(bias)

    def follow_biases(self) -> Call:
        """Packs again any stack whose bias was written to, and returns the call that is then up to date.

        It compares bytes, since a write through `.data` leaves no other trace.
        """
        if not _is_compiling() and self._packed_biases and not is_captured():
            for name, packed in list(self._packed_biases.items()):
                bias = self._parameters.get(self._stacks[name].bias_name)
                if bias is None or _contents(bias) != packed:
                    self._repack(name)
        return self._call

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        for owner in self._owners_of(name):
            self._packed_biases[owner] = _STALE

    def _owners_of(self, bias_name: str) -> list[str]:
        """The names of the stacks that add this bias."""
        return [owner for owner, stack in self._stacks.items() if stack.bias_name == bias_name]

    def _link(self) -> None:
        """Makes `_call` run the stacks' present layers."""
        (layer,) = self._stacks["weight"].layers
        vars(self)["_call"] = Call(layer)

    def _repack(
        self, name: str, values: torch.Tensor | None = None, scales: torch.Tensor | None = None
    ) -> None:
        """Builds a stack's layers again with the present bias, from `values` or its present weights."""
        stack = self._stacks[name]
        if values is None:
            values = stack.dense()
            scales = stack.lost_scales(values)
        if values.shape != stack.shape:
            raise ValueError(f"{name} must have shape {list(stack.shape)}, got {list(values.shape)}")
        bias = self._parameters.get(stack.bias_name)
        self._stacks[name] = stack.packed(values, bias, stack.options, scales)
        self._note_biases(name)
        self._link()

    def _resize(self, name: str, values: torch.Tensor) -> None:
        """Takes a matrix of another shape, as when a vocabulary grows.

        The bias follows at the next call, by when it has its new size too.
        """
        stack = replace(self._stacks[name], shape=tuple(values.shape))
        self._stacks[name] = stack.packed(values, None, stack.options)
        if name in self._packed_biases:
            self._packed_biases[name] = _STALE
        self._link()

    def __getattr__(self, name: str) -> Any:
        stack = vars(self).get("_stacks", {}).get(name)
        if stack is None:
            return super().__getattr__(name)
        if name in self._tied:
            return self._tied[name]
        return lazy_parameter(stack.shape, self._dtype, stack.dense)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._stacks:
            shape = self._stacks[name].shape
            if isinstance(value, torch.Tensor) and value.dim() == len(shape) == 2 and value.shape != shape:
                self._resize(name, value)
            else:
                self._repack(name, value)
            if name in self._tied:
                self._tied[name] = value
            return
        super().__setattr__(name, value)
        for owner in self._owners_of(name):
            self._repack(owner)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "Quantized":
        """torch casts and moves a module through this."""
        moved = fn(torch.empty(0, dtype=self._dtype, device="cpu"))
        if not moved.is_cpu:
            raise ValueError(f"a model with int8 layers stays on the CPU, and cannot move to {moved.device}")
        vars(self)["_dtype"] = moved.dtype
        self.follow_biases()
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._note_biases()  # a cast is no write: the layers keep their float32 copy
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, stack in self._stacks.items():
            if name in self._tied:
                destination[prefix + name] = self._tied[name] if keep_vars else self._tied[name].detach()
                continue
            values = stack.dense()
            destination[prefix + name] = values
            # Scales go into the metadata, so that the keys stay those of the float module.
            metadata = getattr(destination, "_metadata", {}).get(prefix[:-1])
            if metadata is None:
                continue
            scales = stack.lost_scales(values)
            if scales is not None:
                metadata[f"{name}_scale"] = scales
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        ours = {prefix + name for name in self._stacks}
        rest = {key: value for key, value in state_dict.items() if key not in ours}
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        for name, stack in self._stacks.items():
            values = state_dict.get(prefix + name)
            if values is None:
                missing_keys.append(prefix + name)
            try:
                if values is not None or prefix + stack.bias_name in state_dict:
                    self._repack(name, values, local_metadata.get(f"{name}_scale"))
            except (TypeError, ValueError) as error:
                error_msgs.append(f"{prefix}{name}: {error}")

    def follow_tied(self) -> None:
        """Takes up changes to the floats that it shares with another module."""
        for name, values in self._tied.items():
            self._repack(name, values)

    def __getstate__(self) -> dict[str, Any]:
        self.follow_biases()
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        stored = {key: value for key, value in state.items() if key not in ("_call", "_packed_biases")}
        return stored | {"_format": PICKLE_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_pickle_version(state.pop("_format"), "module")
        # A shallow copy must not share what an assignment changes.
        vars(self).update(state, _stacks=dict(state["_stacks"]), _tied=dict(state["_tied"]))
        self._note_biases()
        self._link()

    def first_layer(self) -> Linear:
        return next(iter(self._stacks.values())).layers[0]

    def extra_repr(self) -> str:
        shapes = ", ".join(f"{name}={list(stack.shape)}" for name, stack in self._stacks.items())
        first = self.first_layer()
        precision = f", bits={first.bits}, group_size={first.group_size}" if _has_groups(first) else ""
        return f"{shapes}, activations={first.activations}{precision}"


def call_of(module: Quantized) -> Call:
    """The call of the module's layers, as they were last packed."""
    return module._call


def tied_names_of(module: nn.Module) -> list[str]:
    """The names of a converted module's matrices that another module still holds as floats."""
    return list(module._tied) if isinstance(module, Quantized) else []


def after_loading(model: nn.Module, keys: nn.modules.module._IncompatibleKeys) -> None:
    """A hook that updates a tied head. A file has no weights for it, so they arrive through the embedding."""
    for path, module in model.named_modules():
        if isinstance(module, Quantized):
            tied = tuple(f"{path}.{name}" for name in tied_names_of(module))
            if any(key.endswith(tied) for key in keys.missing_keys):
                module.follow_tied()


class Int8Linear(Quantized, nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        call = self.follow_biases()
        return call(input)


class Int8Conv1D(Quantized):
    """GPT-2's Linear, whose weight is [ic, oc]."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        call = self.follow_biases()
        return call(x)


class Int8Experts(Quantized):
    """transformers' routed experts."""

    _activation: str
    _count: int  # of the experts

    def _link(self) -> None:
        gates_and_ups = self._stacks["gate_up_proj"].layers
        downs = self._stacks["down_proj"].layers
        experts = [
            GatedMLP(gate, up, down, activation=self._activation)
            for gate, up, down in zip(gates_and_ups[::2], gates_and_ups[1::2], downs, strict=False)
        ]
        vars(self).update(_call=Call(MoE(experts)), _count=len(downs))

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        call = self.follow_biases()
        # transformers marks "no expert" with the number of experts.
        ids = top_k_index.masked_fill(top_k_index == self._count, -1)
        return call(hidden_states, ids, top_k_weights)
