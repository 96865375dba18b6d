"""CPU torch tensors as the plain layers' arguments. Imported only once a tensor has been seen."""

from collections.abc import Sequence
from math import prod
from typing import NoReturn

import torch

from intelgemm import _core
from intelgemm._layers import dtypes
from intelgemm._layers.dtypes import refuse_fp8

DTYPE_CODES = {getattr(torch, name): code for code, name in enumerate(_core.DTYPES)}
NO_BACKWARD = "intelgemm's int8 layers are for inference, and have no backward pass"


class _NoBackward(torch.autograd.Function):
    """Keeps the result in the graph, so that a gradient through it is an error and not a silent zero."""

    @staticmethod
    def forward(context: object, x: torch.Tensor, result: list[torch.Tensor]) -> torch.Tensor:
        return result[0]  # it comes in a list, so that torch does not take it for an input

    @staticmethod
    def backward(context: object, *gradients: torch.Tensor) -> NoReturn:
        raise RuntimeError(NO_BACKWARD)


_dispatch_modes = torch._C._len_torch_dispatch_stack
_in_transform = torch._C._are_functorch_transforms_active


def is_captured() -> bool:
    """Whether torch is recording or faking operators, so that work on a pointer would be lost or crash."""
    return _dispatch_modes() > 0 or _in_transform()


def _has_memory(tensor: torch.Tensor) -> bool:
    """Whether it is neither fake nor freed. A storage that was freed starts at address 0."""
    if torch._is_functional_tensor(tensor) or isinstance(tensor, torch._subclasses.FakeTensor):
        return False
    return not _is_plain(tensor) or tensor.data_ptr() > 4 * tensor.storage_offset()


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether its operators are torch's, and not those of a subclass."""
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def _require_dense_cpu(name: str, tensor: torch.Tensor) -> None:
    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense CPU tensor, got a {tensor.layout} one on {tensor.device}")
    if is_captured() or (tensor.numel() and not _has_memory(tensor)):
        advice = "To capture intelgemm's layers, use the modules of intelgemm.torch"
        raise TypeError(f"{name} must be a tensor with memory, outside any tracing. {advice}")


def to_numpy(name: str, tensor: torch.Tensor) -> dtypes.Array:
    """A view of the same memory."""
    _require_dense_cpu(name, tensor)
    tensor = tensor.detach().resolve_neg()
    if tensor.dtype == torch.bfloat16:
        values: dtypes.Array = tensor.view(torch.int16).numpy().view(dtypes.BFLOAT16)
        return values
    try:
        return tensor.numpy()
    except TypeError:
        refuse_fp8(name, tensor.dtype)
        raise TypeError(
            f"{name} is {tensor.dtype}, which is not taken; use float32, bfloat16 or float16"
        ) from None


def from_numpy(array: dtypes.Array) -> torch.Tensor:
    if array.dtype == dtypes.BFLOAT16:
        return torch.from_numpy(array.view("i2")).view(torch.bfloat16)
    return torch.from_numpy(array)


def run_directly(
    native: _core.Layer, x: torch.Tensor, ic: int, ocs: Sequence[int], routing: Sequence[int]
) -> list[torch.Tensor] | None:
    """Runs a layer on x's memory as it is. Returns None if x needs a copy or an error instead.

    The weights have pushed torch's code out of the caches, so each question to a tensor costs half a
    microsecond, and none is asked twice.
    """
    if type(x) is not torch.Tensor or _dispatch_modes() or _in_transform() or not x.is_cpu:
        return None
    try:
        *leading, width = x.shape
        pointer = x.data_ptr()
        dtype = DTYPE_CODES[x.dtype]
    except (RuntimeError, KeyError, ValueError):  # it is nested or sparse, of another dtype, or a scalar
        return None
    # A freed tensor's pointer is only its offset, so a high one spares the slower question.
    if width != ic or not x.is_contiguous() or x.is_neg() or not (pointer >> 44 or _has_memory(x)):
        return None
    results = []
    addresses = []
    for oc in ocs:
        y = x.new_empty((*leading, oc))
        results.append(y)
        addresses.append(y.data_ptr())
    native.run(pointer, dtype, prod(leading), addresses, dtype, 0, *routing)
    return results


def in_graph(x: torch.Tensor, results: list[torch.Tensor]) -> list[torch.Tensor]:
    """Ties the results to x if it needs a gradient, so that a backward pass fails clearly."""
    if x.requires_grad and torch.is_grad_enabled():
        return [_NoBackward.apply(x, [y]) for y in results]  # type: ignore[no-untyped-call]
    return results
