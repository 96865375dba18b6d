"""Calls a layer from a module: directly, or as a custom operator when torch captures or fakes a tensor."""

from typing import Any
from weakref import WeakValueDictionary

import torch

from intelgemm._layers import tensors
from intelgemm._layers.fused import MoE
from intelgemm._layers.layer import NO_ROUTING, SingleLayer

# The operator finds its layer by its handle. That comes as a tensor, so that one compiled graph serves every
# block of the same shape.
_LAYERS: WeakValueDictionary[int, Any] = WeakValueDictionary()
_is_compiling, _tracing_state = torch.compiler.is_compiling, torch._C._get_tracing_state


@torch.library.custom_op("intelgemm::layer", mutates_args=())
def _operator(x: torch.Tensor, routing: list[torch.Tensor], key: torch.Tensor, oc: int) -> torch.Tensor:
    if (layer := _LAYERS.get(int(key))) is None:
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


def _remember(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.ic, ctx.routing = inputs[0].shape[-1], len(inputs[1])


_operator.register_autograd(
    lambda ctx, gradient: (_no_backward(gradient, ctx.ic), [None] * ctx.routing, None, None),
    setup_context=_remember,
)


class Call:
    """A layer as a function of tensors."""

    def __init__(self, layer: SingleLayer | MoE) -> None:
        self.layer, self._ic, self._ocs, self._native = layer, layer.ic, layer._ocs, layer._native
        with torch.inference_mode(False):
            self._key = torch.tensor(layer.handle, device="cpu")
        _LAYERS[layer.handle] = layer

    def __call__(self, x: torch.Tensor, *routing: torch.Tensor) -> torch.Tensor:
        if not _is_compiling():
            if _tracing_state():  # it would record the result as a constant
                raise RuntimeError("torch.jit.trace cannot record intelgemm's layers; use torch.compile")
            is_plain = not (routing or x.requires_grad)
            if results := is_plain and tensors.run_directly(self._native, x, self._ic, self._ocs, NO_ROUTING):
                return results[0]
            if not (tensors.is_captured() or isinstance(x, torch._subclasses.FakeTensor)):
                return self.layer(x, *routing)  # type: ignore[no-any-return]
        return _operator(x, list(routing), self._key, self._ocs[0])  # type: ignore[no-any-return]

    def __reduce__(self) -> tuple[Any, ...]:
        return Call, (self.layer,)
