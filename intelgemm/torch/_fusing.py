"""Finds gated MLPs by what their `forward` computes, never by their names."""

import inspect
import operator
import weakref
from types import CodeType
from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional
from torch.nn.modules import module as module_internals

from intelgemm._layers.fused import GatedMLP
from intelgemm.torch._calls import Call
from intelgemm.torch._modules import Int8Linear

_TANH = "GELUTanh", "NewGELUActivation", "FastGELUActivation", "AccurateGELUActivation"
_TRANSFORMERS_NAMES = {"SiLUActivation": "silu", "GELUActivation": "gelu"} | dict.fromkeys(_TANH, "gelu_tanh")
_GELU = {"none": "gelu", "tanh": "gelu_tanh"}


def activation_of(function: Any, approximate: Any = "none") -> str | None:
    """Our name for exactly this module or function, if we have one."""
    kind = type(function)
    if function is functional.silu or kind is nn.SiLU:
        return "silu"
    if function is functional.gelu or kind is nn.GELU:
        return _GELU.get(getattr(function, "approximate", approximate))
    is_transformers = kind.__module__ == "transformers.activations"
    return _TRANSFORMERS_NAMES.get(kind.__name__) if is_transformers else None


class _ChildrenAsLeaves(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return True


def _match(module: nn.Module) -> tuple[list[str], str] | None:
    """The gate, up, down and any activation child, if forward is just down(activation(gate(x)) * up(x))."""
    try:
        nodes = list(_ChildrenAsLeaves().trace(module).nodes)
    except Exception:  # a forward that cannot be traced is not proved to be anything
        return None

    def child_on(node: Any) -> Any:
        is_child = getattr(node, "op", "") == "call_module" and len(node.args) == 1 and not node.kwargs
        return node.args[0] if is_child and type(module._modules.get(node.target)) is Int8Linear else None

    x, down = nodes[0], nodes[-1].args[0]
    product = child_on(down)
    is_product = getattr(product, "target", None) in (operator.mul, torch.mul)
    if len(nodes) != 7 or not is_product or len(product.args) != 2:
        return None
    for activated, up in (product.args, product.args[::-1]):
        is_unary = isinstance(activated, fx.Node) and len(activated.args) == 1
        if not (is_unary and child_on(activated.args[0]) is child_on(up) is x):
            continue
        gate: Any = activated.args[0]
        own_module = [str(activated.target)] if activated.op == "call_module" else []
        function = module._modules.get(own_module[0]) if own_module else activated.target
        if gate is not up and (name := activation_of(function, activated.kwargs.get("approximate", "none"))):
            return [gate.target, up.target, down.target, *own_module], name
    return None


class FusedForward:
    """Stands in for a module's `forward` while its parts are as they were, and nobody is watching them."""

    def __init__(self, module: nn.Module, names: list[str], activation: str) -> None:
        # The module holds this, and a cycle would keep its weights until the garbage collector runs.
        self._module, self._activation = weakref.ref(module), activation
        self._parts: list[tuple[str, Any]] = [(name, module._modules[name]) for name in names]
        self._fuse()

    def _fuse(self) -> None:
        self._calls = [part._call for _, part in self._parts[:3]]
        self._call = Call(GatedMLP(*(call.layer for call in self._calls), activation=self._activation))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        watched: Any = module_internals._global_forward_hooks or module_internals._global_forward_pre_hooks
        for name, part in self._parts:
            watched = watched or (module is not None and module._modules.get(name) is not part)
            watched = watched or "forward" in part.__dict__ or part._forward_hooks or part._forward_pre_hooks
        if watched or kwargs or len(args) != 1:
            if module is None:
                raise RuntimeError("this forward belongs to a module that has been deleted")
            return type(module).forward(module, *args, **kwargs)
        for index in range(3):
            (part := self._parts[index][1]).follow_biases()
            if part._call is not self._calls[index]:  # it has loaded new weights
                self._fuse()
        return self._call(args[0])

    @property
    def __code__(self) -> CodeType:
        """torch.export asks a `forward` where its source is."""
        return FusedForward.__call__.__code__

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_module": self._module()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _module=weakref.ref(state["_module"]))


def fuse(module: nn.Module) -> None:
    children = list(module.children())
    if sum(type(child) is Int8Linear for child in children) != 3 or "forward" in vars(module):
        return
    if len(inspect.signature(module.forward).parameters) != 1:
        return
    # The graph may depend on the mode, as with dropout, so it must match in both.
    mode, matches = module.training, []
    for module.training in (True, False):
        matches.append(_match(module))
    module.training = mode
    if matches[0] and matches[0] == matches[1]:
        parts: list[Any] = [module._modules[name] for name in matches[0][0][:3]]
        gate, up, down = (part._call.layer for part in parts)
        # Unequal widths would broadcast, and the parts may come from different calls of `quantize`.
        if gate.oc == up.oc and len({(layer.team, layer.activations) for layer in (gate, up, down)}) == 1:
            vars(module)["forward"] = FusedForward(module, *matches[0])
