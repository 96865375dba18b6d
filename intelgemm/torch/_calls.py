"""Calls a layer from a module: directly, or as a custom operator when torch captures or fakes a tensor."""

from typing import Any
from weakref import WeakValueDictionary

import torch

from intelgemm._layers import tensors
from intelgemm._layers.fused import MoE
from intelgemm._layers.layer import NO_ROUTING, SingleLayer, native_of, output_widths_of

# The operator finds its layer by its handle. That comes as a tensor, so that one compiled graph serves every
# block of the same shape.
_LAYERS: WeakValueDictionary[int, SingleLayer | MoE] = WeakValueDictionary()
_is_compiling = torch.compiler.is_compiling
_tracing_state = torch._C._get_tracing_state


@torch.library.custom_op("intelgemm::layer", mutates_args=())
def _operator(x: torch.Tensor, routing: list[torch.Tensor], key: torch.Tensor, oc: int) -> torch.Tensor:
    layer = _LAYERS.get(int(key))
    if layer is None:
        problem = "this graph calls an intelgemm layer that is gone, or belongs to another process"
        raise RuntimeError(f"{problem}. A graph holds no weights: load the model here, and capture it again")
    with torch.utils._python_dispatch._disable_current_modes():
        y: torch.Tensor = layer(x.detach(), *routing)
    return y


@_operator.register_fake
def _result(x: torch.Tensor, routing: list[torch.Tensor], key: torch.Tensor, oc: int) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], oc))


# The compiler traces the backward pass whether or not it will run, so that is an operator which fails when
# it does.
@torch.library.custom_op("intelgemm::no_backward", mutates_args=())
def _no_backward(gradient: torch.Tensor, ic: int) -> torch.Tensor:
    raise RuntimeError(tensors.NO_BACKWARD)


@_no_backward.register_fake
def _gradient(gradient: torch.Tensor, ic: int) -> torch.Tensor:
    return gradient.new_empty((*gradient.shape[:-1], ic))


def _prepare_backward(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, routing, _, _ = inputs
    ctx.ic = x.shape[-1]
    ctx.routing_count = len(routing)


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, list[None], None, None]:
    """A gradient for each of the operator's arguments, of which only x has one."""
    return _no_backward(gradient, ctx.ic), [None] * ctx.routing_count, None, None


_operator.register_autograd(_backward, setup_context=_prepare_backward)


class Call:
    """A layer as a function of tensors."""

    def __init__(self, layer: SingleLayer | MoE) -> None:
        self.layer = layer
        self._ic = layer.ic
        self._ocs = output_widths_of(layer)
        self._native = native_of(layer)
        with torch.inference_mode(False):
            self._key = torch.tensor(layer.handle, device="cpu")
        _LAYERS[layer.handle] = layer

    def __call__(self, x: torch.Tensor, *routing: torch.Tensor) -> torch.Tensor:
        if not _is_compiling():
            if _tracing_state():  # it would record the result as a constant
                raise RuntimeError("torch.jit.trace cannot record intelgemm's layers; use torch.compile")
            if not routing and not x.requires_grad:
                results = tensors.run_directly(self._native, x, self._ic, self._ocs, NO_ROUTING)
                if results:
                    return results[0]
            if not (tensors.is_captured() or isinstance(x, torch._subclasses.FakeTensor)):
                return self.layer(x, *routing)  # type: ignore[no-any-return]
        return _operator(x, list(routing), self._key, self._ocs[0])  # type: ignore[no-any-return]

    def __reduce__(self) -> tuple[object, ...]:
        return Call, (self.layer,)
