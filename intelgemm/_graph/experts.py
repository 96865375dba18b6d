"""A layer's mixture of experts, with its router."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from intelgemm import _core
from intelgemm._files.names import MIXTRAL_PARTS, MLP_PARTS
from intelgemm._files.weight import Weight
from intelgemm._graph.settings import Settings
from intelgemm._graph.steps import ByLayer, Folds, Loaded, MlpSizes, Step, Wires, read_mlp
from intelgemm._graph.tensors import Matrix, Module, Tensor, Vector, Weights
from intelgemm._graph.values import Value
from intelgemm._layers.dtypes import Array
from intelgemm._layers.fused import Clamped, MoE, MultiLinear
from intelgemm._layers.layer import weight_bytes
from intelgemm._layers.linear import linear_of
from intelgemm._layers.quantize import quantize_weight
from intelgemm._layers.team import Team


@dataclass(frozen=True)
class Mixture:
    """cpp/decoder/experts.h says how the router uses these."""

    experts: int
    top_k: int
    width: int
    activation: str | Clamped
    normalizes: bool = True
    is_sigmoid: bool = False  # it then has a bias for choosing too
    sets: int = 1
    kept_sets: int = 1
    scale: float = 1.0
    shared_width: int = 0
    weighs_shared: bool = False  # by the sigmoid of a logit of its own
    bias: bool = False  # of every matrix, the router's too


class Routing(NamedTuple):
    """For a router that is not the module's `gate`, or that does not read the experts' own input."""

    router: Module | None = None
    x: Value | None = None
    scales: Module | None = None  # a tensor with a factor for each expert


def _router_logits(weights: list[Weight], bias: Array | None, team: Team) -> MultiLinear:
    """A wrong choice of expert costs much, so a second matrix holds the rounding error of the first."""
    q, scale = map(np.concatenate, zip(*(weight.int8() for weight in weights), strict=True))
    with _core.DefaultFloatMode():
        error = quantize_weight(np.concatenate([weight.dense() for weight in weights]) - q * scale[:, None])
    return MultiLinear([linear_of((q, scale), bias, team, "int8x2"), linear_of(error, None, team, "int8x2")])


class Experts(Step):
    kind, folds, can_add, reads_before_writing = "experts", Folds.NORM, True, True
    pass_rows = 1024  # each pass of a prompt reads nearly all the experts

    def __init__(self, x: Value, module: Module, mixture: Mixture, routing: Routing) -> None:
        super().__init__(x, *filter(None, [routing.x]))
        self.mixture, self._module, router = mixture, module, routing.router or module.gate
        self._routers = [Matrix(str(router), mixture.experts, x.width, use="weight")]
        if mixture.weighs_shared:
            self._routers.append(Matrix(str(module.shared_expert_gate), 1, x.width, use="weight"))
        chooser = module if "e_score_correction_bias" in module else router
        vectors = {"logits": mixture.bias and router.bias, "scales": routing.scales}
        vectors["choice"] = mixture.is_sigmoid and chooser.e_score_correction_bias
        self._vectors = {use: Vector(str(name), mixture.experts) for use, name in vectors.items() if name}
        self._sizes = MlpSizes(x.width, mixture.width, mixture.activation, mixture.bias)
        shared = module.shared_expert if mixture.weighs_shared else module.shared_experts
        width = mixture.shared_width
        self._shared = replace(self._sizes, width=width).matrices(shared) if width else []

    def _routed(self) -> Iterator[list[Matrix]]:
        experts = self._module.experts
        parts = MIXTRAL_PARTS if f"{MIXTRAL_PARTS[0]}.weight" in experts[0] else MLP_PARTS
        return (self._sizes.matrices(experts[index], parts) for index in range(self.mixture.experts))

    def tensors(self) -> Iterable[Tensor]:
        for matrices in self._routed():
            yield from matrices
        yield from self._shared
        yield from self._routers
        yield from self._vectors.values()

    def problem(self) -> str | None:
        mixture = self.mixture
        size, rest = divmod(mixture.experts, mixture.sets)
        if mixture.experts > _core.MAX_EXPERTS:
            return f"it has {mixture.experts} experts, and the limit is {_core.MAX_EXPERTS}"
        if rest or mixture.kept_sets > mixture.sets or (size < 2 and mixture.kept_sets < mixture.sets):
            cut = f"must cut {mixture.experts} experts into equal groups of two or more"
            return f"n_group, {mixture.sets}, {cut}, and be at least topk_group, {mixture.kept_sets}"
        if mixture.top_k > size * mixture.kept_sets:
            return f"num_experts_per_tok is {mixture.top_k}, of only {size * mixture.kept_sets} experts"
        return None

    def adjusted(self, weights: Weights, norm: Array) -> Array:
        if len(self.inputs) > 1:  # the router has a norm of its own
            return norm
        experts = [matrix for matrices in (self._shared, *self._routed()) for matrix in matrices[:2]]
        return weights.without_outliers(norm, [*experts, *self._routers])

    def load(self, weights: Weights, wires: Wires) -> Loaded:
        mixture, vectors = self.mixture, {use: weights.vector(each) for use, each in self._vectors.items()}
        routers = list(map(weights.weight, self._routers))
        logits = _router_logits(routers, vectors.get("logits"), weights.options.team)
        scales = vectors.get("scales", np.full(mixture.experts, mixture.scale))
        router = _core.Router(logits._op, list(vectors.get("choice", ())), list(scales), mixture)
        routed = [self._sizes.load(weights, matrices) for matrices in self._routed()]
        moe = MoE(routed, self._sizes.load(weights, self._shared) if self._shared else None)
        routed_bytes = weight_bytes(matrix for expert in routed for matrix in expert._matrices)
        unread = routed_bytes - routed_bytes * mixture.top_k // mixture.experts
        unread += weight_bytes(logits._matrices) // 2  # the router's weights count once, as in a file of int8
        native = _core.Experts(router, moe._op, wires.inputs, wires.outputs[0], wires.adds)
        return Loaded(native, [*moe._matrices, *logits._matrices], unread)


def mix_experts(x: Value, module: Module, mixture: Mixture, routing: Routing | None = None) -> Value:
    """The module has the router `gate`, a list of `experts`, and perhaps a shared one."""
    return Experts(x.in_heads(1), module, mixture, routing or Routing()).new_output(1, x.width)


def read_mlp_or_mixture(settings: Settings, mixture: Mixture, is_dense: Callable[[int], bool]) -> ByLayer:
    """The result takes its input, its module and the layer's index, and `is_dense` takes that index."""
    settings.skip("intermediate_size")  # for where no layer is dense

    def feed_forward(x: Value, module: Module, index: int) -> Value:
        return read_mlp(settings)(x, module) if is_dense(index) else mix_experts(x, module, mixture)

    return feed_forward


def experts_of(layer: Module) -> Module:
    """Mixtral's files, and those that follow them, have another name than transformers' classes."""
    return layer.block_sparse_moe if "gate.weight" in layer.block_sparse_moe else layer.mlp


def read_counts(settings: Settings, name: str, default: int, top_k: int) -> tuple[int, int]:
    """The experts, and those that a token takes. transformers has a second name for the first everywhere."""
    experts = settings.size("num_local_experts", settings.size(name, default))
    return experts, settings.size("num_experts_per_tok", top_k)
