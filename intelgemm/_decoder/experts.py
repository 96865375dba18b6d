"""A layer's mixture of experts, with its router."""

from dataclasses import dataclass

import numpy as np

from intelgemm import _core
from intelgemm._checkpoints.names import MIXTRAL_PARTS, MLP_PARTS
from intelgemm._checkpoints.weight import Weight
from intelgemm._decoder.blueprint import Blueprint, Made
from intelgemm._layers.fused import MoE, MultiLinear
from intelgemm._layers.layer import weight_bytes
from intelgemm._layers.linear import linear_of
from intelgemm._layers.quantize import quantize_weight
from intelgemm._layers.team import Team

_PASS_ROWS = 1024  # each pass of a prompt reads nearly all the experts
_MAX_EXPERTS = 4096


@dataclass(frozen=True)
class Mixture:
    """cpp/decoder/experts.h says how the router uses these."""

    experts: int
    width: int
    top_k: int
    normalizes: bool
    is_sigmoid: bool = False  # it then has a bias for choosing too
    groups: int = 1
    kept_groups: int = 1
    scale: float = 1.0
    shared_width: int = 0


def _router_logits(weight: Weight, team: Team) -> MultiLinear:
    """A wrong choice of expert costs much, so a second matrix holds the rounding error of the first."""
    q, scale = weight.int8()
    with _core.DefaultFloatMode():
        error = quantize_weight(weight.dense() - q * scale[:, None])
    return MultiLinear(linear_of(part, None, team, "int8x2") for part in ((q, scale), error))


def _check(model: Blueprint, mixture: Mixture) -> None:
    size, rest = divmod(mixture.experts, mixture.groups)
    if mixture.experts > _MAX_EXPERTS:
        raise model.settings.error(f"it has {mixture.experts} experts, and the limit is {_MAX_EXPERTS}")
    if rest or mixture.kept_groups > mixture.groups or (size < 2 and mixture.kept_groups < mixture.groups):
        raise model.settings.error(
            f"n_group, {mixture.groups}, must cut {mixture.experts} experts into equal groups of two "
            f"or more, and be at least topk_group, {mixture.kept_groups}"
        )
    if mixture.top_k > size * mixture.kept_groups:
        raise model.settings.error(
            f"num_experts_per_tok is {mixture.top_k}, of only {size * mixture.kept_groups} experts"
        )


def add_experts(model: Blueprint, layer: int, mixture: Mixture) -> None:
    _check(model, mixture)
    tensors, module = model.tensors, f"model.layers.{layer}.mlp"
    if f"{(mixtrals := f'model.layers.{layer}.block_sparse_moe')}.gate.weight" in tensors:
        module = mixtrals
    parts = MIXTRAL_PARTS if f"{module}.experts.0.{MIXTRAL_PARTS[0]}.weight" in tensors else MLP_PARTS
    experts = [
        model.want_mlp([f"{module}.experts.{index}.{part}" for part in parts], mixture.width)
        for index in range(mixture.experts)
    ]
    shared = None
    if mixture.shared_width:
        shared = model.want_mlp(
            [f"{module}.shared_experts.{part}" for part in MLP_PARTS], mixture.shared_width
        )
    gate = tensors.want_weight(f"{module}.gate", mixture.experts, model.hidden)
    bias = np.empty(0, np.float32).copy
    if mixture.is_sigmoid:
        bias = tensors.want_vector(f"{module}.gate.e_score_correction_bias", mixture.experts)  # type: ignore[assignment]
    norm, model.pass_rows = model.norm(f"model.layers.{layer}.post_attention_layernorm"), _PASS_ROWS

    def make() -> Made:
        logits, moe = (
            _router_logits(gate(), tensors.team),
            MoE((load() for load in experts), shared and shared()),
        )
        choosing = mixture.groups, mixture.kept_groups, mixture.top_k, mixture.normalizes, mixture.scale
        router = _core.Router(logits._op, mixture.is_sigmoid, bias().tolist(), *choosing)
        always = weight_bytes(moe._shared._matrices) if moe._shared else 0
        routed = (model.hold(moe._matrices) - always) * mixture.top_k // mixture.experts
        # The router's weights count once, as in a file of int8.
        return _core.Experts(router, moe._op, model.residual, norm()), always + routed + model.hold(
            logits._matrices
        ) // 2

    model.add("experts", make)
