"""transformers' names for the tensors of a GGUF file."""

import re

_TOP = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
# A block's modules, and those of its tensors whose last name differs too.
_IN_BLOCK = {
    **{
        f"attn_{name}": f"self_attn.{name}_proj"
        for name in ("q", "k", "v", "q_a", "q_b", "kv_b", "k_b", "v_b")
    },
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    **{f"attn_{name}_a_norm": f"self_attn.{name}_a_layernorm" for name in ("q", "kv")},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    **{f"ffn_{name}_shexp": f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down")},
    "attn_output": "self_attn.o_proj",
    "attn_norm": "input_layernorm",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_sinks.weight": "self_attn.sinks",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "exps": "mlp.experts",
}
_DEEPSEEK = {
    **{f"ffn_{name}_shexp": f"mlp.shared_experts.{name}_proj" for name in ("gate", "up", "down")},
    "indexer.attn_q_b": "self_attn.indexer.wq_b",
    "indexer.attn_k": "self_attn.indexer.wk",
    "indexer.k_norm": "self_attn.indexer.k_norm",
    "indexer.proj": "self_attn.indexer.weights_proj",
}
_DELTA = {
    name: f"linear_attn.{own}"
    for name, own in {
        "attn_qkv": "in_proj_qkv",
        "attn_gate": "in_proj_z",
        "ssm_in": "in_proj_qkvz",
        "ssm_ba": "in_proj_ba",
        "ssm_beta": "in_proj_b",
        "ssm_alpha": "in_proj_a",
        "ssm_out": "out_proj",
        "ssm_norm": "norm",
        "ssm_conv1d": "conv1d",
        "ssm_dt.bias": "dt_bias",
        "ssm_a": "decay_factors",
    }.items()
}
_GEMMA = {
    "ffn_norm": "pre_feedforward_layernorm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    **{f"post_ffw_norm_{index}": f"post_feedforward_layernorm_{index}" for index in (1, 2)},
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "exps": "experts",
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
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
