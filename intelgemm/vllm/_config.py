"""Tells vLLM which of a model's layers are ours, and how the checkpoint stores each."""

import os
import re
from importlib.metadata import version
from typing import Any

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.platforms import current_platform

from intelgemm._base import checks
from intelgemm._files import audit, names
from intelgemm._layers.options import LayerOptions
from intelgemm.vllm._stored import TAKEN, Stored, stored_by

NAME = "intelgemm"
# vLLM's internal classes change a little from one minor version to the next.
_OLDEST = 0, 30
_NEWEST_TESTED = 0, 36
_NEWEST = 0, 39


def _require_fitting_vllm() -> None:
    installed = version("vllm")
    release = tuple(map(int, re.findall(r"\d+", installed)[:2]))
    if not _OLDEST <= release <= _NEWEST:
        wanted = "{}.{} to {}.{}".format(*_OLDEST, *_NEWEST)
        raise ValueError(f"intelgemm's plugin needs vLLM {wanted}, and this is {installed}")
    if release > _NEWEST_TESTED:
        audit.warn("intelgemm's plugin", f"vLLM {installed} is newer than any that it was tested with")
    if not current_platform.is_cpu():
        raise ValueError(f"intelgemm needs vLLM's CPU backend, got {current_platform.device_name}")


# It is at the top of a module because vLLM pickles it for its workers.
class Config(QuantizationConfig):  # type: ignore[misc]
    """Gives each of a model's layers its method. `settings` is the checkpoint's `quantization_config`."""

    def __init__(self, settings: dict[str, Any] | None = None) -> None:
        super().__init__()
        _require_fitting_vllm()
        name = "INTELGEMM_ACTIVATIONS"
        self.activations = checks.choice(name, os.environ.get(name) or "int8x2", checks.PLANES)
        settings = {key: value for key, value in (settings or {}).items() if not key.startswith("total_num")}
        if settings and settings.get("quant_method") != "compressed-tensors":
            raise ValueError(f"the checkpoint is {settings.get('quant_method')!r}, and {TAKEN}")
        audit.check_quantization("the model", settings)
        self._ignored = list(settings.get("ignore") or ())
        groups = settings.get("config_groups", {}).values()
        format = settings.get("format")
        self._targets = {
            target: stored_by(group, format) for group in groups for target in group.get("targets") or ()
        }

    def apply_vllm_mapper(self, mapper: Any) -> None:
        """Gives the checkpoint's names and patterns vLLM's names for its modules, by vLLM's own rules."""
        from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors

        theirs = compressed_tensors.CompressedTensorsConfig.from_config({"format": "int-quantized"})
        theirs.ignore = self._ignored
        theirs.target_scheme_map = self._targets
        theirs.apply_vllm_mapper(mapper)
        self._ignored = theirs.ignore
        self._targets = theirs.target_scheme_map

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Config":
        return cls(config)

    @classmethod
    def override_quantization_method(
        cls, settings: object, asked: str | None, **others: object
    ) -> str | None:
        return NAME if asked == NAME else None

    def _stored_as(self, module: str) -> Stored | None:
        """How the checkpoint stores this module, or None for floats. A name outranks the class `Linear`."""
        from vllm.model_executor.layers.quantization.compressed_tensors.utils import should_ignore_layer

        def is_among(patterns: list[str]) -> bool:
            return bool(should_ignore_layer(module, patterns, self.packed_modules_mapping))

        if is_among(self._ignored):
            return None
        for stored in dict.fromkeys(self._targets.values()):
            if is_among([target for target, each in self._targets.items() if each == stored]):
                return stored
        return self._targets.get("Linear")

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from vllm.model_executor.layers.fused_moe import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
        from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

        from intelgemm.vllm import _methods

        options = LayerOptions(_methods.rank_team(), self.activations)
        if isinstance(layer, RoutedExperts):
            return _methods.ExpertsMethod(
                prefix, layer.moe_config, self._stored_as(f"{prefix}.0.gate_proj"), options
            )
        if not isinstance(layer, LinearBase | ParallelLMHead):
            return None
        stored = self._stored_as(prefix)
        if names.is_head_or_router(prefix) and not (stored or isinstance(layer, ParallelLMHead)):
            return UnquantizedLinearMethod()  # a router is small, and a wrong choice of expert costs much
        if prefix.endswith(".kv_b_proj"):  # latent attention multiplies by its parts itself
            return (
                _methods.WidenedLinearMethod(prefix, stored, options) if stored else UnquantizedLinearMethod()
            )
        return _methods.IntelgemmLinearMethod(
            prefix, stored, options, may_be_tied=isinstance(layer, ParallelLMHead)
        )
