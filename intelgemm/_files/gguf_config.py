"""A GGUF file's tensors under transformers' names, and its metadata as the settings of a config.json."""

import re
from collections.abc import Mapping
from typing import Any

from intelgemm._base.checks import Json
from intelgemm._files import gguf_families
from intelgemm._files.tensors import Tensor


def table(text: str) -> dict[str, str]:
    """Each word is `key=value`, or one name that is both."""
    return {word.partition("=")[0]: word.rpartition("=")[2] for word in text.split()}


_TOP = table("""
token_embd=model.embed_tokens output_norm=model.norm output=lm_head
per_layer_token_embd=model.embed_tokens_per_layer per_layer_model_proj=model.per_layer_model_projection
per_layer_proj_norm=model.per_layer_projection_norm""")
# A block's modules, and those of its tensors whose last name differs too.
_IN_BLOCK = table("""
attn_norm=input_layernorm attn_output=self_attn.o_proj attn_sinks.weight=self_attn.sinks
attn_q_norm=self_attn.q_norm attn_k_norm=self_attn.k_norm attn_kv_a_mqa=self_attn.kv_a_proj_with_mqa
attn_q_a_norm=self_attn.q_a_layernorm attn_kv_a_norm=self_attn.kv_a_layernorm
ffn_norm=post_attention_layernorm post_attention_norm=post_attention_layernorm
post_ffw_norm=post_feedforward_layernorm exps=mlp.experts exp_probs_b.bias=mlp.gate.e_score_correction_bias
ffn_gate_inp=mlp.gate ffn_gate_inp_shexp=mlp.shared_expert_gate""")
_IN_BLOCK |= {f"attn_{own}": f"self_attn.{own}_proj" for own in (*"qkv", "q_a", "q_b", "kv_b", "k_b", "v_b")}
_IN_BLOCK |= {f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")}
_IN_BLOCK |= {f"ffn_{name}_shexp": f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down")}
_INDEXER = table("attn_q_b=wq_b attn_k=wk k_norm proj=weights_proj")
_DEEPSEEK = {f"indexer.{name}": f"self_attn.indexer.{own}" for name, own in _INDEXER.items()}
_DEEPSEEK |= {f"ffn_{name}_shexp": f"mlp.shared_experts.{name}_proj" for name in ("gate", "up", "down")}
_DELTA = table("""ssm_a=decay_factors
attn_qkv=in_proj_qkv attn_gate=in_proj_z ssm_in=in_proj_qkvz ssm_ba=in_proj_ba ssm_beta=in_proj_b
ssm_alpha=in_proj_a ssm_out=out_proj ssm_norm=norm ssm_conv1d=conv1d ssm_dt.bias=dt_bias""")
_DELTA = {name: f"linear_attn.{own}" for name, own in _DELTA.items()}
_GEMMA = table("""
ffn_norm=pre_feedforward_layernorm pre_ffw_norm_2=pre_feedforward_layernorm_2 exps=experts
post_ffw_norm_1=post_feedforward_layernorm_1 post_ffw_norm_2=post_feedforward_layernorm_2
ffn_gate_inp=router.proj ffn_gate_inp.scale=router.scale ffn_down_exps.scale=router.per_expert_scale
inp_gate=per_layer_input_gate proj=per_layer_projection post_norm=post_per_layer_input_norm
layer_output_scale.weight=layer_scalar""")
_OWN = {
    **dict.fromkeys(("deepseek2", "deepseek32", "glm4moe", "glm-dsa"), _DEEPSEEK),
    **dict.fromkeys(("qwen3next", "qwen35", "qwen35moe"), _DELTA),
    **dict.fromkeys(("gemma3", "gemma4"), _GEMMA),
    "phi3": {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    "gpt-oss": {"ffn_gate_inp": "mlp.router"},
}


class Names:
    def __init__(self, architecture: str) -> None:
        self._in_block = _IN_BLOCK | _OWN.get(architecture, {})

    def module(self, name: str) -> str:
        """One that is not known keeps its name."""
        if not (block := re.fullmatch(r"blk\.(\d+)\.(.+)", name)):
            return _TOP.get(name, name)
        if expert := re.fullmatch(r"ffn_(gate|up|down)_exps\.(\d+)", block[2]):
            return f"model.layers.{block[1]}.{self._in_block['exps']}.{expert[2]}.{expert[1]}_proj"
        return f"model.layers.{block[1]}.{own}" if (own := self._in_block.get(block[2])) else name

    def tensor(self, name: str) -> str:
        module, dot, part = name.rpartition(".")
        return whole if (whole := self.module(name)) != name else f"{self.module(module)}{dot}{part}"


# These differ from transformers' models only by their names, and by llama's order of q and k.
PLAIN = table("llama qwen2 qwen3 qwen2moe=qwen2_moe qwen3moe=qwen3_moe")
MODEL_TYPES = PLAIN | table("""
phi3 granite smollm3 olmo2 mistral3=mistral glm4moe=glm4_moe minimax-m2=minimax_m2 gpt-oss=gpt_oss
deepseek2=deepseek_v3 deepseek32=deepseek_v32 glm-dsa=glm_moe_dsa gemma3=gemma3_text gemma4=gemma4_text
qwen3next=qwen3_next qwen35=qwen3_5_text qwen35moe=qwen3_5_moe_text""")
ROPE_FACTORS = {f"{kind}_factor": f"rope_factors_{kind}.weight" for kind in ("long", "short")}
_SETTINGS = table("""
block_count=num_hidden_layers embedding_length=hidden_size feed_forward_length=intermediate_size
attention.head_count=num_attention_heads attention.head_count_kv=num_key_value_heads
attention.key_length=head_dim attention.layer_norm_rms_epsilon=rms_norm_eps
context_length=max_position_embeddings rope.freq_base=rope_theta""")
_QWEN_EXPERTS = {"expert_count": "num_experts", "expert_used_count": "num_experts_per_tok"}
_QWEN_EXPERTS["expert_feed_forward_length"] = "moe_intermediate_size"
_EXPERT_SETTINGS = {
    "mixtral": {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"},
    "qwen2_moe": _QWEN_EXPERTS | {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"},
    "qwen3_moe": _QWEN_EXPERTS,
}
_SCALING = table("""type=rope_type factor original_context_length=original_max_position_embeddings
yarn_beta_fast=beta_fast yarn_beta_slow=beta_slow""")
# These change nothing while they have these values.
_NEUTRAL: dict[str, Any] = {"tensor_data_layout": "Meta AI original pth", "pooling_type": 0}
_NEUTRAL |= {"expert_count": 0, "expert_used_count": 0, "expert_shared_feed_forward_length": 0}
_NEUTRAL |= {"attention.causal": True, "attention.sliding_window": 0}
_NEUTRAL |= {"rope.scaling.attn_factor": 1, "rope.scaling.yarn_ext_factor": 1}


def same_in_all(value: Any) -> Any:
    """A setting may be a list with a value for each layer."""
    return value[0] if isinstance(value, list) and value and value.count(value[0]) == len(value) else value


def _rope_scaling(own: dict[str, Any]) -> dict[str, Any]:
    scaling = {new: own.pop(key) for old, new in _SCALING.items() if (key := f"rope.scaling.{old}") in own}
    for unread in ("finetuned", "yarn_attn_factor"):  # by llama.cpp too
        own.pop(f"rope.scaling.{unread}", None)
    factor = scaling.pop("factor", None) or own.pop("rope.scale_linear", None)  # its older key
    if scaling.get("rope_type") == "none" or (not factor and "rope_type" not in scaling):
        return {}
    return {"rope_scaling": {"rope_type": "linear", "factor": factor or 1.0} | scaling}


def translate(metadata: Json, tensors: Mapping[str, Tensor]) -> tuple[Json, Json]:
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
    config |= {"model_type": kind, "architectures": [f"{kind.title().replace('_', '')}ForCausalLM"]}
    config |= {f"{name}_token_id": metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("bos", "eos")}
    biased = "o" if kind.startswith("qwen2") else "qo"
    config["attention_bias"] = any(f"model.layers.0.self_attn.{name}_proj.bias" in tensors for name in biased)
    config["vocab_size"] = embedding.shape[0]
    if "model.layers.0.mlp.up_proj.bias" in tensors:
        config["mlp_bias"] = True
    config.setdefault("rope_theta", 1e4)  # llama.cpp's default for every architecture
    if complete := gguf_families.COMPLETIONS.get(architecture):
        config |= {name: tensors[own].read().tolist() for name, own in ROPE_FACTORS.items() if own in tensors}
        try:
            complete(gguf_families.File(own, config, tensors))
        except (KeyError, TypeError, ValueError, ArithmeticError) as error:
            problem = f"a setting of {architecture} is missing or wrong: {error!s:.100}"
            raise ValueError(f"{embedding.path}: {problem}") from None
    size = config.get("head_dim")
    implied = _NEUTRAL | {"attention.value_length": size, "rope.dimension_count": size}
    implied["vocab_size"] = config["vocab_size"]
    return config, {prefix + key: value for key, value in own.items() if value != implied.get(key)}
