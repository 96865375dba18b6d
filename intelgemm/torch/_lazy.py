"""A stand-in for a weight that is no longer held as floats."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_any_only, tree_map_only

_CPU = torch.device("cpu")
_NEED_MEMORY = (torch.Tensor.tolist, torch.Tensor.__deepcopy__, torch.Tensor.__reduce_ex__)
_AS_ARRAY = (torch.Tensor.numpy, torch.Tensor.__array__)
_READ_ONLY = "an int8 weight cannot be changed in place: assign a new one, or use load_state_dict"


class LazyWeight(torch.Tensor):
    """A read-only tensor whose values are dequantized whenever arithmetic needs them.

    Its shape, dtype and device cost nothing, since model code asks for them on every step. A write is
    refused, because it would not reach the layer.
    """

    dense: Callable[[], torch.Tensor]

    @staticmethod
    def __new__(cls, like: torch.Tensor, dense: Callable[[], torch.Tensor]) -> "LazyWeight":
        """`dense` gives the values, with the shape, strides and dtype of `like`."""
        wrap = torch.Tensor._make_wrapper_subclass
        weight: LazyWeight = wrap(cls, like.shape, like.stride(), dtype=like.dtype, device=_CPU)
        weight.dense = dense
        return weight

    def __init__(self, *arguments: object) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<int8 weight of shape {list(self.shape)}, read as {self.dtype}>"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Handles the methods that never reach an operator, such as setters and `numpy`."""
        kwargs = kwargs or {}
        is_setter = getattr(function, "__name__", "") in ("__set__", "__setitem__")
        if is_setter and isinstance(args[0], cls) and not _sets_requires_grad(function):
            raise RuntimeError(_READ_ONLY)
        with torch._C.DisableTorchFunctionSubclass():
            if function in _AS_ARRAY:
                array = function(*_densely(args), **kwargs)
                array.flags.writeable = False
                return array
            if function in _NEED_MEMORY:
                args = _densely(args)
            return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Handles operators: it refuses writes, keeps views lazy, and gives the rest dense values."""
        kwargs = kwargs or {}
        if tree_any_only(cls, lambda _: True, _written_by(function, args, kwargs)):
            raise RuntimeError(_READ_ONLY)
        if not (function.is_view and isinstance(args[0], cls)):
            return function(*_densely(args), **_densely(kwargs))
        # One that may copy, as `reshape`, arrives whole only under inference_mode.
        decomposed = function.decompose(*args, **kwargs)
        return _views(function, args, kwargs) if decomposed is NotImplemented else decomposed


def _sets_requires_grad(setter: object) -> bool:
    attribute = getattr(setter, "__self__", None)
    return getattr(attribute, "__name__", "") == "requires_grad"


def _written_by(operator: OpOverload, args: Sequence[object], kwargs: dict[str, object]) -> list[object]:
    """The arguments that an operator writes to."""
    parameters = operator._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    return [given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write]


def _views(
    function: OpOverload, args: Sequence[Any], kwargs: dict[str, object]
) -> LazyWeight | list[LazyWeight]:
    """Applies a view operator lazily. The views are read-only, as a write through one would be lost too."""
    weight, *rest = args
    like = torch.empty_strided(weight.shape, weight.stride(), dtype=weight.dtype, device="meta")

    def dense() -> Any:
        return function(weight.dense(), *rest, **kwargs)

    def dense_part(index: int) -> Any:
        return dense()[index]

    shapes = function(like, *rest, **kwargs)
    if isinstance(shapes, torch.Tensor):
        return LazyWeight(shapes, dense)
    return [LazyWeight(shape, partial(dense_part, index)) for index, shape in enumerate(shapes)]


def _densely(arguments: Any) -> Any:
    """The same arguments, with each lazy weight dequantized."""
    return tree_map_only(LazyWeight, lambda weight: weight.dense(), arguments)


def lazy_parameter(
    shape: tuple[int, ...], dtype: torch.dtype, dense: Callable[[], torch.Tensor]
) -> LazyWeight:
    """A parameter whose values come from `dense` each time that they are needed."""
    weight = LazyWeight(torch.empty(shape, dtype=dtype, device="meta"), lambda: dense().to(dtype))
    vars(weight)["_is_param"] = True  # how a tensor subclass passes for an nn.Parameter
    return weight
