"""Qwen3: Llama with a norm on each head of q and k."""

from intelgemm._decoder.architectures.qwen2 import read_qwen_windows
from intelgemm._decoder.attention import attend, read_heads
from intelgemm._decoder.model import Model
from intelgemm._decoder.rotary import read_rotary
from intelgemm._decoder.steps import linear, read_mlp
from intelgemm._decoder.values import Value, read_norm, rope


def qwen3(model: Model) -> Value:
    settings, root = model.settings, model.root
    heads, bias = read_heads(model, keys=32, size=128), settings.flag("attention_bias", False)
    norm, mlp = read_norm(settings), read_mlp(settings)
    turns = read_rotary(model, heads.size, context=32768)

    x = model.embed(root.model.embed_tokens)
    for layer, window in zip(model.layers, read_qwen_windows(model), strict=True):
        q, k, v = heads.project(norm(x, layer.input_layernorm), layer.self_attn, bias)
        q = rope(norm(q, layer.self_attn.q_norm), turns)
        k = rope(norm(k, layer.self_attn.k_norm), turns)
        x = x + linear(attend(q, k, v, window=window), layer.self_attn.o_proj, x.width, bias)
        x = x + mlp(norm(x, layer.post_attention_layernorm), layer.mlp)
    return model.head(norm(x, root.model.norm), root.lm_head)
