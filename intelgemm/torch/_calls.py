"""Calls a layer from a module: directly, or under torch.compile as a custom operator."""

from typing import Any, NoReturn
from weakref import WeakValueDictionary

import torch

from intelgemm._layers import tensors
from intelgemm._layers.fused import MoE
from intelgemm._layers.layer import SingleLayer

# An operator takes only tensors and numbers, so it finds its layer by this key.
_LAYERS: WeakValueDictionary[int, Any] = WeakValueDictionary()


@torch.library.custom_op("intelgemm::layer", mutates_args=())
def _operator(x: torch.Tensor, routing: list[torch.Tensor], key: int, oc: int) -> torch.Tensor:
    y: torch.Tensor = _LAYERS[key](x.detach(), *routing)
    return y


@_operator.register_fake
def _result(x: torch.Tensor, routing: list[torch.Tensor], key: int, oc: int) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], oc))


# The compiler traces the backward pass whether or not it will run, so that is an operator which fails when
# it does.
@torch.library.custom_op("intelgemm::no_backward", mutates_args=())
def _no_backward(gradient: torch.Tensor, ic: int) -> torch.Tensor:
    raise RuntimeError(tensors.NO_BACKWARD)


@_no_backward.register_fake
def _gradient(gradient: torch.Tensor, ic: int) -> torch.Tensor:
    return gradient.new_empty((*gradient.shape[:-1], ic))


def _remember(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.ic, ctx.routing = inputs[0].shape[-1], len(inputs[1])


_operator.register_autograd(
    lambda ctx, gradient: (_no_backward(gradient, ctx.ic), [None] * ctx.routing, None, None),
    setup_context=_remember,
)


class Call:
    """A layer as a function of tensors."""

    def __init__(self, layer: SingleLayer | MoE) -> None:
        self.layer, self.key, self._ic, self._oc = layer, id(layer), layer.ic, layer.oc
        self._run = layer._native.run
        _LAYERS[self.key] = layer

    def __call__(self, x: torch.Tensor, *routing: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor
        if torch.compiler.is_compiling():
            y = _operator(x, list(routing), self.key, self._oc)
        elif torch._C._get_tracing_state():  # it would record the result as a constant
            _refuse_tracing()
        elif routing or x.requires_grad or not tensors.is_direct(x, self._ic):
            y = self.layer(x, *routing)
        else:  # decode's own path, where every microsecond shows
            y = x.new_empty((*x.shape[:-1], self._oc))
            self._run(x.data_ptr(), tensors.DTYPE_CODES[x.dtype], x.numel() // self._ic, (y.data_ptr(),))
        return y

    def __reduce__(self) -> tuple[Any, ...]:
        return Call, (self.layer,)


def _refuse_tracing() -> NoReturn:
    raise RuntimeError("torch.jit.trace cannot record intelgemm's layers; use torch.compile")
