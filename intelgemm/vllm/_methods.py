"""vLLM's linear layers and routed experts, on our kernels.

vLLM loads each rank's shard into parameters that are made here. Those are then packed, and freed.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from vllm.model_executor import parameter
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.linear import LinearMethodBase, register_weight_loader_v2_supported_method
from vllm.model_executor.utils import set_weight_attrs

from intelgemm._layers.fused import ACTIVATIONS, MoE
from intelgemm._layers.linear import Linear
from intelgemm._layers.options import LayerOptions
from intelgemm._layers.team import Team
from intelgemm._machine.host import allowed_topology
from intelgemm.torch._calls import Call
from intelgemm.vllm import _loading
from intelgemm.vllm._stored import Stored

# vLLM's names for the experts' matrices.
_GATE_AND_UP = "w13_weight"
_DOWN = "w2_weight"


@cache
def rank_team() -> Team:
    """A team of the OpenMP threads that vLLM has bound to this rank's cores, with weights on their node."""
    cpus = [core.cpus[0] for core in allowed_topology().cores]
    return Team(min(torch.get_num_threads(), len(cpus)), cpus=cpus, runtime="openmp")


@register_weight_loader_v2_supported_method
class IntelgemmLinearMethod(LinearMethodBase):  # type: ignore[misc]
    """Runs one of vLLM's linear layers, whose parts, such as q, k and v, lie in one matrix."""

    def __init__(
        self, module: str, stored: Stored | None, options: LayerOptions, may_be_tied: bool = False
    ) -> None:
        self.uses_meta_device = not (stored or may_be_tied)  # int8 takes no more memory than its layer will
        self._module = module
        self._is_processed = False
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
            loader = _loading.for_floats(loader)
        self._ocs = output_partition_sizes
        self._dtype = params_dtype
        values = _loading.empty(
            stored,
            sum(self._ocs),
            input_size_per_partition,
            dtype=params_dtype,
            is_meta=self.uses_meta_device,
        )
        weight = parameter.ModelWeightParameter(data=values, input_dim=1, output_dim=0, weight_loader=loader)
        layer.register_parameter(self._name, weight)
        if stored:
            self._create_scales(layer, stored, loader)
        if self.uses_meta_device:
            _loading.process_once_loaded(layer)

    def _create_scales(self, layer: Any, stored: Stored, loader: Callable[..., object]) -> None:
        """Adds a parameter for each tensor that the checkpoint has beside int8 weights."""

        def one_for_each_part() -> object:
            scales = _loading.unknown_scales(len(self._ocs))
            return parameter.PerTensorScaleParameter(data=scales, weight_loader=loader)

        if stored.by_channel:
            scales = _loading.unknown_scales(sum(self._ocs), 1)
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
        if self._is_processed:  # as it loaded
            return
        _loading.require_all_loaded(layer, self._module)
        self._take(layer, _loading.as_int8(getattr(layer, self._name).data), self._channel_scales(layer))
        _loading.give_memory_back()
        self._is_processed = True

    def _take(self, layer: Any, weight: torch.Tensor, scales: torch.Tensor | None) -> None:
        team = self._options.team
        activations = self._options.activations
        if scales is None:
            self._call = Call(Linear(weight, team=team, activations=activations))
        else:
            self._call = Call(Linear.from_int8(weight, scales, team=team, activations=activations))
        _loading.replace(layer, self._name, weight.new_empty(0))

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return self._call(x) if bias is None else self._call(x) + bias


@register_weight_loader_v2_supported_method
class WidenedLinearMethod(IntelgemmLinearMethod):
    """Turns int8 into floats, for a layer whose `weight` vLLM's own code takes apart."""

    def _take(self, layer: Any, weight: torch.Tensor, scales: torch.Tensor | None) -> None:
        assert scales is not None
        if not scales.isfinite().all():
            raise ValueError(f"the checkpoint lacks finite scales for {self._module}")
        _loading.replace(layer, "weight", (weight * scales.reshape(-1, 1)).to(self._dtype))

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return torch.nn.functional.linear(x, layer.weight, bias)


class ExpertsMethod(FusedMoEMethodBase):  # type: ignore[misc]
    """Runs a layer's routed experts as one MoE. vLLM routes the rows, and adds any shared expert."""

    def __init__(self, module: str, moe: Any, stored: Stored | None, options: LayerOptions) -> None:
        super().__init__(moe)
        self.uses_meta_device = not stored
        self._module = module
        self._is_processed = False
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
            attributes["weight_loader"] = _loading.for_floats(attributes["weight_loader"])

        def add(name: str, values: torch.Tensor, **more_attributes: str) -> None:
            added = torch.nn.Parameter(values, requires_grad=False)
            layer.register_parameter(name, added)
            set_weight_attrs(added, attributes | more_attributes)

        width = intermediate_size_per_partition
        for name, oc, ic in ((_GATE_AND_UP, 2 * width, hidden_size), (_DOWN, hidden_size, width)):
            add(
                name + self._suffix,
                _loading.empty(
                    stored, num_experts, oc, ic, dtype=params_dtype, is_meta=self.uses_meta_device
                ),
            )
            if stored:
                add(f"{name}_scale", _loading.unknown_scales(num_experts, oc, 1), quant_method="channel")
            if stored and stored.is_packed:
                add(f"{name}_shape", torch.empty(num_experts, 2, dtype=torch.int64))
        if self.uses_meta_device:
            _loading.process_once_loaded(layer)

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

    def _take(self, layer: Any) -> None:
        names = _GATE_AND_UP, _DOWN
        w13, w2 = (_loading.as_int8(getattr(layer, name + self._suffix).data) for name in names)
        w13_scale, w2_scale = (
            getattr(layer, f"{name}_scale").data if self._stored else None for name in names
        )
        team = self._options.team
        activations = self._options.activations
        moe = MoE.from_stacked(
            w13, w2, w13_scale, w2_scale, activation=self._activation, team=team, activations=activations
        )
        self._call = Call(moe)
        for name in names:
            _loading.replace(layer, name + self._suffix, w2.new_empty(0))

    def process_weights_after_loading(self, layer: Any) -> None:
        if self._is_processed:  # as it loaded
            return
        _loading.require_all_loaded(layer, self._module)
        self._take(layer)
        _loading.give_memory_back()
        self._is_processed = True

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
