"""The modules that converted ones become.

A module is converted by changing its class, so its attributes, its hooks and every reference to it
stay. Its state dict keeps the float module's keys, so either can load the other's.
"""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from intelgemm import _core
from intelgemm._layers.fused import GatedMLP, MoE
from intelgemm._layers.groups import Groups
from intelgemm._layers.layer import PICKLE_VERSION, check_pickle_version
from intelgemm._layers.linear import Linear, linear_of
from intelgemm._layers.options import LayerOptions
from intelgemm._layers.quantize import quantize_weight
from intelgemm._layers.tensors import is_captured
from intelgemm._planning.plan import INT8
from intelgemm._planning.precision import Precision
from intelgemm.torch._calls import Call
from intelgemm.torch._lazy import lazy_parameter

_Maybe = torch.Tensor | None
_is_compiling = torch.compiler.is_compiling


def _exactly(matrix: torch.Tensor, scale: torch.Tensor) -> torch.Tensor | None:
    """The int8 that gives this matrix with these scales, unless someone has edited it."""
    q = (matrix.double() / scale[:, None]).nan_to_num(0).round().clamp(-128, 127).to(torch.int8)
    return q if torch.equal(q * scale[:, None], matrix.float()) else None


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
        """Views, [oc, ic] each."""
        tensor = tensor.mT if self.transposed else tensor
        stacked = tensor if len(self.shape) == 3 else [tensor]
        return [part for matrix in stacked for part in matrix.chunk(self.parts)]

    def dense(self) -> torch.Tensor:
        values = torch.empty(self.shape, dtype=torch.float32, device="cpu")
        for matrix, layer in zip(self.matrices(values), self.layers, strict=True):
            matrix.numpy()[...] = layer.to_float()
        return values

    def lost_scales(self, values: torch.Tensor) -> torch.Tensor | None:
        """The scales, unless quantizing `values` finds them again. An imported -128 prevents that."""
        if any(layer._plans.form != INT8 for layer in self.layers):
            return None
        scales = np.stack([layer.to_int8()[1] for layer in self.layers])
        found = np.stack([quantize_weight(matrix.numpy())[1] for matrix in self.matrices(values)])
        return None if np.array_equal(scales, found) else torch.from_numpy(scales)

    def packed(
        self, values: torch.Tensor, bias: _Maybe, options: LayerOptions, scales: _Maybe = None
    ) -> "Stack":
        team, activations, precision = options.team, options.activations, options.precision._asdict()
        matrices, layers = self.matrices(values.detach()), []
        for index, matrix in enumerate(matrices):
            own_bias = None if bias is None else bias.reshape(len(matrices), -1)[index]
            q = None if scales is None else _exactly(matrix, scales[index])
            if (kept := self._unchanged_groups(index, matrix)) is not None:
                layer = linear_of(kept, own_bias, team, activations)
            elif scales is None or q is None:
                layer = Linear(matrix, own_bias, team=team, activations=activations, **precision)
            else:
                layer = Linear.from_int8(q, scales[index], own_bias, team=team, activations=activations)
            layers.append(layer)
        return replace(self, layers=layers)

    def _unchanged_groups(self, index: int, matrix: torch.Tensor) -> Groups | None:
        """Quantizing a layer's own values again would not find its groups."""
        has_groups = self.layers and self.layers[index]._plans.form != INT8
        if has_groups and isinstance(own := self.layers[index]._weights(), Groups):
            return own if torch.equal(torch.from_numpy(own.to_float()), matrix.float()) else None
        return None

    @property
    def options(self) -> LayerOptions:
        """Those of its layers, for new weights."""
        first = self.layers[0]
        size = first.group_size or (None if first.bits == 8 else _core.MAX_IC)
        return LayerOptions(first.team, first.activations, Precision(first.bits, size))


