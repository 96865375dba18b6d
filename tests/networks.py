"""Small random checkpoints for the decoder, written without torch."""

import json
from itertools import pairwise

import numpy as np
from reference import F32
from safetensors.numpy import save_file

import intelgemm as ig
from intelgemm._graph.settings import Settings
from intelgemm._models.family import Family
from intelgemm._models.registry import FAMILIES, declare
from intelgemm._weights.parameters import Vector

CONFIG = {
    "model_type": "qwen3",
    "vocab_size": 211,
    "hidden_size": 80,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 5000,
    "use_sliding_window": True,
    "sliding_window": 70,
    "max_window_layers": 1,
}


LATENT = {
    **{
        name: CONFIG[name]
        for name in ("vocab_size", "hidden_size", "intermediate_size", "max_position_embeddings")
    },
    "model_type": "deepseek_v3",
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "num_attention_heads": 14,
    "q_lora_rank": None,
    "kv_lora_rank": 44,
    "qk_rope_head_dim": 10,
    "qk_nope_head_dim": 8,
    "v_head_dim": 6,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "n_group": 3,
    "topk_group": 2,
    "moe_intermediate_size": 48,
}


GEMMA = {
    **{
        name: value
        for name, value in CONFIG.items()
        if name not in ("use_sliding_window", "max_window_layers")
    },
    "model_type": "gemma3_text",
    "sliding_window_pattern": 2,
    "final_logit_softcapping": 2.0,
    "tie_word_embeddings": True,
}


SIZES = {name: value for name, value in CONFIG.items() if "window" not in name}
HYBRID = SIZES | {
    "model_type": "qwen3_5_moe_text",
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 40,
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 24,
}
INDEXED = LATENT | {
    "model_type": "glm_moe_dsa",
    "q_lora_rank": 20,
    "index_n_heads": 5,
    "index_head_dim": 24,
    "index_topk": 100,
    "indexer_types": ["full", "shared"],
}
SINKS = SIZES | {
    "model_type": "gpt_oss",
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "swiglu_limit": 1.0,
}
SHARED_KEYS = SIZES | {
    "model_type": "gemma4_text",
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 70,
    "global_head_dim": 40,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 10,
}


def register(monkeypatch, model_type, architecture):
    monkeypatch.setitem(FAMILIES, model_type, Family(model_type=model_type, architecture=architecture))


def tensors_of(config, seed=0):
    """The decoder's own list of tensors, which test_architectures.py checks against transformers."""
    rng, shapes = np.random.default_rng(seed), {}
    for tensor in declare(Settings("a test", config)).parameters():
        if isinstance(tensor, Vector):
            shapes[tensor.name] = tensor.shape
        else:
            shapes[f"{tensor.module}.weight"] = tensor.oc * (1 if tensor.half is None else 2), tensor.ic
            shapes |= {f"{tensor.module}.bias": (tensor.oc,)} if tensor.bias else {}
    if config.get("tie_word_embeddings"):
        del shapes["lm_head.weight"]
    tensors = {name: random_tensor(rng, shapes[name]) for name in sorted(shapes)}
    return tensors | {
        name: 8 * tensors[name] - 16 for name in tensors if name.endswith("A_log")
    }  # long memories


def random_tensor(rng, shape):
    """Uniform, since those numbers are the same with every NumPy."""
    values = rng.integers(-1000, 1001, shape) / 1000
    return (values * (3 / shape[1]) ** 0.5 if len(shape) == 2 else 1.5 + values / 2).astype(F32)


def exact_in_int8(values):
    """Close values that quantizing does not change."""
    if values.ndim == 1:
        return values
    integers, scales = ig.quantize_rows(values)
    return integers * scales[:, None]


def write(folder, config=CONFIG, tensors=None, **changes):
    """`changes` apply to config.json alone."""
    folder.mkdir(exist_ok=True)
    save_file(tensors_of(config) if tensors is None else tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def tokens(count, seed=0):
    return np.random.default_rng([seed, count]).integers(0, CONFIG["vocab_size"], count).tolist()


def all_logits(net, text, cuts=()):
    cache, bounds = net.new_cache(), [0, *cuts, len(text)]
    return np.concatenate([net(text[a:b], cache, all_logits=True) for a, b in pairwise(bounds)])


def load(folder, threads=1, runtime="native", **options):
    return ig.Decoder.load(folder, team=ig.Team(threads, runtime=runtime), **options)
