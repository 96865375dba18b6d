"""OLMo 2: a norm after each block and none before, and q and k normed over all their heads."""

from intelgemm._decoder.attention import attend, read_heads
from intelgemm._decoder.model import Model
from intelgemm._decoder.rotary import read_rotary
from intelgemm._decoder.steps import linear, read_mlp
from intelgemm._decoder.values import Value, read_norm, rope


def olmo2(model: Model) -> Value:
    settings, root = model.settings, model.root
    heads, bias = read_heads(model), settings.flag("attention_bias", False)
    norm, mlp = read_norm(settings, epsilon=1e-5), read_mlp(settings)
    turns = read_rotary(model, heads.size, context=2048)

    x = model.embed(root.model.embed_tokens)
    for layer in model.layers:
        q, k, v = heads.project(x, layer.self_attn, bias)
        q = norm(q.in_heads(1), layer.self_attn.q_norm).in_heads(heads.queries)
        k = norm(k.in_heads(1), layer.self_attn.k_norm).in_heads(heads.keys)
        attended = linear(attend(rope(q, turns), rope(k, turns), v), layer.self_attn.o_proj, x.width, bias)
        x = x + norm(attended, layer.post_attention_layernorm)
        x = x + norm(mlp(x, layer.mlp), layer.post_feedforward_layernorm)
    return model.head(norm(x, root.model.norm), root.lm_head)
