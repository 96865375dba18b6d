"""Every tensor and quantization setting of a checkpoint is used, known to be harmless, or refused.

All the readers ask here, so that they agree.
"""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from intelgemm._base.checks import listed, printable
from intelgemm._files import harmless, names
from intelgemm._files.overrides import how_to_drop

# Buffers that follow from the settings, and scales for engines whose activations or cache have fixed ranges.
_HARMLESS_TENSOR = re.compile(
    r"(.*\.)?(inv_freq|position_ids|masked_bias|(attn|attention)\.bias|_extra_state)"
    r"|.*\.(k|v|kv|q|prob|input|output|activation)_(scale|zero_point)|.*_proj_activation_scale|.*\.input_global_scale"
)
QUANTIZATION_KEYS = "quantization_config", "compression_config"
_METHODS = {None, "compressed-tensors", "fp8", "fbgemm_fp8", "bitsandbytes", "gptq", "awq", "auto-round"}
_METHODS |= {"w8a8_int8", "mxfp4", "modelopt"}
_USED_SETTINGS = """quant_method config_groups weight_block_size bits group_size checkpoint_format version
packing_format is_marlin_format meta dynamic transform_config load_in_4bit format quant_algo
extra_config""".split()
# The tensors say the same, or these concern the writing program, another engine's kernels or its activations.
_HARMLESS_SETTING = re.compile(
    r"ignore\w*|modules_\w+|quantization_status|global_compression_ratio|kv_cache_scheme|sparsity_config|fmt|scale_fmt"
    r"|activation_\w+|dequantize|_?load_in_[48]bit|llm_int8_\w+|bnb_4bit_\w+|sym|desc_act|static_groups|lm_head"
    r"|zero_point|true_sequential|damp_\w+|pack_dtype|model_\w+|backend|\w*exllama\w*|use_cuda_fp16|do_fuse|fuse_\w+"
    r"|dataset|tokenizer|batch_size|pad_token_id|\w*block\w*|max_input_length|act_group_aware|method|data_type"
    r"|iters|nsamples|seqlen|quant_ver\w*|autoround_version|(minmax_)?lr|amp|scale_dtype"
    r"|gradient_accumulate_steps|low_[gc]pu_mem_usage"
    r"|enable_(minmax_tuning|norm_bias_tuning|quanted_input|torch_compile|alg_ext)"
    r"|act_(bits|data_type|group_size|sym|dynamic)|regex_config|supported_types|static_(kv|attention)_\w+"
)


def is_harmless(tensor: str) -> bool:
    return bool(_HARMLESS_TENSOR.fullmatch(tensor))


def unused(stored: Iterable[str], used: Iterable[str]) -> list[str]:
    """The stored tensors that are neither used nor harmless."""
    return sorted(name for name in set(stored) - set(used) if not is_harmless(name))


def warn(place: object, problem: str) -> None:
    warnings.warn(printable(f"{place}: {problem}"), RuntimeWarning, stacklevel=4)


def _module_of(tensor: str) -> str:
    """Some writers put a matrix's further tensors under its weight, or under a quantizer."""
    module = tensor.partition(".weight.")[0] if ".weight." in tensor else tensor.rpartition(".")[0]
    return re.sub(r"\.(input|weight)_quantizer$", "", module)


def unknown_parts(matrices: Iterable[str], others: Iterable[str]) -> dict[str, list[str]]:
    """For each matrix, the tensors of its module that are neither a known part of it nor its bias."""
    modules = set(matrices)
    found = defaultdict(list)
    for name in others:
        module = _module_of(name)
        is_bias = name == f"{module}.bias" or (names.is_head_or_router(module) and name.endswith("bias"))
        if module in modules and not is_bias and not is_harmless(name):
            found[module].append(name)
    return dict(found)


def quantization_settings(config: dict[str, Any]) -> dict[str, Any]:
    for source in (config, config.get("text_config")):
        for name in QUANTIZATION_KEYS:
            if isinstance(source, dict) and isinstance(source.get(name), dict) and source[name]:
                return dict(source[name])
    return {}


def without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if key not in QUANTIZATION_KEYS}
    inner = config.get("text_config")
    return kept | {"text_config": without_quantization(inner)} if isinstance(inner, dict) else kept


def _is_known_setting(name: str, value: object) -> bool:
    is_listed = name in _USED_SETTINGS or bool(_HARMLESS_SETTING.fullmatch(name))
    return is_listed or not value or harmless.says_origin(name, value)


def check_quantization(place: object, settings: dict[str, Any]) -> None:
    """Refuses what is known to change the weights' meaning, and what is not known at all."""
    method = settings.get("quant_method")
    transforms = settings.get("transform_config")
    refused = {
        "the rotations in transform_config": isinstance(transforms, dict) and transforms.get("config_groups"),
        f"the rotation {settings.get('rotation')!r:.40}": settings.get("rotation"),
        "an adapter": settings.get("adapter"),
        "bitsandbytes' 4-bit format": settings.get("load_in_4bit") or settings.get("_load_in_4bit"),
    }
    for what, is_there in refused.items():
        if is_there:
            raise ValueError(f"{place}: config.json calls for what intelgemm does not apply: {what}")
    unknown = [name for name, value in settings.items() if not _is_known_setting(name, value)]
    if not isinstance(method, str | None) or method not in _METHODS:
        unknown.insert(0, "quant_method")
    if unknown:
        named = listed(f"{name} = {settings[name]!r:.40}" for name in unknown)
        problem = f"the quantization setting {named} is not known, and may change what the weights mean"
        raise ValueError(f"{place}: {problem}; {how_to_drop(unknown[0])}")
