"""A stand-in for a weight that is no longer held as floats."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

_NEED_MEMORY = (
    torch.Tensor.numpy,
    torch.Tensor.tolist,
    torch.Tensor.__array__,
    torch.Tensor.__deepcopy__,
    torch.Tensor.__reduce_ex__,
)
_READ_ONLY = "an int8 weight cannot be changed in place: assign a new one, or use load_state_dict"


class LazyWeight(torch.Tensor):
    """Its shape, dtype and device cost nothing, since model code asks for them on every step.

    Any arithmetic dequantizes it. A write is refused, because it would not reach the layer.
    """

    dense: Callable[[], torch.Tensor]

    @staticmethod
    def __new__(
        cls, shape: tuple[int, ...], dtype: torch.dtype, dense: Callable[[], torch.Tensor]
    ) -> "LazyWeight":
        weight: LazyWeight = torch.Tensor._make_wrapper_subclass(
            cls, shape, dtype=dtype, device=torch.device("cpu")
        )
        weight.dense = dense
        return weight

    def __init__(self, *arguments: Any) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<int8 weight of shape {list(self.shape)}, read as {self.dtype}>"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            getattr(function, "__name__", "") in ("__set__", "__setitem__")
            and isinstance(args[0], cls)
            and getattr(getattr(function, "__self__", None), "__name__", "") != "requires_grad"
        ):
            raise RuntimeError(_READ_ONLY)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*(_densely(args) if function in _NEED_MEMORY else args), **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if function in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return LazyWeight(tuple(args[0].shape), args[0].dtype, args[0].dense)
        if function in (torch.ops.aten.slice.Tensor, torch.ops.aten.select.int):  # still read-only
            shape = function(torch.empty(args[0].shape, device="meta"), *args[1:]).shape
            return LazyWeight(tuple(shape), args[0].dtype, lambda: function(args[0].dense(), *args[1:]))
        given = dict(zip((argument.name for argument in function._schema.arguments), args, strict=False)) | (
            kwargs or {}
        )
        for argument in function._schema.arguments:
            if (
                argument.alias_info
                and argument.alias_info.is_write
                and isinstance(given.get(argument.name), cls)
            ):
                raise RuntimeError(_READ_ONLY)
        return function(*_densely(args), **_densely(kwargs or {}))


def _densely(arguments: Any) -> Any:
    return tree_map_only(LazyWeight, lambda weight: weight.dense().to(weight.dtype), arguments)