class Quantized(nn.Module):
    _stacks: dict[str, Stack]
    # Parameters that another module still holds as floats, such as an embedding that is tied to the head.
    _tied: dict[str, torch.Tensor]
    _dtype: torch.dtype
    _call: Call
    _packed_biases: dict[str, bytes]  # what each stack's bias held when its layers copied it

    @classmethod
    def take_over(cls, module: nn.Module, stacks: dict[str, Stack], tied: Any, **attributes: Any) -> None:
        dtype = getattr(module, next(iter(stacks))).dtype
        for name, stack in stacks.items():
            del module._parameters[name]
            if (bias := module._parameters.get(stack.bias_name)) is not None:
                bias.requires_grad_(False)
        module.__class__ = cls
        vars(module).update(attributes, _stacks=stacks, _tied=tied, _dtype=dtype, _is_hf_initialized=True)
        assert isinstance(module, cls)
        module._note_biases()
        module._link()

    def _note_biases(self, *names: str) -> None:
        noted = vars(self).setdefault("_packed_biases", {})
        for name in names or self._stacks:
            if (bias := self._parameters.get(self._stacks[name].bias_name)) is None:
                noted.pop(name, None)
            else:
                noted[name] = _contents(bias)

    def follow_biases(self) -> None:
        """Takes up writes into a bias. One through `.data` leaves no other trace than its bytes."""
        if not _is_compiling() and self._packed_biases and not is_captured():
            for name, packed in list(self._packed_biases.items()):
                bias = self._parameters.get(self._stacks[name].bias_name)
                if bias is None or _contents(bias) != packed:
                    self._repack(name)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        for owner in self._owners_of(name):
            self._packed_biases[owner] = b""  # the next call follows it

    def _owners_of(self, bias_name: str) -> list[str]:
        return [owner for owner, stack in self._stacks.items() if stack.bias_name == bias_name]

    def _link(self) -> None:
        (layer,) = self._stacks["weight"].layers
        vars(self)["_call"] = Call(layer)

    def _repack(self, name: str, values: _Maybe = None, scales: _Maybe = None) -> None:
        stack = self._stacks[name]
        if values is None:
            scales = stack.lost_scales(values := stack.dense())
        if values.shape != stack.shape:
            raise ValueError(f"{name} must have shape {list(stack.shape)}, got {list(values.shape)}")
        bias = self._parameters.get(stack.bias_name)
        self._stacks[name] = stack.packed(values, bias, stack.options, scales)
        self._note_biases(name)
        self._link()

    def _resize(self, name: str, values: torch.Tensor) -> None:
        """As when a vocabulary grows. The bias follows at the next call, by when it has its new size too."""
        stack = replace(self._stacks[name], shape=tuple(values.shape))
        self._stacks[name] = stack.packed(values, None, stack.options)
        if name in self._packed_biases:
            self._packed_biases[name] = b""
        self._link()

    def __getattr__(self, name: str) -> Any:
        if (stack := vars(self).get("_stacks", {}).get(name)) is None:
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

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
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
            destination[prefix + name] = values = stack.dense()
            metadata = getattr(destination, "_metadata", {}).get(prefix[:-1])
            if metadata is not None and (scales := stack.lost_scales(values)) is not None:
                metadata[f"{name}_scale"] = scales
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, local_metadata: Any, *more: Any) -> None:
        _, missing_keys, _, error_msgs = more
        ours = {prefix + name for name in self._stacks}
        rest = {key: value for key, value in state_dict.items() if key not in ours}
        super()._load_from_state_dict(rest, prefix, local_metadata, *more)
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
        precision = "" if first._plans.form == INT8 else f", bits={first.bits}, group_size={first.group_size}"
        return f"{shapes}, activations={first.activations}{precision}"


def after_loading(model: nn.Module, keys: Any) -> None:
    """A file of a tied model has no head, whose weights then arrive through the embedding."""
    for path, module in model.named_modules():
        tied = tuple(f"{path}.{name}" for name in module._tied) if isinstance(module, Quantized) else ()
        if any(key.endswith(tied) for key in keys.missing_keys):
            module.follow_tied()


class Int8Linear(Quantized, nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        self.follow_biases()
        return self._call(input)


class Int8Conv1D(Quantized):
    """GPT-2's Linear, whose weight is [ic, oc]."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        self.follow_biases()
        return self._call(x)


class Int8Experts(Quantized):
    """transformers' routed experts."""

    _activation: str

    def _link(self) -> None:
        firsts, downs = self._stacks["gate_up_proj"].layers, self._stacks["down_proj"].layers
        experts = map(partial(GatedMLP, activation=self._activation), firsts[::2], firsts[1::2], downs)
        vars(self).update(_call=Call(MoE(experts)), _count=len(downs))

    def forward(self, hidden_states: torch.Tensor, top_k_index: Any, top_k_weights: Any) -> torch.Tensor:
        self.follow_biases()
        # transformers marks "no expert" with the number of experts.
        ids = top_k_index.masked_fill(top_k_index == self._count, -1)
        return self._call(hidden_states, ids, top_k_weights)
