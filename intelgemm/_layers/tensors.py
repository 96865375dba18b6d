"""CPU torch tensors as the plain layers' arguments. Imported only once a tensor has been seen."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from intelgemm import _core
from intelgemm._layers import dtypes

DTYPE_CODES = {getattr(torch, name): code for code, name in enumerate(_core.DTYPES)}
NO_BACKWARD = "intelgemm's int8 layers are for inference, and have no backward pass"


class _NoBackward(torch.autograd.Function):
    """Keeps the result in the graph, so that a gradient through it is an error and not a silent zero."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, result: list[torch.Tensor]) -> torch.Tensor:
        return result[0]

    @staticmethod
    def backward(context: Any, *gradients: Any) -> NoReturn:
        raise RuntimeError(NO_BACKWARD)


_dispatch_modes, _in_transform = torch._C._len_torch_dispatch_stack, torch._C._are_functorch_transforms_active


def is_captured() -> bool:
    """Whether torch is recording or faking operators, so that work on a pointer would be lost or crash."""
    return _dispatch_modes() > 0 or _in_transform()


def _has_memory(tensor: torch.Tensor) -> bool:
    """A storage that was freed starts at address 0."""
    if torch._is_functional_tensor(tensor) or isinstance(tensor, torch._subclasses.FakeTensor):
        return False
    return not _is_plain(tensor) or tensor.data_ptr() > 4 * tensor.storage_offset()


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def _require_dense_cpu(name: str, tensor: torch.Tensor) -> None:
    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense CPU tensor, got a {tensor.layout} one on {tensor.device}")
    if is_captured() or (tensor.numel() and not _has_memory(tensor)):
        raise TypeError(
            f"{name} must be a tensor with memory, outside any tracing. To capture intelgemm's "
            "layers, use the "
            "modules of intelgemm.torch"
        )


def to_numpy(name: str, tensor: torch.Tensor) -> dtypes.Array:
    """A view of the same memory."""
    _require_dense_cpu(name, tensor)
    tensor = tensor.detach().resolve_neg()
    return (
        tensor.view(torch.int16).numpy().view(dtypes.BFLOAT16)
        if tensor.dtype == torch.bfloat16
        else tensor.numpy()
    )


def from_numpy(array: dtypes.Array) -> torch.Tensor:
    return (
        torch.from_numpy(array.view("i2")).view(torch.bfloat16)
        if array.dtype == dtypes.BFLOAT16
        else torch.from_numpy(array)
    )


def is_direct(x: torch.Tensor, ic: int) -> bool:
    """Whether its pointer can go to the extension as it is."""
    return (
        type(x) is torch.Tensor
        and x.is_cpu
        and x.dtype in DTYPE_CODES
        and x.layout is torch.strided
        and x.dim() > 0
        and x.size(-1) == ic
        and x.is_contiguous()
        and not x.is_neg()
        and not is_captured()
        and x.data_ptr() > 4 * x.storage_offset()
    )


def run_directly(
    native: _core.Layer, x: torch.Tensor, ocs: Sequence[int], routing: tuple[int, ...]
) -> list[torch.Tensor]:
    *leading, ic = x.shape
    results = [x.new_empty((*leading, oc)) for oc in ocs]
    dtype = DTYPE_CODES[x.dtype]
    native.run(x.data_ptr(), dtype, x.numel() // ic, [y.data_ptr() for y in results], dtype, 0, *routing)
    return results


def in_graph(x: torch.Tensor, results: list[torch.Tensor]) -> list[torch.Tensor]:
    if x.requires_grad and torch.is_grad_enabled():
        return [_NoBackward.apply(x, [y]) for y in results]  # type: ignore[no-untyped-call]
    return results
