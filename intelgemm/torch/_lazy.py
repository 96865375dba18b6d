"""A stand-in for a weight that is no longer held as floats."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_any_only, tree_map_only

_CPU = torch.device("cpu")
_NEED_MEMORY = (torch.Tensor.tolist, torch.Tensor.__deepcopy__, torch.Tensor.__reduce_ex__)
_AS_ARRAY = (torch.Tensor.numpy, torch.Tensor.__array__)
_READ_ONLY = "an int8 weight cannot be changed in place: assign a new one, or use load_state_dict"


class LazyWeight(torch.Tensor):
    """Its shape, dtype and device cost nothing, since model code asks for them on every step.

    Any arithmetic dequantizes it. A write is refused, because it would not reach the layer.
    """

    dense: Callable[[], torch.Tensor]

    @staticmethod
    def __new__(cls, like: torch.Tensor, dense: Callable[[], torch.Tensor]) -> "LazyWeight":
        """`dense` gives the values, with the shape, strides and dtype of `like`."""
        wrap = torch.Tensor._make_wrapper_subclass
        weight: LazyWeight = wrap(cls, like.shape, like.stride(), dtype=like.dtype, device=_CPU)
        weight.dense = dense
        return weight

    def __init__(self, *arguments: Any) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<int8 weight of shape {list(self.shape)}, read as {self.dtype}>"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        sets = getattr(function, "__name__", "") in ("__set__", "__setitem__") and isinstance(args[0], cls)
        if sets and getattr(getattr(function, "__self__", None), "__name__", "") != "requires_grad":
            raise RuntimeError(_READ_ONLY)
        with torch._C.DisableTorchFunctionSubclass():
            if function in _AS_ARRAY:
                array = function(*_densely(args), **(kwargs or {}))
                array.flags.writeable = False
                return array
            return function(*(_densely(args) if function in _NEED_MEMORY else args), **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, schema = kwargs or {}, function._schema.arguments
        given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
        written = [given.get(each.name) for each in schema if each.alias_info and each.alias_info.is_write]
        if tree_any_only(cls, lambda _: True, written):
            raise RuntimeError(_READ_ONLY)
        if not (function.is_view and isinstance(args[0], cls)):
            return function(*_densely(args), **_densely(kwargs))
        # One that may copy, as `reshape`, arrives whole only under inference_mode.
        decomposed = function.decompose(*args, **kwargs)
        return _views(function, args, kwargs) if decomposed is NotImplemented else decomposed


def _views(function: Any, args: Any, kwargs: Any) -> Any:
    """They stay read-only, as a write through one would be lost too."""
    weight, *rest = args
    like = torch.empty_strided(weight.shape, weight.stride(), dtype=weight.dtype, device="meta")

    def dense() -> Any:
        return function(weight.dense(), *rest, **kwargs)

    if isinstance(shapes := function(like, *rest, **kwargs), torch.Tensor):
        return LazyWeight(shapes, dense)
    return [LazyWeight(each, partial(lambda at: dense()[at], index)) for index, each in enumerate(shapes)]


def _densely(arguments: Any) -> Any:
    return tree_map_only(LazyWeight, lambda weight: weight.dense(), arguments)


def lazy_parameter(shape: tuple[int, ...], dtype: torch.dtype, dense: Callable[[], Any]) -> LazyWeight:
    weight = LazyWeight(torch.empty(shape, dtype=dtype, device="meta"), lambda: dense().to(dtype))
    vars(weight)["_is_param"] = True  # how a tensor subclass passes for an nn.Parameter
    return weight
