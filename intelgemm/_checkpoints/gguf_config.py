"""A GGUF file's metadata as the settings of a config.json."""

from collections.abc import Mapping
from typing import Any

from intelgemm._checkpoints import gguf_families
from intelgemm._checkpoints.tensors import Tensor

# These differ from transformers' models only by their names, and by llama's order of q and k.
PLAIN = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen2moe": "qwen2_moe",
    "qwen3moe": "qwen3_moe",
}
MODEL_TYPES = PLAIN | {
    **{name: name for name in ("phi3", "granite", "smollm3", "olmo2")},
    "mistral3": "mistral",
    "glm4moe": "glm4_moe",
    "minimax-m2": "minimax_m2",
    "gpt-oss": "gpt_oss",
    "deepseek2": "deepseek_v3",
    "deepseek32": "deepseek_v32",
    "glm-dsa": "glm_moe_dsa",
    "qwen3next": "qwen3_next",
    "qwen35": "qwen3_5_text",
    "qwen35moe": "qwen3_5_moe_text",
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
}
ROPE_FACTORS = {f"{kind}_factor": f"rope_factors_{kind}.weight" for kind in ("long", "short")}
_SETTINGS = {
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
}
_QWEN_EXPERTS = {
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_EXPERT_SETTINGS = {
    "mixtral": {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"},
    "qwen2_moe": _QWEN_EXPERTS | {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"},
    "qwen3_moe": _QWEN_EXPERTS,
}
_SCALING = {
    "type": "rope_type",
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}
# These change nothing while they have these values.
_NEUTRAL = {
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_shared_feed_forward_length": 0,
    "attention.causal": True,
    "pooling_type": 0,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "attention.sliding_window": 0,
    "tensor_data_layout": "Meta AI original pth",
}


def same_in_all(value: Any) -> Any:
    """A setting may be a list with a value for each layer."""
    return value[0] if isinstance(value, list) and value and value.count(value[0]) == len(value) else value


def _rope_scaling(own: dict[str, Any]) -> dict[str, Any]:
    scaling = {
        theirs: own.pop(key) for ours, theirs in _SCALING.items() if (key := f"rope.scaling.{ours}") in own
    }
    for unread in ("finetuned", "yarn_attn_factor"):  # by llama.cpp too
        own.pop(f"rope.scaling.{unread}", None)
    factor = scaling.pop("factor", None) or own.pop("rope.scale_linear", None)  # its older key
    if scaling.get("rope_type") == "none" or (not factor and "rope_type" not in scaling):
        return {}
    return {"rope_scaling": {"rope_type": "linear", "factor": factor or 1.0} | scaling}


def translate(
    metadata: dict[str, Any], tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The config, and the settings that it has no place for. `tensors` go by transformers' names."""
    architecture = str(metadata.get("general.architecture"))
    kind, embedding = MODEL_TYPES.get(architecture), tensors.get("model.embed_tokens.weight")
    if not kind or not embedding:
        return {}, {"model_type": architecture}
    prefix = f"{architecture}."
    own = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    config = {theirs: same_in_all(own.pop(ours)) for ours, theirs in _SETTINGS.items() if ours in own}
    if architecture not in gguf_families.WITH_OWN_ROPE_KEYS:
        config |= _rope_scaling(own)
    heads, hidden = config.get("num_attention_heads"), config.get("hidden_size")
    if type(heads) is type(hidden) is int and heads:
        config = {"num_key_value_heads": heads, "head_dim": hidden // heads} | config
    if kind == "mistral" or (kind == "llama" and own.get("attention.sliding_window")):
        kind, config["sliding_window"] = "mistral", own.pop("attention.sliding_window", None) or None
    if own.get("expert_count") and kind in ("llama", "mistral"):
        kind = "mixtral"
    if own.get("expert_count") and kind in _EXPERT_SETTINGS:
        config |= {theirs: own.pop(ours, None) for ours, theirs in _EXPERT_SETTINGS[kind].items()}
    if kind == "qwen3_moe":
        config["norm_topk_prob"] = True
    config |= {
        "model_type": kind,
        "architectures": [f"{kind.title().replace('_', '')}ForCausalLM"],
        "vocab_size": embedding.shape[0],
        **{f"{name}_token_id": metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("bos", "eos")},
        "attention_bias": "model.layers.0.self_attn.o_proj.bias" in tensors
        or (not kind.startswith("qwen2") and "model.layers.0.self_attn.q_proj.bias" in tensors),
    }
    if "model.layers.0.mlp.up_proj.bias" in tensors:
        config["mlp_bias"] = True
    config.setdefault("rope_theta", 1e4)  # llama.cpp's default for every architecture
    if complete := gguf_families.COMPLETIONS.get(architecture):
        config |= {name: tensors[own].read().tolist() for name, own in ROPE_FACTORS.items() if own in tensors}
        try:
            complete(gguf_families.File(own, config, tensors))
        except (KeyError, TypeError, ValueError, ArithmeticError) as error:
            raise ValueError(
                f"{embedding.path}: a setting of {architecture} is missing or wrong: {error!s:.100}"
            ) from None
    implied = _NEUTRAL | dict.fromkeys(
        ("attention.value_length", "rope.dimension_count"), config.get("head_dim")
    )
    implied["vocab_size"] = config["vocab_size"]
    return config, {prefix + key: value for key, value in own.items() if value != implied.get(key)}
