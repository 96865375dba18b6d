"""Decides which modules of a model become int8, and converts them one at a time."""

import ctypes
import os
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, TypeVar

import torch
from torch import nn

from intelgemm._base import checks
from intelgemm._layers import tensors
from intelgemm._layers.options import LayerOptions
from intelgemm._layers.team import Team, team_or_default
from intelgemm._machine.host import allowed_topology
from intelgemm._machine.seating import threads_from_environment
from intelgemm._weights.recipe import options_in_a_model
from intelgemm.torch._fusing import activation_of, fuse
from intelgemm.torch._modules import Int8Conv1D, Int8Experts, Int8Linear, Quantized, Stack, after_loading

Model = TypeVar("Model", bound=nn.Module)
_team_of = cache(Team)


@dataclass(frozen=True)
class Target:
    """A module to convert. Its stacks have no layers yet."""

    name: str
    module: nn.Module
    kind: type[Quantized]
    stacks: dict[str, Stack]
    attributes: dict[str, Any] = field(default_factory=dict)


def torch_team(team: Team | None) -> Team:
    """As many threads as torch uses, since OpenMP restarts its pool when regions differ in size."""
    if team is not None or os.environ.get("INTELGEMM_NUM_THREADS"):
        return team_or_default(team)
    threads = torch.get_num_threads()
    if (paid_for := allowed_topology().within_quota(threads)) < threads and not threads_from_environment():
        threads = paid_for  # torch counts cores, whatever the quota
    return _team_of(threads)


def _experts(name: str, module: Any) -> Target | str:
    gate = getattr(getattr(type(module), "_apply_gate", None), "__name__", "")
    is_plain = gate == "_default_apply_gate" and module.has_gate and module.is_concatenated
    if not is_plain or getattr(module, "has_post_expert_norm", False):
        return "its experts are not plain gated MLPs"
    if not (activation := activation_of(getattr(module, "act_fn", None))):
        return "its activation is not silu or gelu"
    stacks = {}
    for own, parts in (("gate_up_proj", 2), ("down_proj", 1)):
        stacks[own] = Stack(tuple(getattr(module, own).shape), module.is_transposed, f"{own}_bias", parts)
    return Target(name, module, Int8Experts, stacks, {"_activation": activation})


def _examine(name: str, module: Any) -> Target | str | None:
    """What to make of a module, or why one that holds matrices must stay as it is."""
    kind = type(module)
    if isinstance(module, Quantized):
        return None
    if "down_proj" in module._parameters and module.down_proj.dim() == 3:
        target = _experts(name, module)
    elif kind is nn.Linear or (kind.__name__, kind.__module__) == ("Conv1D", "transformers.pytorch_utils"):
        stack = Stack(tuple(module.weight.shape), kind is not nn.Linear, "bias")
        target = Target(name, module, Int8Linear if kind is nn.Linear else Int8Conv1D, {"weight": stack})
    elif any(value.dim() == 3 and min(value.shape) > 1 for value in module.parameters(recurse=False)):
        is_convolution = isinstance(module, nn.modules.conv._ConvNd)
        return None if is_convolution else "it holds a stack of matrices that are not known experts"
    else:
        return "it is a subclass of nn.Linear" if isinstance(module, nn.Linear) else None
    if isinstance(target, str):
        return target
    if "forward" in vars(module) or not all(own in module._parameters for own in target.stacks):
        return "its forward or its weight has been replaced"
    for own in target.stacks:
        if (weight := getattr(module, own)).dtype not in tensors.DTYPE_CODES or weight.numel() == 0:
            return f"its weight is {weight.dtype} of shape {list(weight.shape)}"
    return target


def _names(pattern: str, module: str) -> bool:
    """A pattern names a module by the end of its path, and with it everything inside."""
    return fnmatchcase(f".{module}.", f"*.{pattern}.*")


def find_targets(model: nn.Module, skip: str | Iterable[str]) -> list[Target]:
    checks.of_type("model", model, nn.Module, "a torch.nn.Module")
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    modules, skipped = dict(model.named_modules(remove_duplicate=False)), set()
    for pattern in patterns:
        checks.of_type("skip", pattern, str, "a list of module names")
        if not (named := {id(module) for name, module in modules.items() if _names(pattern, name)}):
            raise ValueError(f"skip must name modules of the model, and none is called {pattern!r}")
        skipped |= named
    for module in modules.values():  # a router is small, and a wrong choice of expert costs much
        if "experts" in module._modules:
            routers = [child for name, child in module.named_children() if name in ("gate", "router")]
            skipped |= {id(part) for router in routers for part in router.modules()}

    found = {name: _examine(name, own) for name, own in model.named_modules() if id(own) not in skipped}
    if left := [f"{name} ({why})" for name, why in found.items() if isinstance(why, str)]:
        warnings.warn(f"left as floats: {checks.listed(left, 3)}", RuntimeWarning, stacklevel=3)
    return [target for target in found.values() if isinstance(target, Target)]


def convert(model: nn.Module, targets: list[Target], pack: Callable[[Target, str], Stack]) -> None:
    """`pack` fills one of a target's stacks."""
    leaving = {(id(target.module), name) for target in targets for name in target.stacks}
    held = ((module, *each) for module in model.modules() for each in module._parameters.items())
    staying = {id(value) for module, name, value in held if (id(module), name) not in leaving}
    trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda pad: None)
    for target in targets:
        stacks = {name: pack(target, name) for name in target.stacks}
        tied = {name: own for name in stacks if id(own := getattr(target.module, name)) in staying}
        target.kind.take_over(target.module, stacks, tied, **target.attributes)
        trim(0)  # glibc would keep the freed floats, which our arenas cannot reuse
    for module in model.modules():
        fuse(module)
    if any(isinstance(target.module, Quantized) and target.module._tied for target in targets):
        model.register_load_state_dict_post_hook(after_loading)  # type: ignore[no-untyped-call]


def quantize(
    model: Model,
    *,
    skip: str | Iterable[str] = (),
    team: Team | None = None,
    activations: str = "int8x2",
    bits: int | None = None,
    group_size: int | None = None,
) -> Model:
    """Converts a model's Linear layers, gated MLPs and experts to int8, in place, and returns it.

    Args:
        skip: modules to leave as floats, with all that is in them. A name may be the end of a path,
            as "down_proj", or a pattern, as "layers.*.self_attn".
        team: by default, torch's own threads.
        activations: "int8x2" keeps the accuracy that plain "int8" loses on some models.
        bits, group_size: as for `intelgemm.Linear`.
    """
    options = LayerOptions.of(torch_team(team), activations, bits, group_size)
    targets = find_targets(model, skip)
    converted = [own.first_layer().activations for own in model.modules() if isinstance(own, Quantized)]
    if not targets and set(converted) - {activations}:
        raise ValueError(f"the model is int8 already, so its activations cannot become {activations}")
    for target in targets:  # before anything is changed
        for name, values in target.module.named_parameters(target.name, recurse=False):
            if not values.is_cpu:
                raise ValueError(f"{name} must be on the CPU, and is on {values.device}")
            if not all(bound.isfinite() for bound in torch.aminmax(values.detach())):
                raise ValueError(f"{name} must be finite, and has NaN or infinity")

    def pack(target: Target, name: str) -> Stack:
        stack, own = target.stacks[name], target.module
        bias = own._parameters.get(stack.bias_name)
        return stack.packed(getattr(own, name), bias, options_in_a_model(options, target.name))

    convert(model, targets, pack)
    return model
