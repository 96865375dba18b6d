"""Qwen2 and Qwen2.5: Llama with biases on q, k and v."""

from intelgemm._decoder.attention import Window, attend, read_heads, read_window, read_windows
from intelgemm._decoder.model import Model
from intelgemm._decoder.rotary import read_rotary
from intelgemm._decoder.steps import linear, read_mlp
from intelgemm._decoder.values import Value, read_norm, rope


def read_qwen_windows(model: Model) -> list[Window]:
    settings = model.settings
    window, first_sliding = read_window(settings), settings.size("max_window_layers", 28, low=0)
    is_used = settings.flag("use_sliding_window", False)
    return read_windows(model, window if is_used else None, lambda layer: layer >= first_sliding)


def qwen2(model: Model) -> Value:
    settings, root = model.settings, model.root
    heads, norm, mlp = read_heads(model, keys=32), read_norm(settings), read_mlp(settings)
    turns = read_rotary(model, heads.size, context=32768)

    x = model.embed(root.model.embed_tokens)
    for layer, window in zip(model.layers, read_qwen_windows(model), strict=True):
        q, k, v = heads.project(norm(x, layer.input_layernorm), layer.self_attn, bias=True)
        attended = attend(rope(q, turns), rope(k, turns), v, window=window)
        x = x + linear(attended, layer.self_attn.o_proj, x.width)
        x = x + mlp(norm(x, layer.post_attention_layernorm), layer.mlp)
    return model.head(norm(x, root.model.norm), root.lm_head)
