"""What each family's GGUF files say in keys of their own, or leave to llama.cpp to know."""

from collections.abc import Container
from typing import Any

from intelgemm._files.names import FULL, RECURRENT, SLIDING

WITH_OWN_ROPE_KEYS = "phi3", "granite"
_SIGMOID = 2  # a value of expert_gating_func


class File:
    """What is translated moves from `own`, the file's settings, to `config`. The decoder refuses the rest."""

    def __init__(self, own: dict[str, Any], config: dict[str, Any], tensors: Container[str]) -> None:
        self.own, self.config, self.tensors = own, config, tensors
        config["num_hidden_layers"] -= own.pop("nextn_predict_layers", 0)
        self.layers = config["num_hidden_layers"]
        if not 0 < self.layers <= 4096:
            raise ValueError(f"it has {self.layers} layers")

    def move(self, **names: str) -> None:
        self.config |= {theirs: self.own.pop(ours) for theirs, ours in names.items() if ours in self.own}

    def drop(self, name: str, value: Any) -> None:
        """For a setting that says what is known already."""
        if self.own.get(name) == value:
            del self.own[name]

    def has(self, tensor: str) -> bool:
        return any(f"model.layers.{layer}.{tensor}" in self.tensors for layer in range(self.layers))

    def by_layer(self, theirs: str, ours: str, kinds: tuple[str, str]) -> None:
        if isinstance(self.own.get(ours), list):
            self.config[theirs] = [kinds[bool(flag)] for flag in self.own.pop(ours)[: self.layers]]

    def windows(self, sliding_base: float) -> None:
        """Only the full layers scale their RoPE."""
        full = self.config.pop("rope_scaling", {}) | {"rope_theta": self.config.pop("rope_theta")}
        sliding = {"rope_theta": self.own.pop("rope.freq_base_swa", sliding_base)}
        self.config["rope_parameters"] = {FULL: full, SLIDING: sliding}
        self.config["sliding_window"] = self.own.pop("attention.sliding_window", None) or None
        self.by_layer("layer_types", "attention.sliding_window_pattern", (FULL, SLIDING))

    def experts(self) -> None:
        self.move(num_local_experts="expert_count", num_experts_per_tok="expert_used_count")
        self.move(moe_intermediate_size="expert_feed_forward_length")


def _phi3(file: File) -> None:
    file.move(rotary_dim="rope.dimension_count")
    file.move(original_max_position_embeddings="rope.scaling.original_context_length")
    file.config["sliding_window"] = file.own.pop("attention.sliding_window", None) or None
    if "long_factor" in file.config:
        scaling = {name: file.config.pop(name) for name in ("long_factor", "short_factor")}
        factor = file.own.pop("rope.scaling.attn_factor", 1)
        file.config["rope_scaling"] = scaling | {"rope_type": "longrope", "attention_factor": factor}


def _granite(file: File) -> None:
    file.config["attention_multiplier"] = file.config["head_dim"] ** -0.5
    file.move(attention_multiplier="attention.scale", embedding_multiplier="embedding_scale")
    file.move(residual_multiplier="residual_scale", logits_scaling="logit_scale")
    file.drop("rope.scaling.finetuned", True)  # here, False would mean that it has no RoPE
    file.move(intermediate_size="expert_shared_feed_forward_length")
    # Granite 4 keeps the sizes of Mamba layers that it does not have.
    for name in [name for name in file.own if name.startswith("ssm.")]:
        del file.own[name]


def _olmo(file: File) -> None:
    if file.own.get("attention.sliding_window"):
        file.config["model_type"] = "olmo3"
        if "rope_scaling" in file.config:  # its converter stored YaRN's whole factor under this name
            file.config["rope_scaling"]["attention_factor"] = file.own.pop("rope.scaling.attn_factor", None)
        file.windows(file.config["rope_theta"])


def _sigmoid_router(file: File) -> None:
    file.experts()
    file.drop("expert_gating_func", _SIGMOID)  # without it, the router's bias tells
    file.config.update(first_k_dense_replace=0, routed_scaling_factor=1, norm_topk_prob=False)
    file.config.update(n_group=1, topk_group=1)
    file.move(first_k_dense_replace="leading_dense_block_count", n_shared_experts="expert_shared_count")
    file.move(routed_scaling_factor="expert_weights_scale", norm_topk_prob="expert_weights_norm")
    file.move(n_group="expert_group_count", topk_group="expert_group_used_count")


def _glm4_moe(file: File) -> None:
    _sigmoid_router(file)
    file.move(rotary_dim="rope.dimension_count")
    file.config["use_qk_norm"] = file.has("self_attn.q_norm.weight")


