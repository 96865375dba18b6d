"""Decides which modules of a model become int8, and converts them one at a time."""

import ctypes
import os
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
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
from intelgemm._weights.recipe import Recipe
from intelgemm.torch._fusing import activation_of, fuse
from intelgemm.torch._modules import (
    Int8Conv1D,
    Int8Experts,
    Int8Linear,
    Quantized,
    Stack,
    after_loading,
    tied_names_of,
)

Model = TypeVar("Model", bound=nn.Module)
_team_of = cache(Team)


@dataclass(frozen=True)
class Target:
    """A module to convert. Its stacks have no layers yet."""

    name: str
    module: nn.Module
    kind: type[Quantized]
    stacks: dict[str, Stack]
    attributes: dict[str, object] = field(default_factory=dict)


def torch_team(team: Team | None) -> Team:
    """The given team, or one as large as torch's. OpenMP restarts its pool when regions differ in size."""
    if team is not None or os.environ.get("INTELGEMM_NUM_THREADS"):
        return team_or_default(team)
    threads = torch.get_num_threads()
    paid_for = allowed_topology().within_quota(threads)
    if paid_for < threads and not threads_from_environment():
        threads = paid_for  # torch counts cores, whatever the quota
    return _team_of(threads)


def _experts(name: str, module: Any) -> Target | str:
    """The target for transformers' routed experts, or why they must stay as they are."""
    gate = getattr(getattr(type(module), "_apply_gate", None), "__name__", "")
    is_plain = gate == "_default_apply_gate" and module.has_gate and module.is_concatenated
    if not is_plain or getattr(module, "has_post_expert_norm", False):
        return "its experts are not plain gated MLPs"
    activation = activation_of(getattr(module, "act_fn", None))
    if not activation:
        return "its activation is not silu or gelu"
    stacks = {}
    for parameter, parts in (("gate_up_proj", 2), ("down_proj", 1)):
        shape = tuple(getattr(module, parameter).shape)
        stacks[parameter] = Stack(shape, module.is_transposed, f"{parameter}_bias", parts)
    return Target(name, module, Int8Experts, stacks, {"_activation": activation})


def _recognize(name: str, module: Any) -> Target | str | None:
    """As `_examine`, but by the module's kind alone."""
    kind = type(module)
    if "down_proj" in module._parameters and module.down_proj.dim() == 3:
        return _experts(name, module)
    is_conv1d = (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")
    if kind is nn.Linear or is_conv1d:
        stack = Stack(tuple(module.weight.shape), transposed=is_conv1d, bias_name="bias")
        return Target(name, module, Int8Conv1D if is_conv1d else Int8Linear, {"weight": stack})
    if any(value.dim() == 3 and min(value.shape) > 1 for value in module.parameters(recurse=False)):
        is_convolution = isinstance(module, nn.modules.conv._ConvNd)
        return None if is_convolution else "it holds a stack of matrices that are not known experts"
    return "it is a subclass of nn.Linear" if isinstance(module, nn.Linear) else None


def _examine(name: str, module: nn.Module) -> Target | str | None:
    """What to make of a module, or why its matrices must stay as floats, or None if it has none."""
    if isinstance(module, Quantized):
        return None
    target = _recognize(name, module)
    if not isinstance(target, Target):
        return target
    if "forward" in vars(module) or not all(parameter in module._parameters for parameter in target.stacks):
        return "its forward or its weight has been replaced"
    for parameter in target.stacks:
        weight = getattr(module, parameter)
        if weight.dtype not in tensors.DTYPE_CODES or weight.numel() == 0:
            return f"its weight is {weight.dtype} of shape {list(weight.shape)}"
    return target


def _matches(pattern: str, path: str) -> bool:
    """Whether a pattern names the end of a module's path, or of the path of a module around it."""
    return fnmatchcase(f".{path}.", f"*.{pattern}.*")


def _skipped_ids(model: nn.Module, skip: str | Iterable[str]) -> set[int]:
    """The ids of the modules that stay floats without a warning: those that `skip` names, and routers."""
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    modules = dict(model.named_modules(remove_duplicate=False))
    skipped: set[int] = set()
    for pattern in patterns:
        checks.of_type("skip", pattern, str, "a list of module names")
        named = {id(module) for path, module in modules.items() if _matches(pattern, path)}
        if not named:
            raise ValueError(f"skip must name modules of the model, and none is called {pattern!r}")
        skipped |= named
    for module in modules.values():  # a router is small, and a wrong choice of expert costs much
        if "experts" in module._modules:
            routers = [child for name, child in module.named_children() if name in ("gate", "router")]
            skipped |= {id(part) for router in routers for part in router.modules()}
    return skipped


def find_targets(model: nn.Module, skip: str | Iterable[str]) -> list[Target]:
    """Lists the modules to convert, and warns of those with matrices that cannot be."""
    checks.of_type("model", model, nn.Module, "a torch.nn.Module")
    skipped = _skipped_ids(model, skip)
    targets = []
    left = []
    for name, module in model.named_modules():
        found = None if id(module) in skipped else _examine(name, module)
        if isinstance(found, Target):
            targets.append(found)
        elif found is not None:
            left.append(f"{name} ({found})")
    if left:
        warnings.warn(f"left as floats: {checks.listed(left, 3)}", RuntimeWarning, stacklevel=3)
    return targets


def _staying_ids(model: nn.Module, targets: list[Target]) -> set[int]:
    """The ids of the parameters that some module will still hold once the targets are converted."""
    leaving = {(id(target.module), name) for target in targets for name in target.stacks}
    return {
        id(value)
        for module in model.modules()
        for name, value in module._parameters.items()
        if (id(module), name) not in leaving
    }


def convert(model: nn.Module, targets: list[Target], pack: Callable[[Target, str], Stack]) -> None:
    """Converts the targets one at a time, then fuses gated MLPs. `pack` fills one of a target's stacks."""
    staying = _staying_ids(model, targets)
    trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda pad: None)
    for target in targets:
        module = target.module
        stacks = {name: pack(target, name) for name in target.stacks}
        tied = {name: getattr(module, name) for name in stacks if id(getattr(module, name)) in staying}
        target.kind.take_over(module, stacks, tied, **target.attributes)
        trim(0)  # glibc would keep the freed floats, which our arenas cannot reuse
    for module in model.modules():
        fuse(module)
    if any(tied_names_of(target.module) for target in targets):
        model.register_load_state_dict_post_hook(after_loading)  # type: ignore[no-untyped-call]


def _require_finite_on_cpu(target: Target) -> None:
    for name, values in target.module.named_parameters(target.name, recurse=False):
        if not values.is_cpu:
            raise ValueError(f"{name} must be on the CPU, and is on {values.device}")
        if not all(bound.isfinite() for bound in torch.aminmax(values.detach())):
            raise ValueError(f"{name} must be finite, and has NaN or infinity")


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
    converted = [module for module in model.modules() if isinstance(module, Quantized)]
    if not targets and any(module.first_layer().activations != activations for module in converted):
        raise ValueError(f"the model is int8 already, so its activations cannot become {activations}")
    for target in targets:  # before anything is changed
        _require_finite_on_cpu(target)

    def pack(target: Target, name: str) -> Stack:
        stack = target.stacks[name]
        bias = target.module._parameters.get(stack.bias_name)
        return stack.packed(
            getattr(target.module, name),
            bias,
            replace(options, precision=Recipe.of_model(options).precision_of(target.name)),
        )

    convert(model, targets, pack)
    return model
