"""How vLLM's parameters come and go. Floats are packed a layer at a time, as soon as each has loaded."""

import ctypes
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from vllm.model_executor.model_loader.reload import layerwise

from intelgemm.vllm._stored import TAKEN, Stored


def empty(stored: Stored | None, *shape: int, dtype: torch.dtype, is_meta: bool) -> torch.Tensor:
    """A tensor for vLLM to load weights of this shape into. `dtype` is that of floats."""
    if stored and stored.is_packed:
        if shape[-1] % 4:
            raise ValueError(f"packed int8 needs a rank's columns to be a multiple of 4, got {shape[-1]}")
        return torch.empty(*shape[:-1], shape[-1] // 4, dtype=torch.int32)
    return torch.empty(shape, dtype=torch.int8 if stored else dtype, device="meta" if is_meta else None)


def unknown_scales(*shape: int) -> torch.Tensor:
    """A tensor for scales. One that the checkpoint lacks stays NaN, and is refused."""
    return torch.full(shape, torch.nan, dtype=torch.float32)


def as_int8(weights: torch.Tensor) -> torch.Tensor:
    """In packed words, each byte is 128 too large."""
    return weights.view(torch.int8) ^ -128 if weights.dtype == torch.int32 else weights


def for_floats(loader: Callable[..., object]) -> Callable[..., object]:
    """Makes a loader refuse bytes, which vLLM would cast to floats without their scales.

    No setting warns of them in DeepSeek's channel INT8.
    """

    @wraps(loader)
    def load(param: torch.Tensor, loaded_weight: torch.Tensor, *others: object, **options: object) -> object:
        if loaded_weight.element_size() == 1:
            raise ValueError(f"this checkpoint holds {loaded_weight.dtype}, and {TAKEN}")
        return loader(param, loaded_weight, *others, **options)

    return load


def process_once_loaded(layer: Any) -> None:
    """Has vLLM give the layer's meta parameters memory only when all of their tensors have come."""
    layerwise.initialize_online_processing(layer)


def require_all_loaded(layer: Any, name: str) -> None:
    """vLLM would leave zeros in the place of a tensor that the checkpoint lacks."""
    progress = layerwise.get_layerwise_info(layer)
    bias = getattr(layer, "bias", None)
    uncounted = 0 if bias is None else bias.numel()  # vLLM does not count a bias that comes before any weight
    if progress.load_numel + uncounted < (progress.load_numel_total or 0):
        raise ValueError(
            f"the checkpoint has {progress.load_numel} of the {progress.load_numel_total} weights of {name}"
        )


def replace(layer: torch.nn.Module, name: str, values: torch.Tensor) -> None:
    """A packed weight leaves an empty parameter, since vLLM asks weights for their dtype."""
    setattr(layer, name, torch.nn.Parameter(values, requires_grad=False))


def give_memory_back() -> None:
    """Both glibc and tcmalloc, which vLLM's CPU build preloads, keep freed memory until they are asked."""
    process = ctypes.CDLL(None)
    if hasattr(process, "malloc_trim"):
        process.malloc_trim(0)
    if hasattr(process, "MallocExtension_ReleaseFreeMemory"):
        process.MallocExtension_ReleaseFreeMemory()