def _deepseek(file: File) -> None:
    config, own = file.config, file.own
    # R1's files from before llama.cpp had keys for its groups of experts.
    if (file.layers, own.get("expert_count")) == (61, 256):
        own |= {"expert_group_count": 8, "expert_group_used_count": 4} | own
    _sigmoid_router(file)
    config |= {"q_lora_rank": None, "qk_rope_head_dim": own.pop("rope.dimension_count")}
    file.move(q_lora_rank="attention.q_lora_rank", kv_lora_rank="attention.kv_lora_rank")
    # Newer files describe the latent as one head, and have further keys for the real ones.
    key_size = own.pop("attention.key_length_mla", config.pop("head_dim"))
    config["qk_nope_head_dim"] = key_size - config["qk_rope_head_dim"]
    config["v_head_dim"] = own.pop("attention.value_length_mla", own.pop("attention.value_length"))
    del config["num_key_value_heads"]
    if overall := own.pop("rope.scaling.yarn_log_multiplier", 0):
        config["rope_scaling"] |= dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * overall, 5))
    file.move(index_n_heads="attention.indexer.head_count", index_head_dim="attention.indexer.key_length")
    file.move(index_topk="attention.indexer.top_k")


def _glm_dsa(file: File) -> None:
    _deepseek(file)
    file.by_layer("indexer_types", "attention.indexer.types", ("shared", "full"))
    if "indexer_types" not in file.config and file.config["max_position_embeddings"] >= 1 << 20:
        raise KeyError("attention.indexer.types, which GLM-5.2 needs")


def _minimax(file: File) -> None:
    file.experts()
    file.move(rotary_dim="rope.dimension_count")
    file.drop("expert_gating_func", _SIGMOID)
    file.config["intermediate_size"] = file.config.pop("moe_intermediate_size")


def _gpt_oss(file: File) -> None:
    file.experts()
    file.move(sliding_window="attention.sliding_window")
    file.config["intermediate_size"] = file.config.pop("moe_intermediate_size")
    scaling = file.config.get("rope_scaling", {})
    file.config["rope_scaling"] = scaling and scaling | {"truncate": False}


def _qwen_hybrid(file: File) -> None:
    config, own = file.config, file.own
    file.experts()
    file.move(shared_expert_intermediate_size="expert_shared_feed_forward_length")
    file.move(rotary_dim="rope.dimension_count")
    file.move(linear_conv_kernel_dim="ssm.conv_kernel", linear_key_head_dim="ssm.state_size")
    file.move(linear_num_key_heads="ssm.group_count", linear_num_value_heads="ssm.time_step_rank")
    file.move(full_attention_interval="full_attention_interval")
    file.by_layer("layer_types", "attention.recurrent_layers", (FULL, RECURRENT))
    config["linear_value_head_dim"] = own.pop("ssm.inner_size") // config["linear_num_value_heads"]
    config["gguf.heads_alternate"] = config["model_type"] != "qwen3_next"
    own.pop("rope.dimension_sections", None)  # they tell an image's rows from its columns


def _gemma3(file: File) -> None:
    config = file.config
    file.windows(1e4)
    file.move(final_logit_softcapping="final_logit_softcapping")
    file.move(sliding_window_pattern="attention.sliding_window_pattern")
    is_27b = file.layers == 62  # the only size whose scores are not scaled by the size of a head
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    config["query_pre_attn_scalar"] = scalar


def _gemma4(file: File) -> None:
    config, own = file.config, file.own
    file.windows(1e4)
    file.move(final_logit_softcapping="final_logit_softcapping")
    file.move(num_kv_shared_layers="attention.shared_kv_layers")
    file.move(hidden_size_per_layer_input="embedding_length_per_layer_input", num_experts="expert_count")
    file.move(top_k_experts="expert_used_count", moe_intermediate_size="expert_feed_forward_length")
    config["enable_moe_block"] = file.has("router.proj.weight")
    config["global_head_dim"], config["head_dim"] = config["head_dim"], own.pop("attention.key_length_swa")
    for name in ("attention.value_length", "rope.dimension_count"):
        file.drop(name, config["global_head_dim"])
        file.drop(f"{name}_swa", config["head_dim"])
    if isinstance(widths := config["intermediate_size"], list):  # the tensors' shapes check the other layers
        config |= {"intermediate_size": widths[0], "use_double_wide_mlp": True}
    first_full = config["layer_types"].index(FULL)
    config["attention_k_eq_v"] = f"model.layers.{first_full}.self_attn.v_proj.weight" not in file.tensors
    if isinstance(heads := config["num_key_value_heads"], list):
        config["num_key_value_heads"] = heads[config["layer_types"].index(SLIDING)]
        config["num_global_key_value_heads"] = heads[first_full]


COMPLETIONS = {"phi3": _phi3, "granite": _granite, "olmo2": _olmo, "gemma3": _gemma3, "gemma4": _gemma4}
COMPLETIONS |= {"glm4moe": _glm4_moe, "glm-dsa": _glm_dsa, "deepseek2": _deepseek, "deepseek32": _deepseek}
COMPLETIONS |= {"minimax-m2": _minimax, "gpt-oss": _gpt_oss}
COMPLETIONS |= dict.fromkeys(("qwen3next", "qwen35", "qwen35moe"), _qwen_hybrid)
