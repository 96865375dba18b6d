"""Granite: Llama with factors for the embedding, the scores, each block's result and the logits."""

from intelgemm._decoder.attention import attend, read_heads, read_windows
from intelgemm._decoder.model import Model
from intelgemm._decoder.rotary import read_rotary
from intelgemm._decoder.steps import linear, read_mlp
from intelgemm._decoder.values import Value, read_norm, rope


def granite(model: Model) -> Value:
    settings, root = model.settings, model.root
    heads, bias = read_heads(model), settings.flag("attention_bias", False)
    norm, mlp = read_norm(settings), read_mlp(settings, bias=settings.flag("mlp_bias", False))
    scale, residual = settings.number("attention_multiplier", 1), settings.number("residual_multiplier", 1)
    turns = read_rotary(model, heads.size, context=2048)
    read_windows(model, None)  # a file may say that no layer has one

    x = model.embed(root.model.embed_tokens) * settings.number("embedding_multiplier", 1)
    for layer in model.layers:
        q, k, v = heads.project(norm(x, layer.input_layernorm), layer.self_attn, bias)
        attended = attend(rope(q, turns), rope(k, turns), v, scale=scale)
        x = x + linear(attended, layer.self_attn.o_proj, x.width, bias) * residual
        x = x + mlp(norm(x, layer.post_attention_layernorm), layer.mlp) * residual
    return model.head(norm(x, root.model.norm), root.lm_head) * (1 / settings.number("logits_scaling", 1))
