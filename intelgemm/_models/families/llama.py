"""Llama, and the many models that copy it, such as SmolLM2."""

from intelgemm._graph.attention import attend, read_heads, read_windows
from intelgemm._graph.model import Model
from intelgemm._graph.rotary import read_rotary
from intelgemm._graph.steps import linear, read_mlp
from intelgemm._graph.values import Value, read_norm, rope


def llama(model: Model) -> Value:
    settings, root = model.settings, model.root
    heads, bias = read_heads(model), settings.flag("attention_bias", False)
    norm, mlp = read_norm(settings), read_mlp(settings, bias=settings.flag("mlp_bias", False))
    turns = read_rotary(model, heads.size, context=2048)
    read_windows(model, None)  # a file may say that no layer has one

    x = model.embed(root.model.embed_tokens)
    for layer in model.layers:
        q, k, v = heads.project(norm(x, layer.input_layernorm), layer.self_attn, bias)
        attended = attend(rope(q, turns), rope(k, turns), v)
        x = x + linear(attended, layer.self_attn.o_proj, x.width, bias)
        x = x + mlp(norm(x, layer.post_attention_layernorm), layer.mlp)
    return model.head(norm(x, root.model.norm), root.lm_head)
