"""GLM-4.5 to 4.7: DeepSeek-V3's mixture with ordinary attention, and RoPE on half of each head."""

from intelgemm._decoder.architectures.deepseek_v3 import read_deepseek_mixture
from intelgemm._decoder.attention import attend, read_heads
from intelgemm._decoder.model import Model
from intelgemm._decoder.rotary import read_rotary
from intelgemm._decoder.steps import linear
from intelgemm._decoder.values import Value, read_norm, rope


def glm4_moe(model: Model) -> Value:
    settings, root = model.settings, model.root
    heads, bias = read_heads(model, keys=8), settings.flag("attention_bias", False)
    norm, norms_heads = read_norm(settings, epsilon=1e-5), settings.flag("use_qk_norm", False)
    turns = read_rotary(model, heads.size, context=131072, part=0.5)
    settings.assume(n_routed_experts=128, moe_intermediate_size=1408, first_k_dense_replace=1)
    settings.assume(n_group=1, topk_group=1, routed_scaling_factor=1.0)
    feed_forward = read_deepseek_mixture(model)

    x = model.embed(root.model.embed_tokens)
    for index, layer in enumerate(model.layers):
        q, k, v = heads.project(norm(x, layer.input_layernorm), layer.self_attn, bias)
        if norms_heads:
            q, k = norm(q, layer.self_attn.q_norm), norm(k, layer.self_attn.k_norm)
        x = x + linear(attend(rope(q, turns), rope(k, turns), v), layer.self_attn.o_proj, x.width)
        x = x + feed_forward(norm(x, layer.post_attention_layernorm), layer.mlp, index)
    return model.head(norm(x, root.model.norm), root.lm_head)
