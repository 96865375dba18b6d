"""A layer's mixture of experts, with its router."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from intelgemm import _core
from intelgemm._base.objects import once
from intelgemm._files.names import MIXTRAL_PARTS, MLP_PARTS
from intelgemm._graph.modules import Module
from intelgemm._graph.settings import Settings
from intelgemm._graph.step import Bound, Folds, Step, Wires
from intelgemm._graph.steps import BlockByLayer, GatedMlp, input_name, read_mlp
from intelgemm._graph.values import Value
from intelgemm._layers.dtypes import Array
from intelgemm._layers.fused import Clamped, GatedMLP, MoE, MultiLinear
from intelgemm._layers.layer import matrices_of, op_of, weight_bytes
from intelgemm._layers.linear import Linear, linear_of
from intelgemm._weights.parameters import Matrix, MlpMatrices, Parameter, Reading, Role, Vector
from intelgemm._weights.prepared import Int8Rows, TwiceRounded
from intelgemm._weights.recipe import PRECISE
from intelgemm._weights.stores import PackedWeights

_FEWEST_SAMPLED_TOKENS = 32  # from which an expert is calibrated


@dataclass(frozen=True, kw_only=True)
class Mixture:
    """A mixture's sizes, and how its router scores the experts. A token takes the `top_k` best."""

    experts: int
    top_k: int
    width: int  # of an expert
    activation: str | Clamped
    is_sigmoid: bool = False  # in place of a softmax over all experts. A bias then helps to choose them
    normalizes: bool = True  # the chosen scores, so that they add up to one
    scale: float = 1.0  # of the chosen scores, after that
    expert_groups: int = 1  # DeepSeek's routers choose only among the experts of the best groups
    kept_groups: int = 1
    shared_width: int = 0  # of the expert that every token takes, if there is one
    weighs_shared: bool = False  # by the sigmoid of a logit of its own
    bias: bool = False  # of every matrix, the router's too


