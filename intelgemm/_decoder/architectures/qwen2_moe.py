"""Qwen2 with a mixture of experts, whose shared expert has a weight for each token."""

from intelgemm._decoder.architectures.qwen3_moe import read_qwen_mixture
from intelgemm._decoder.attention import attend, read_heads, read_window, read_windows
from intelgemm._decoder.model import Model
from intelgemm._decoder.rotary import read_rotary
from intelgemm._decoder.steps import linear
from intelgemm._decoder.values import Value, read_norm, rope


def qwen2_moe(model: Model) -> Value:
    settings, root = model.settings, model.root
    heads, bias, norm = read_heads(model, keys=16), settings.flag("qkv_bias", True), read_norm(settings)
    turns = read_rotary(model, heads.size, context=32768)
    window = read_window(settings) if settings.flag("use_sliding_window", False) else None
    settings.skip("sliding_window")  # an unused one is saved as 0
    first_full = settings.size("max_window_layers", 28, low=0)
    windows = read_windows(model, window, lambda index: index % 2 == 0 and index < first_full)
    settings.assume(
        num_experts=60,
        num_experts_per_tok=4,
        moe_intermediate_size=1408,
        shared_expert_intermediate_size=5632,
    )
    feed_forward = read_qwen_mixture(settings, has_shared=True)

    x = model.embed(root.model.embed_tokens)
    for index, layer in enumerate(model.layers):
        q, k, v = heads.project(norm(x, layer.input_layernorm), layer.self_attn, bias)
        attended = attend(rope(q, turns), rope(k, turns), v, window=windows[index])
        x = x + linear(attended, layer.self_attn.o_proj, x.width)
        x = x + feed_forward(norm(x, layer.post_attention_layernorm), layer.mlp, index)
    return model.head(norm(x, root.model.norm), root.lm_head)
