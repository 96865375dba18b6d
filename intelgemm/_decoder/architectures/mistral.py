"""Mistral: Llama with a sliding window."""

from intelgemm._decoder.attention import attend, read_heads, read_window, read_windows
from intelgemm._decoder.model import Model
from intelgemm._decoder.rotary import read_rotary
from intelgemm._decoder.steps import linear, read_mlp
from intelgemm._decoder.values import Value, read_norm, rope


def mistral(model: Model) -> Value:
    settings, root = model.settings, model.root
    heads, norm, mlp = read_heads(model, keys=8), read_norm(settings), read_mlp(settings)
    turns = read_rotary(model, heads.size, context=131072)
    windows = read_windows(model, read_window(settings))

    x = model.embed(root.model.embed_tokens)
    for layer, window in zip(model.layers, windows, strict=True):
        q, k, v = heads.project(norm(x, layer.input_layernorm), layer.self_attn)
        attended = attend(rope(q, turns), rope(k, turns), v, window=window)
        x = x + linear(attended, layer.self_attn.o_proj, x.width)
        x = x + mlp(norm(x, layer.post_attention_layernorm), layer.mlp)
    return model.head(norm(x, root.model.norm), root.lm_head)
