"""Qwen3 with a mixture of experts in most layers."""

from collections.abc import Callable

from intelgemm._decoder.attention import attend, read_heads, read_window, read_windows
from intelgemm._decoder.experts import Mixture, mix_experts, read_expert_count
from intelgemm._decoder.model import Model
from intelgemm._decoder.rotary import read_rotary
from intelgemm._decoder.settings import Settings
from intelgemm._decoder.steps import linear, read_activation, read_mlp
from intelgemm._decoder.tensors import Module
from intelgemm._decoder.values import Value, read_norm, rope


def read_qwen_mixture(settings: Settings, has_shared: bool) -> Callable[[Value, Module, int], Value]:
    """A layer's mixture or MLP. The result takes its input, its module and the layer's index."""
    settings.skip("intermediate_size")  # for where no layer is dense
    dense_layers, sparse_step = settings.items("mlp_only_layers"), settings.size("decoder_sparse_step", 1)
    mixture = Mixture(
        experts=read_expert_count(settings, "num_experts", 128),
        width=settings.size("moe_intermediate_size", 768),
        activation=read_activation(settings),
        top_k=settings.size("num_experts_per_tok", 8),
        normalizes=settings.flag("norm_topk_prob", False),
        shared_width=settings.size("shared_expert_intermediate_size") if has_shared else 0,
        weighs_shared=has_shared,
    )

    def feed_forward(x: Value, module: Module, index: int) -> Value:
        if index in dense_layers or (index + 1) % sparse_step:
            return read_mlp(settings)(x, module)
        return mix_experts(x, module, mixture)

    return feed_forward


def qwen3_moe(model: Model) -> Value:
    settings, root = model.settings, model.root
    heads, bias = read_heads(model, keys=4), settings.flag("attention_bias", False)
    norm, window = read_norm(settings), read_window(settings)
    turns = read_rotary(model, heads.size, context=32768)
    windows = read_windows(model, window if settings.flag("use_sliding_window", False) else None)
    settings.skip("max_window_layers")  # transformers gives the window to every layer
    settings.expect(qkv_bias=bias, use_qk_norm=True, shared_expert_intermediate_size=0)
    feed_forward = read_qwen_mixture(settings, has_shared=False)

    x = model.embed(root.model.embed_tokens)
    for index, layer in enumerate(model.layers):
        q, k, v = heads.project(norm(x, layer.input_layernorm), layer.self_attn, bias)
        q = rope(norm(q, layer.self_attn.q_norm), turns)
        k = rope(norm(k, layer.self_attn.k_norm), turns)
        x = x + linear(attend(q, k, v, window=windows[index]), layer.self_attn.o_proj, x.width, bias)
        x = x + feed_forward(norm(x, layer.post_attention_layernorm), layer.mlp, index)
    return model.head(norm(x, root.model.norm), root.lm_head)
