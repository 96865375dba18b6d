"""Granite: Llama with factors for the embedding, the scores, each block's result and the logits."""

from collections.abc import Callable

from intelgemm._decoder.attention import attend, read_heads, read_windows
from intelgemm._decoder.model import Model
from intelgemm._decoder.rotary import read_rotary
from intelgemm._decoder.steps import linear, read_mlp
from intelgemm._decoder.tensors import Module
from intelgemm._decoder.values import Value, read_norm, rope


def granite_layers(model: Model, mlp: Callable[[Value, Module], Value], has_rope: bool) -> Value:
    """`mlp` takes the whole layer."""
    settings, root = model.settings, model.root
    heads, bias, norm = read_heads(model), settings.flag("attention_bias", False), read_norm(settings)
    scale, residual = settings.number("attention_multiplier", 1), settings.number("residual_multiplier", 1)
    turns = read_rotary(model, heads.size, context=2048)

    x = model.embed(root.model.embed_tokens) * settings.number("embedding_multiplier", 1)
    for layer in model.layers:
        q, k, v = heads.project(norm(x, layer.input_layernorm), layer.self_attn, bias)
        if has_rope:
            q, k = rope(q, turns), rope(k, turns)
        x = x + linear(attend(q, k, v, scale=scale), layer.self_attn.o_proj, x.width, bias) * residual
        x = x + mlp(norm(x, layer.post_attention_layernorm), layer) * residual
    return model.head(norm(x, root.model.norm), root.lm_head) * (1 / settings.number("logits_scaling", 1))


def granite(model: Model) -> Value:
    mlp = read_mlp(model.settings, bias=model.settings.flag("mlp_bias", False))
    read_windows(model, None)  # a file may say that no layer has one
    return granite_layers(model, lambda x, layer: mlp(x, layer.mlp), has_rope=True)
