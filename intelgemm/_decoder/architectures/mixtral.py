"""Mixtral: Mistral with a mixture of experts in each layer."""

from intelgemm._decoder.attention import attend, read_heads, read_window, read_windows
from intelgemm._decoder.experts import Mixture, mix_experts, read_expert_count
from intelgemm._decoder.model import Model
from intelgemm._decoder.rotary import read_rotary
from intelgemm._decoder.steps import linear, read_activation
from intelgemm._decoder.values import Value, read_norm, rope


def mixtral(model: Model) -> Value:
    settings, root = model.settings, model.root
    heads, norm = read_heads(model, keys=8), read_norm(settings, epsilon=1e-5)
    turns = read_rotary(model, heads.size, context=131072, base=1e6)
    windows = read_windows(model, read_window(settings, default=None))
    mixture = Mixture(
        experts=read_expert_count(settings, "num_experts", 8),
        width=settings.size("intermediate_size"),
        activation=read_activation(settings),
        top_k=settings.size("num_experts_per_tok", 2),
        normalizes=True,
    )

    x = model.embed(root.model.embed_tokens)
    for layer, window in zip(model.layers, windows, strict=True):
        q, k, v = heads.project(norm(x, layer.input_layernorm), layer.self_attn)
        attended = attend(rope(q, turns), rope(k, turns), v, window=window)
        x = x + linear(attended, layer.self_attn.o_proj, x.width)
        experts = layer.block_sparse_moe if "gate.weight" in layer.block_sparse_moe else layer.mlp
        x = x + mix_experts(norm(x, layer.post_attention_layernorm), experts, mixture)
    return model.head(norm(x, root.model.norm), root.lm_head)
