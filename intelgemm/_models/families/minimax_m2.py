"""MiniMax-M2: q and k normed over all their heads, RoPE on a part of each, and a sigmoid router."""

from intelgemm._graph.attention import attend, read_heads
from intelgemm._graph.experts import Mixture, experts_of, mix_experts, read_counts
from intelgemm._graph.model import Model
from intelgemm._graph.rotary import read_rotary
from intelgemm._graph.steps import linear, read_activation
from intelgemm._graph.values import Value, read_norm, rope


def minimax_m2(model: Model) -> Value:
    settings, root = model.settings, model.root
    heads, norm = read_heads(model, keys=8, size=128), read_norm(settings)
    turns = read_rotary(model, heads.size, context=196608, base=5e6, part=1.0)
    counts = read_counts(settings, "num_experts", 256, top_k=8)
    mixture = Mixture(*counts, settings.size("intermediate_size"), read_activation(settings), is_sigmoid=True)
    settings.expect(attn_type_list=[1] * model.layer_count, scoring_func="sigmoid", use_routing_bias=True)
    settings.expect(use_qk_norm=True, qk_norm_type="per_layer", shared_intermediate_size=0)
    settings.expect(**{f"layernorm_{part}_beta": 1 for part in ("full_attention", "linear_attention", "mlp")})
    settings.skip("use_mtp", "num_mtp_modules", "mtp_transformer_layers")  # for layers that it does not have
    settings.skip("mlp_intermediate_size", "shared_moe_mode")

    x = model.embed(root.model.embed_tokens)
    for layer in model.layers:
        q, k, v = heads.project(norm(x, layer.input_layernorm), layer.self_attn)
        q = norm(q.in_heads(1), layer.self_attn.q_norm).in_heads(heads.queries)
        k = norm(k.in_heads(1), layer.self_attn.k_norm).in_heads(heads.keys)
        x = x + linear(attend(rope(q, turns), rope(k, turns), v), layer.self_attn.o_proj, x.width)
        x = x + mix_experts(norm(x, layer.post_attention_layernorm), experts_of(layer), mixture)
    return model.head(norm(x, root.model.norm), root.lm_head)