class Experts(Step):
    kind = "experts"
    folds = Folds.NORM
    can_add = True
    reads_before_writing = True
    pass_rows = 1024  # each pass of a prompt reads nearly all the experts

    def __init__(
        self,
        x: Value,
        module: Module,
        mixture: Mixture,
        router: Module,
        router_input: Value | None,
        expert_scales: Module | None,
    ) -> None:
        inputs = [x] if router_input is None else [x, router_input]
        super().__init__(*inputs)
        self.mixture = mixture
        self._module = module
        self._expert = GatedMlp(width=mixture.width, activation=mixture.activation, bias=mixture.bias)

        # The shared expert's logit is one more row of the router.
        self._routers = [Matrix(str(router), mixture.experts, x.width, role=Role.ROUTER)]
        if mixture.weighs_shared:
            self._routers.append(Matrix(str(module.shared_expert_gate), 1, x.width, role=Role.ROUTER))

        chooser = module if "e_score_correction_bias" in module else router
        self._logit_bias = self._per_expert(router.bias if mixture.bias else None)
        self._choice_bias = self._per_expert(chooser.e_score_correction_bias if mixture.is_sigmoid else None)
        self._scales = self._per_expert(expert_scales)

        self._shared: list[MlpMatrices] = []
        if mixture.shared_width:
            shared = module.shared_expert if mixture.weighs_shared else module.shared_experts
            self._shared = [replace(self._expert, width=mixture.shared_width).matrices(shared, x.width)]

    def _per_expert(self, tensor: Module | None) -> Vector | None:
        return None if tensor is None else Vector(str(tensor), self.mixture.experts)

    @once
    def _routed(self) -> list[MlpMatrices]:
        experts = self._module.experts
        parts = MIXTRAL_PARTS if f"{MIXTRAL_PARTS[0]}.weight" in experts[0] else MLP_PARTS
        expert = replace(self._expert, parts=parts)
        return [
            expert.matrices(experts[index], self.inputs[0].width) for index in range(self.mixture.experts)
        ]

    def mlps(self) -> Sequence[MlpMatrices]:
        return [*self._routed, *self._shared]

    def parameters(self) -> Iterable[Parameter]:
        for matrices in self.mlps():
            yield from matrices
        yield from self._routers
        yield from filter(None, [self._logit_bias, self._scales, self._choice_bias])

    def norm_readers(self) -> Sequence[Matrix]:
        if len(self.inputs) > 1:  # the router has a norm of its own
            return ()
        return [*self._gates_and_ups(), *self._routers]

    def _gates_and_ups(self) -> list[Matrix]:
        return [matrix for mlp in (*self._shared, *self._routed) for matrix in (mlp.gate, mlp.up)]

    def shown_inputs(self) -> Mapping[str, int]:
        return {input_name(str(self._module.experts)): 0}

    def problem(self) -> str | None:
        mixture = self.mixture
        if mixture.experts > _core.MAX_EXPERTS:
            return f"it has {mixture.experts} experts, and the limit is {_core.MAX_EXPERTS}"
        groups, kept = mixture.expert_groups, mixture.kept_groups
        group_size, rest = divmod(mixture.experts, groups)
        if rest or kept > groups or (group_size < 2 and kept < groups):
            cut = f"must cut {mixture.experts} experts into equal groups of two or more"
            return f"n_group, {groups}, {cut}, and be at least topk_group, {kept}"
        if mixture.top_k > group_size * kept:
            return f"num_experts_per_tok is {mixture.top_k}, of only {group_size * kept} experts"
        return None

    def _router_logits(self, weights: PackedWeights) -> MultiLinear:
        """Two layers, whose results add up to the logits."""

        def joined(parts: list[Int8Rows], bias: Array | None) -> Linear:
            integers = np.concatenate([part.integers for part in parts])
            scales = np.concatenate([part.scales for part in parts])
            return linear_of((integers, scales), bias, weights.team, PRECISE)

        routers = [weights.unpacked(matrix, TwiceRounded) for matrix in self._routers]
        bias = weights.vectors[self._logit_bias] if self._logit_bias else None
        first = joined([router.first for router in routers], bias)
        return MultiLinear([first, joined([router.remainder for router in routers], None)])

    def _router(self, weights: PackedWeights, logits: MultiLinear) -> _core.Router:
        mixture = self.mixture
        scales = weights.vectors[self._scales] if self._scales else np.full(mixture.experts, mixture.scale)
        return _core.Router(
            logits=op_of(logits),
            is_sigmoid=mixture.is_sigmoid,
            choice_bias=list(weights.vectors[self._choice_bias]) if self._choice_bias else [],
            expert_groups=mixture.expert_groups,
            kept_groups=mixture.kept_groups,
            top_k=mixture.top_k,
            normalizes=mixture.normalizes,
            scales=list(scales),
        )

    def _nearest_tokens(self, logits: Array) -> Iterator[Array]:
        """For each routed expert, the tokens that choose it, and if they are few those that nearly do."""
        mixture = self.mixture
        logits = logits[:, : mixture.experts]
        margins = logits - np.sort(logits, axis=1)[:, -mixture.top_k, None]
        for margin in margins.T:
            count = max(int((margin >= 0).sum()), _FEWEST_SAMPLED_TOKENS)
            yield np.argsort(-margin, kind="stable")[:count]

    def _read(
        self, router: MultiLinear, layers: list[GatedMLP], inputs: Sequence[Array], is_first: Array
    ) -> Iterator[Reading]:
        x = inputs[0]
        yield Reading(matrices=self._gates_and_ups(), rows=x, is_first=is_first)
        logits, remainders = router(inputs[-1])
        of_shared = [np.arange(len(x))] * len(self._shared)
        chosen = [*self._nearest_tokens(logits + remainders), *of_shared]
        for layer, matrices, tokens in zip(layers, self.mlps(), chosen, strict=True):
            yield self._expert.reading_of_down(layer, matrices, x[tokens], is_first[tokens])

    def bind(self, weights: PackedWeights, wires: Wires) -> Bound:
        logits = self._router_logits(weights)
        for matrix in self._routers:
            weights.release(matrix)
        routed = [self._expert.layer(weights, matrices) for matrices in self._routed]
        shared = [self._expert.layer(weights, matrices) for matrices in self._shared]
        moe = MoE(routed, *shared)
        router = self._router(weights, logits)
        native = _core.Experts(router, op_of(moe), wires.inputs, wires.outputs[0], wires.adds)

        routed_bytes = weight_bytes(matrix for expert in routed for matrix in matrices_of(expert))
        unread = routed_bytes - routed_bytes * self.mixture.top_k // self.mixture.experts
        unread += weight_bytes(matrices_of(logits)) // 2  # the router counts once, as in a file of int8
        reader = partial(self._read, logits, [*routed, *shared])
        return Bound(native, [*matrices_of(moe), *matrices_of(logits)], unread_bytes=unread, reader=reader)


def mix_experts(
    x: Value,
    module: Module,
    mixture: Mixture,
    *,
    router: Module | None = None,
    router_input: Value | None = None,
    expert_scales: Module | None = None,
) -> Value:
    """The weighted sum of the experts that the router chooses for each token.

    Args:
        module: it has the list `experts`, and perhaps a shared expert.
        router: the router's matrix, if that is not `module.gate`.
        router_input: what the router reads, if that is not `x`.
        expert_scales: a tensor with a factor for each expert's score.
    """
    router = module.gate if router is None else router
    return Experts(x.in_heads(1), module, mixture, router, router_input, expert_scales).new_output(1, x.width)


def read_mlp_or_mixture(
    settings: Settings, mixture: Mixture, is_dense: Callable[[int], bool]
) -> BlockByLayer:
    """A block that is the model's MLP in the layers whose index `is_dense`, and the mixture in the others."""
    settings.skip("intermediate_size")  # for where no layer is dense

    def feed_forward(x: Value, module: Module, index: int) -> Value:
        return read_mlp(settings)(x, module) if is_dense(index) else mix_experts(x, module, mixture)

    return feed_forward


def mixture_module(layer: Module) -> Module:
    """A layer's mixture. Mixtral's files, and those that follow them, do not call it `mlp`."""
    return layer.block_sparse_moe if "gate.weight" in layer.block_sparse_moe else layer.mlp


def read_expert_count(settings: Settings, name: str, default: int) -> int:
    """The family's own setting, or `num_local_experts`, which transformers takes for it in every family."""
    return settings.size("num_local_experts", settings.size(name, default))
