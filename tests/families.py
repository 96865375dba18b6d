"""Small random models of each family, and their comparison with transformers."""

import json

import models
import numpy as np
import torch
import transformers
from networks import all_logits, tokens
from reference import relative_error

import intelgemm as ig

TEXT = tokens(150)
SIZES = models.SIZES | {"num_key_value_heads": 2, "max_position_embeddings": 256}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
GROWING = YARN | {"rope_theta": 1e6, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4}
QWEN = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
DEEPSEEK = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 3,
    "topk_group": 2,
    "moe_intermediate_size": 40,
    "q_lora_rank": 56,
    "kv_lora_rank": 44,
    "qk_rope_head_dim": 10,
    "qk_nope_head_dim": 24,
    "v_head_dim": 20,
    "first_k_dense_replace": 1,
    "num_key_value_heads": 4,
}


NO_PADDING = {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
ROUTING = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
INDEXED = DEEPSEEK | {"index_topk": 70, "index_n_heads": 36, "index_head_dim": 28, "num_hidden_layers": 3}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 24,
}
SHARED = QWEN | {"shared_expert_intermediate_size": 56}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 11,
    "head_dim": 16,
    "global_head_dim": 32,
    "vocab_size_per_layer_input": 300,
    "hidden_size_per_layer_input": 24,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 3.0,
}
GEMMA4_EXPERTS = GEMMA4 | {
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 3,
    "moe_intermediate_size": 40,
}
UNIFIED = {name: value for name, value in GEMMA4.items() if not name.endswith("per_layer_input")}
LONG_ROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + index / 20 for index in range(18)],
    "long_factor": [1.0 + index for index in range(18)],
}
GRANITE = {
    "attention_multiplier": 0.15,
    "embedding_multiplier": 3,
    "residual_multiplier": 0.5,
    "logits_scaling": 2,
}
GRANITE4 = GRANITE | {
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "shared_intermediate_size": 88,
}
# For each, the architecture and settings under which all its features show.
FAMILIES = {
    "phi3": (
        "phi3",
        NO_PADDING
        | {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 64, "sliding_window": 30},
    ),
    "ministral3": ("ministral3", {"head_dim": 32, "rope_parameters": GROWING}),
    "granite": ("granite", GRANITE),
    "granite 4": ("granitemoehybrid", GRANITE4 | {"position_embedding_type": "rope"}),
    "granitemoe": ("granitemoe", GRANITE | {"num_local_experts": 6, "num_experts_per_tok": 3}),
    "smollm3": ("smollm3", NO_PADDING | {"num_hidden_layers": 4}),
    "olmo3": ("olmo3", {"num_hidden_layers": 4, "sliding_window": 9, "rope_scaling": YARN}),
    "qwen2_moe": ("qwen2_moe", SHARED),
    "glm4_moe": (
        "glm4_moe",
        ROUTING | {"head_dim": 32, "use_qk_norm": True, "attention_bias": True, "routed_scaling_factor": 2.5},
    ),
    "glm4_moe_lite": ("glm4_moe_lite", DEEPSEEK),
    "minimax_m2": (
        "minimax_m2",
        NO_PADDING | {"num_local_experts": 6, "num_experts_per_tok": 2, "head_dim": 32, "rotary_dim": 16},
    ),
    "deepseek_v3": (
        "deepseek_v3",
        DEEPSEEK | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "deepseek_v32": ("deepseek_v32", INDEXED),
    "glm_moe_dsa": ("glm_moe_dsa", INDEXED | {"indexer_types": ["full", "shared", "full"]}),
    "qwen3_next": ("qwen3_next", HYBRID | SHARED),
    "qwen3_5": ("qwen3_5_text", HYBRID),
    "qwen3_5_moe": ("qwen3_5_moe_text", HYBRID | SHARED),
    "gemma3": ("gemma3_text", {"head_dim": 256, "num_hidden_layers": 6, "sliding_window": 11}),
    "gemma4": ("gemma4_text", GEMMA4),
    "gemma4 with experts": ("gemma4_text", GEMMA4_EXPERTS),
    "gemma4_unified": ("gemma4_unified_text", UNIFIED),
    "gpt_oss": (
        "gpt_oss",
        {"num_local_experts": 6, "num_experts_per_tok": 2, "head_dim": 32, "sliding_window": 9},
    ),
}


def build(kind, settings):
    config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(SIZES | settings)))
    return models.lively(
        transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    )


@torch.no_grad()
def logits_of(model):
    return model(torch.tensor([TEXT])).logits[0].float().numpy()


def ours(folder, activations="int8x2"):
    """A prompt, 60 tokens one at a time, and another prompt."""
    net = ig.Decoder.load(
        folder, activations=activations, context=len(TEXT)
    )  # which gives Phi its long factors
    return all_logits(net, TEXT, range(70, 131))


def has_a_near_tie(model):
    """For each token, whether a slight change of an input would give it other experts, or other keys."""
    ties = [torch.zeros(len(TEXT), dtype=torch.bool)]

    def shaken(x, size):
        noise = torch.randn(30, *x.shape, generator=torch.Generator().manual_seed(0))
        return x + noise * x.std() * size

    def note(chosen, otherwise):
        ties.append((chosen.sort()[0] != otherwise.sort()[0]).any(1))

    def shake_router(router, inputs, outputs):
        for x in shaken(inputs[0], 0.003):
            note(outputs[2], router.forward(x, *inputs[1:])[2])

    def shake_indexer(indexer, _, inputs, keys):
        for x in shaken(inputs["hidden_states"], 0.0003):
            note(keys[0], indexer.forward(**inputs | {"hidden_states": x, "cache": None})[0])

    modules = dict(model.named_modules())
    routers = [module for name, module in modules.items() if name.endswith((".gate", ".router"))]
    indexers = [module for name, module in modules.items() if name.endswith(".indexer")]
    hooks = [router.register_forward_hook(shake_router) for router in routers]
    hooks += [indexer.register_forward_hook(shake_indexer, with_kwargs=True) for indexer in indexers]
    logits_of(model)
    for hook in hooks:
        hook.remove()
    return torch.stack(ties).any(0).numpy()


def assert_close(got, model):
    """Every row counts, but for the few at which a router or an indexer has a near tie."""
    errors, ties = np.array(list(map(relative_error, got, logits_of(model)))), has_a_near_tie(model)
    assert errors[~ties].max() < 0.005
    assert (errors >= 0.005).sum() <= 3
