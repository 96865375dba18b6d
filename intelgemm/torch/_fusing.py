"""Finds gated MLPs by what their `forward` computes, never by their names."""

import inspect
import operator
import weakref
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.nn import functional
from torch.nn.modules import module as module_internals

from intelgemm._layers.fused import GatedMLP
from intelgemm._layers.linear import Linear
from intelgemm.torch._calls import Call
from intelgemm.torch._modules import Int8Linear, call_of

_TRANSFORMERS_NAMES = {
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
    "AccurateGELUActivation": "gelu_tanh",
}
_GELU: dict[object, str] = {"none": "gelu", "tanh": "gelu_tanh"}  # by torch's `approximate`
_NODES_IN_A_GATED_MLP = 7  # x, gate, up, the activation, the product, down and the output


def activation_of(function: object, approximate: object = "none") -> str | None:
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


class _Match(NamedTuple):
    children: list[str]  # the names of gate, up, down, and the activation if that is a module
    activation: str


def _linear_input(module: nn.Module, node: object) -> object:
    """The argument of a node that calls a converted Linear child of `module`, or else None."""
    if not isinstance(node, fx.Node) or node.op != "call_module" or len(node.args) != 1 or node.kwargs:
        return None
    return node.args[0] if type(module._modules.get(str(node.target))) is Int8Linear else None


def _match(module: nn.Module) -> _Match | None:
    """Names a module's parts, if its forward is just down(activation(gate(x)) * up(x))."""
    try:
        nodes = list(_ChildrenAsLeaves().trace(module).nodes)
    except Exception:  # a forward that cannot be traced is not proved to be anything
        return None
    if len(nodes) != _NODES_IN_A_GATED_MLP:
        return None
    x = nodes[0]
    down = nodes[-1].args[0]
    product = _linear_input(module, down)
    if not isinstance(product, fx.Node) or product.target not in (operator.mul, torch.mul):
        return None
    if len(product.args) != 2:
        return None

    for activated, up in (product.args, product.args[::-1]):
        if not isinstance(activated, fx.Node) or not isinstance(up, fx.Node) or len(activated.args) != 1:
            continue
        gate = activated.args[0]
        if not isinstance(gate, fx.Node) or gate is up:
            continue
        if _linear_input(module, gate) is not x or _linear_input(module, up) is not x:
            continue
        children = [str(gate.target), str(up.target), str(down.target)]
        function: object = activated.target
        if activated.op == "call_module":
            children.append(str(activated.target))
            function = module._modules.get(str(activated.target))
        activation = activation_of(function, activated.kwargs.get("approximate", "none"))
        if activation:
            return _Match(children, activation)
    return None


def _match_in_both_modes(module: nn.Module) -> _Match | None:
    """As `_match`, if training makes no difference to the graph. It does with dropout."""
    was_training = module.training
    module.training = True
    in_training = _match(module)
    module.training = False
    in_inference = _match(module)
    module.training = was_training
    return in_inference if in_inference == in_training else None


def _linear_behind(call: Call) -> Linear:
    assert isinstance(call.layer, Linear)
    return call.layer


class FusedForward:
    """Stands in for a module's `forward` while its parts are as they were, and nobody is watching them.

    Saved models name this class and its attributes.
    """

    def __init__(self, module: nn.Module, names: list[str], activation: str) -> None:
        # The module holds this, and a cycle would keep its weights until the garbage collector runs.
        self._module = weakref.ref(module)
        self._activation = activation
        self._parts: list[tuple[str, Any]] = [(name, module._modules[name]) for name in names]
        self._fuse()

    def _fuse(self) -> None:
        self._calls = [call_of(part) for _, part in self._parts[:3]]
        gate, up, down = (_linear_behind(call) for call in self._calls)
        self._call = Call(GatedMLP(gate, up, down, activation=self._activation))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        # The fused layer would skip hooks, a replaced part, and a part's replaced forward.
        must_unfuse: object = (
            module_internals._global_forward_hooks or module_internals._global_forward_pre_hooks
        )
        for name, part in self._parts:
            is_replaced = module is not None and module._modules.get(name) is not part
            if is_replaced or "forward" in part.__dict__ or part._forward_hooks or part._forward_pre_hooks:
                must_unfuse = True
        if must_unfuse or kwargs or len(args) != 1:
            if module is None:
                raise RuntimeError("this forward belongs to a module that has been deleted")
            return type(module).forward(module, *args, **kwargs)
        for index in range(3):
            call = self._parts[index][1].follow_biases()
            if call is not self._calls[index]:  # it has loaded new weights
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
    """Makes a module run as one GatedMLP, if that is what it computes."""
    children = list(module.children())
    if sum(type(child) is Int8Linear for child in children) != 3 or "forward" in vars(module):
        return
    if len(inspect.signature(module.forward).parameters) != 1:
        return
    match = _match_in_both_modes(module)
    if match is None:
        return
    parts: list[Any] = [module._modules[name] for name in match.children[:3]]
    gate, up, down = (part.first_layer() for part in parts)
    # Unequal widths would broadcast, and the parts may come from different calls of `quantize`.
    if gate.oc == up.oc and len({(layer.team, layer.activations) for layer in (gate, up, down)}) == 1:
        vars(module)["forward"] = FusedForward(module, match.children, match.activation)
