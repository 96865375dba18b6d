"""Phi-3 and Phi-4: Llama with joined matrices, and with RoPE on a part of each head."""

from intelgemm._graph.attention import attend, read_heads, read_window
from intelgemm._graph.model import Model
from intelgemm._graph.rotary import read_rotary
from intelgemm._graph.steps import linear, read_mlp
from intelgemm._graph.values import Value, read_norm, rope


def phi3(model: Model) -> Value:
    settings, root = model.settings, model.root
    heads, norm = read_heads(model), read_norm(settings, epsilon=1e-5)
    mlp = read_mlp(settings, parts=("gate_up_proj", "gate_up_proj", "down_proj"))
    settings.assume(original_max_position_embeddings=4096)
    turns = read_rotary(model, heads.size, context=4096, part=1.0)
    window = read_window(settings, default=None)
    settings.expect(full_attn_mod=1, interpolate_factor=1, lm_head_bias=False)
    queries, keys = heads.queries * heads.size, heads.keys * heads.size

    x = model.embed(root.model.embed_tokens)
    for layer in model.layers:
        joined = linear(norm(x, layer.input_layernorm), layer.self_attn.qkv_proj, queries + 2 * keys)
        q, k, v = (part.in_heads(part.width // heads.size) for part in joined.split(queries, keys))
        attended = attend(rope(q, turns), rope(k, turns), v, window=window)
        x = x + linear(attended, layer.self_attn.o_proj, x.width)
        x = x + mlp(norm(x, layer.post_attention_layernorm), layer.mlp)
    return model.head(norm(x, root.model.norm), root.lm_head)
