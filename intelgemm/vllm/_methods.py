"""vLLM's linear layers and routed experts, on our kernels.

vLLM loads each rank's shard into parameters that are made here. Those are then packed, and freed.
"""

import ctypes
from functools import cache, wraps
from typing import Any

import torch
from vllm.model_executor import parameter
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.linear import LinearMethodBase, register_weight_loader_v2_supported_method
from vllm.model_executor.utils import set_weight_attrs

from intelgemm._layers.fused import ACTIVATIONS, GatedMLP, MoE
from intelgemm._layers.linear import Linear
from intelgemm._layers.options import LayerOptions
from intelgemm._layers.team import Team
from intelgemm._machine.host import allowed_topology
from intelgemm.torch._calls import Call
from intelgemm.vllm._stored import TAKEN, Stored


@cache
def rank_team() -> Team:
    """The OpenMP threads that vLLM has bound to this rank's cores. The weights go to those cores' node."""
    cpus = [core.cpus[0] for core in allowed_topology().cores]
    return Team(min(torch.get_num_threads(), len(cpus)), cpus=cpus, runtime="openmp")


def _empty(stored: Stored | None, *shape: int, dtype: torch.dtype) -> torch.Tensor:
    if stored and stored.is_packed:
        if shape[-1] % 4:
            raise ValueError(f"packed int8 needs a rank's columns to be a multiple of 4, got {shape[-1]}")
        return torch.empty(*shape[:-1], shape[-1] // 4, dtype=torch.int32)
    return torch.empty(shape, dtype=torch.int8 if stored else dtype)


def _unknown(*shape: int) -> torch.Tensor:
    """A scale that the checkpoint lacks stays NaN, and is refused."""
    return torch.full(shape, torch.nan, dtype=torch.float32)


def _linear(weight: torch.Tensor, scale: torch.Tensor | None, options: LayerOptions) -> Linear:
    if scale is None:
        return Linear(weight, team=options.team, activations=options.activations)
    if weight.dtype == torch.int32:  # each byte is 128 too large
        weight = weight.view(torch.int8) ^ -128
    return Linear.from_int8(weight, scale, team=options.team, activations=options.activations)


def _free(layer: torch.nn.Module, *names: str) -> None:
    """An empty parameter stays, since vLLM asks weights for their dtype. A tied embedding keeps its own."""
    for name in names:
        setattr(layer, name, torch.nn.Parameter(getattr(layer, name).new_empty(0), requires_grad=False))
    # Both glibc and tcmalloc, which vLLM's CPU build preloads, keep freed memory until they are asked.
    for name, arguments in (("malloc_trim", [0]), ("MallocExtension_ReleaseFreeMemory", [])):
        if release := getattr(ctypes.CDLL(None), name, None):
            release(*arguments)


def _for_floats(loader: Any) -> Any:
    """vLLM would cast bytes to floats, and lose their scales. DeepSeek's channel INT8 has no setting."""

    @wraps(loader)
    def load(param: Any, loaded_weight: torch.Tensor, *others: Any, **options: Any) -> Any:
        if loaded_weight.element_size() == 1:
            raise ValueError(f"this checkpoint holds {loaded_weight.dtype}, and {TAKEN}")
        return loader(param, loaded_weight, *others, **options)

    return load


@register_weight_loader_v2_supported_method
class IntelgemmLinearMethod(LinearMethodBase):  # type: ignore[misc]
    def __init__(self, stored: Stored | None, options: LayerOptions) -> None:
        self._stored, self._options = stored, options
        self._name = "weight_packed" if stored and stored.is_packed else "weight"

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        stored, own = self._stored, attributes["weight_loader"]
        loader = {"weight_loader": own if stored else _for_floats(own)}
        self._ocs = output_partition_sizes
        weight = _empty(stored, sum(self._ocs), input_size_per_partition, dtype=params_dtype)
        made = parameter.ModelWeightParameter(data=weight, input_dim=1, output_dim=0, **loader)
        layer.register_parameter(self._name, made)
        if not stored:
            return

        def for_each_part() -> Any:
            return parameter.PerTensorScaleParameter(data=_unknown(len(self._ocs)), **loader)

        scales = _unknown(sum(self._ocs), 1)
        by_channel = parameter.ChannelQuantScaleParameter(data=scales, output_dim=0, **loader)
        layer.weight_scale = by_channel if stored.by_channel else for_each_part()
        if stored.has_input_scale:  # we scale each row by itself instead
            layer.input_scale = for_each_part()
        if stored.is_packed:
            layer.weight_shape = parameter.BasevLLMParameter(data=torch.empty(2, dtype=torch.int64), **loader)

    def process_weights_after_loading(self, layer: Any) -> None:
        scale = layer.weight_scale.data if self._stored else None
        if scale is not None and scale.dim() == 1:
            is_one_tensor = scale[1:].isnan().all()  # the checkpoint has the parts fused already
            scale = scale[:1].expand(len(scale)) if is_one_tensor else scale
            scale = scale.repeat_interleave(torch.tensor(self._ocs))
        self._call = Call(_linear(getattr(layer, self._name).data, scale, self._options))
        _free(layer, self._name)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return self._call(x) if bias is None else self._call(x) + bias


class ExpertsMethod(FusedMoEMethodBase):  # type: ignore[misc]
    """vLLM routes the rows, and adds any shared expert."""

    def __init__(self, moe: Any, stored: Stored | None, options: LayerOptions) -> None:
        super().__init__(moe)
        self._stored, self._options = stored, options
        suffix = "_packed" * bool(stored and stored.is_packed)
        self._names = [f"w13_weight{suffix}", f"w2_weight{suffix}"]

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        stored, width = self._stored, intermediate_size_per_partition
        self._activation = layer.activation.value
        lacking = {
            f"the activation {self._activation}": self._activation not in ACTIVATIONS,
            "a limit on the gate": layer.swiglu_limit is not None,
            "biases": self.moe.has_bias,
            "the router's weight on the input": layer.apply_router_weight_on_input,
            "one scale for a whole matrix, or fixed input scales": stored
            and (stored.has_input_scale or not stored.by_channel),
        }
        if causes := [what for what, is_there in lacking.items() if is_there]:
            raise ValueError(f"intelgemm's plugin cannot run experts with {' and '.join(causes)}")

        if not stored:
            attributes["weight_loader"] = _for_floats(attributes["weight_loader"])

        def add(name: str, values: torch.Tensor, **own: Any) -> None:
            layer.register_parameter(name, made := torch.nn.Parameter(values, requires_grad=False))
            set_weight_attrs(made, attributes | own)

        for name, (oc, ic) in zip(self._names, ((2 * width, hidden_size), (hidden_size, width)), strict=True):
            add(name, _empty(stored, num_experts, oc, ic, dtype=params_dtype))
            if stored:
                base = name.removesuffix("_packed")
                add(f"{base}_scale", _unknown(num_experts, oc, 1), quant_method="channel")
            if stored and stored.is_packed:
                add(f"{base}_shape", torch.empty(num_experts, 2, dtype=torch.int64))

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        def linears(name: str, expert: int, parts: int) -> list[Linear]:
            weights = getattr(layer, name).data[expert].chunk(parts)
            scales: Any = [None] * parts
            if self._stored:
                scales = getattr(layer, f"{name.removesuffix('_packed')}_scale").data[expert].chunk(parts)
            return [_linear(*each, self._options) for each in zip(weights, scales, strict=True)]

        first, second = self._names
        parts = (linears(first, at, 2) + linears(second, at, 1) for at in range(len(getattr(layer, first))))
        experts = [GatedMLP(*own, activation=self._activation) for own in parts]
        self._call = Call(MoE(experts))
        _free(layer, first, second)

    def apply(self, layer: Any, x: torch.Tensor, topk_weights: Any, topk_ids: Any, **others: Any) -> Any:
        # With expert parallelism, the map gives -1 for another rank's experts.
        ids = topk_ids if layer.expert_map is None else layer.expert_map[topk_ids]
        return self._call(x, ids, topk_weights)
