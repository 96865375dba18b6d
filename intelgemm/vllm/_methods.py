"""vLLM's linear layers and routed experts, on our kernels.

vLLM loads each rank's shard into parameters that are made here. Those are then packed, and freed.
"""

import ctypes
from collections.abc import Callable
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

# vLLM's names for the experts' matrices.
_GATE_AND_UP = "w13_weight"
_DOWN = "w2_weight"


@cache
def rank_team() -> Team:
    """A team of the OpenMP threads that vLLM has bound to this rank's cores, with weights on their node."""
    cpus = [core.cpus[0] for core in allowed_topology().cores]
    return Team(min(torch.get_num_threads(), len(cpus)), cpus=cpus, runtime="openmp")


def _empty(stored: Stored | None, *shape: int, dtype: torch.dtype) -> torch.Tensor:
    """A tensor for vLLM to load weights of this shape into. `dtype` is that of floats."""
    if stored and stored.is_packed:
        if shape[-1] % 4:
            raise ValueError(f"packed int8 needs a rank's columns to be a multiple of 4, got {shape[-1]}")
        return torch.empty(*shape[:-1], shape[-1] // 4, dtype=torch.int32)
    return torch.empty(shape, dtype=torch.int8 if stored else dtype)


def _unknown_scales(*shape: int) -> torch.Tensor:
    """A tensor for scales. One that the checkpoint lacks stays NaN, and is refused."""
    return torch.full(shape, torch.nan, dtype=torch.float32)


def _linear(weight: torch.Tensor, scale: torch.Tensor | None, options: LayerOptions) -> Linear:
    if scale is None:
        return Linear(weight, team=options.team, activations=options.activations)
    if weight.dtype == torch.int32:  # each byte is 128 too large
        weight = weight.view(torch.int8) ^ -128
    return Linear.from_int8(weight, scale, team=options.team, activations=options.activations)


def _free(layer: torch.nn.Module, *names: str) -> None:
    """Gives back the memory of these parameters, unless a tied embedding holds them too."""
    # An empty parameter stays, since vLLM asks weights for their dtype.
    for name in names:
        setattr(layer, name, torch.nn.Parameter(getattr(layer, name).new_empty(0), requires_grad=False))
    # Both glibc and tcmalloc, which vLLM's CPU build preloads, keep freed memory until they are asked.
    process = ctypes.CDLL(None)
    if hasattr(process, "malloc_trim"):
        process.malloc_trim(0)
    if hasattr(process, "MallocExtension_ReleaseFreeMemory"):
        process.MallocExtension_ReleaseFreeMemory()


def _for_floats(loader: Callable[..., object]) -> Callable[..., object]:
    """Makes a loader refuse bytes, which vLLM would cast to floats without their scales.

    No setting warns of them in DeepSeek's channel INT8.
    """

    @wraps(loader)
    def load(param: torch.Tensor, loaded_weight: torch.Tensor, *others: object, **options: object) -> object:
        if loaded_weight.element_size() == 1:
            raise ValueError(f"this checkpoint holds {loaded_weight.dtype}, and {TAKEN}")
        return loader(param, loaded_weight, *others, **options)

    return load


@register_weight_loader_v2_supported_method
class IntelgemmLinearMethod(LinearMethodBase):  # type: ignore[misc]
    """Runs one of vLLM's linear layers, whose parts, such as q, k and v, lie in one matrix."""

    def __init__(self, stored: Stored | None, options: LayerOptions) -> None:
        self._stored = stored
        self._options = options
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
        stored = self._stored
        loader = attributes["weight_loader"]
        if not stored:
            loader = _for_floats(loader)
        self._ocs = output_partition_sizes
        values = _empty(stored, sum(self._ocs), input_size_per_partition, dtype=params_dtype)
        weight = parameter.ModelWeightParameter(data=values, input_dim=1, output_dim=0, weight_loader=loader)
        layer.register_parameter(self._name, weight)
        if stored:
            self._create_scales(layer, stored, loader)

    def _create_scales(self, layer: Any, stored: Stored, loader: Callable[..., object]) -> None:
        """Adds a parameter for each tensor that the checkpoint has beside int8 weights."""

        def one_for_each_part() -> object:
            scales = _unknown_scales(len(self._ocs))
            return parameter.PerTensorScaleParameter(data=scales, weight_loader=loader)

        if stored.by_channel:
            scales = _unknown_scales(sum(self._ocs), 1)
            layer.weight_scale = parameter.ChannelQuantScaleParameter(
                data=scales, output_dim=0, weight_loader=loader
            )
        else:
            layer.weight_scale = one_for_each_part()
        if stored.has_input_scale:  # it is loaded and not used, since we scale each row by itself
            layer.input_scale = one_for_each_part()
        if stored.is_packed:
            shape = torch.empty(2, dtype=torch.int64)
            layer.weight_shape = parameter.BasevLLMParameter(data=shape, weight_loader=loader)

    def _channel_scales(self, layer: Any) -> torch.Tensor | None:
        """The loaded scales, with one for each output channel, or None for floats."""
        if not self._stored:
            return None
        scales: torch.Tensor = layer.weight_scale.data
        if scales.dim() != 1:
            return scales
        if scales[1:].isnan().all():  # the checkpoint has the parts fused already, under one scale
            scales = scales[:1].expand(len(scales))
        return scales.repeat_interleave(torch.tensor(self._ocs))

    def process_weights_after_loading(self, layer: Any) -> None:
        scales = self._channel_scales(layer)
        self._call = Call(_linear(getattr(layer, self._name).data, scales, self._options))
        _free(layer, self._name)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return self._call(x) if bias is None else self._call(x) + bias


class ExpertsMethod(FusedMoEMethodBase):  # type: ignore[misc]
    """Runs a layer's routed experts as one MoE. vLLM routes the rows, and adds any shared expert."""

    def __init__(self, moe: Any, stored: Stored | None, options: LayerOptions) -> None:
        super().__init__(moe)
        self._stored = stored
        self._options = options
        self._suffix = "_packed" if stored and stored.is_packed else ""  # of the weights' names

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        self._activation = layer.activation.value
        self._require_supported(layer)
        stored = self._stored
        if not stored:
            attributes["weight_loader"] = _for_floats(attributes["weight_loader"])

        def add(name: str, values: torch.Tensor, **more_attributes: str) -> None:
            added = torch.nn.Parameter(values, requires_grad=False)
            layer.register_parameter(name, added)
            set_weight_attrs(added, attributes | more_attributes)

        width = intermediate_size_per_partition
        for name, oc, ic in ((_GATE_AND_UP, 2 * width, hidden_size), (_DOWN, hidden_size, width)):
            add(name + self._suffix, _empty(stored, num_experts, oc, ic, dtype=params_dtype))
            if stored:
                add(f"{name}_scale", _unknown_scales(num_experts, oc, 1), quant_method="channel")
            if stored and stored.is_packed:
                add(f"{name}_shape", torch.empty(num_experts, 2, dtype=torch.int64))

    def _require_supported(self, layer: Any) -> None:
        causes = []
        if self._activation not in ACTIVATIONS:
            causes.append(f"the activation {self._activation}")
        if layer.swiglu_limit is not None:
            causes.append("a limit on the gate")
        if self.moe.has_bias:
            causes.append("biases")
        if layer.apply_router_weight_on_input:
            causes.append("the router's weight on the input")
        if self._stored and (self._stored.has_input_scale or not self._stored.by_channel):
            causes.append("one scale for a whole matrix, or fixed input scales")
        if causes:
            raise ValueError(f"intelgemm's plugin cannot run experts with {' and '.join(causes)}")

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def _linears(self, layer: Any, name: str, expert: int, parts: int) -> list[Linear]:
        """Packs one expert's matrix of this name, as so many layers."""
        weights = getattr(layer, name + self._suffix).data[expert].chunk(parts)
        scales = getattr(layer, f"{name}_scale").data[expert].chunk(parts) if self._stored else [None] * parts
        return [_linear(weight, scale, self._options) for weight, scale in zip(weights, scales, strict=True)]

    def process_weights_after_loading(self, layer: Any) -> None:
        experts = []
        for expert in range(len(getattr(layer, _DOWN + self._suffix))):
            gate, up = self._linears(layer, _GATE_AND_UP, expert, parts=2)
            (down,) = self._linears(layer, _DOWN, expert, parts=1)
            experts.append(GatedMLP(gate, up, down, activation=self._activation))
        self._call = Call(MoE(experts))
        _free(layer, _GATE_AND_UP + self._suffix, _DOWN + self._suffix)

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        **others: object,
    ) -> torch.Tensor:
        # With expert parallelism, the map gives -1 for another rank's experts.
        ids = topk_ids if layer.expert_map is None else layer.expert_map[topk_ids]
        return self._call(x, ids, topk_weights)
