"""The models that the simulator runs, by their published sizes."""

_QWEN = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "head_dim": 128,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}
# Qwen3.5-35B-A3B, with a delta rule in every layer.
_HYBRID = {
    "model_type": "qwen3_5_moe_text",
    "vocab_size": 248320,
    "num_experts": 256,
    "full_attention_interval": 99,
}
_LLAMA = {"model_type": "llama", "vocab_size": 128256, "num_key_value_heads": 8}


def _sizes(layers: int, hidden: int, heads: int) -> dict[str, int]:
    return {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads}


MODELS = {
    # Its three dense layers count as mixtures, which read as many bytes.
    "r1": {"model_type": "deepseek_v3", "vocab_size": 129280, "first_k_dense_replace": 0}
    | _sizes(61, 7168, 128),
    "qwen30": _QWEN | _sizes(48, 2048, 32) | {"moe_intermediate_size": 768},
    "qwen235": _QWEN | _sizes(94, 4096, 64) | {"moe_intermediate_size": 1536},
    "qwen35": _QWEN | _sizes(40, 2048, 16) | _HYBRID,
    "llama8": _LLAMA | _sizes(32, 4096, 32) | {"intermediate_size": 14336},
    "llama70": _LLAMA | _sizes(80, 8192, 64) | {"intermediate_size": 28672},
}
