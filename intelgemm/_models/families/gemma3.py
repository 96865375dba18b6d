"""Gemma 3's text model: norms before and after each block, and sliding layers with a RoPE of their own."""

from functools import partial

from intelgemm._files.names import FULL, SLIDING
from intelgemm._graph.attention import attend, read_heads, read_window, read_windows
from intelgemm._graph.model import Model
from intelgemm._graph.rotary import read_rotary
from intelgemm._graph.steps import linear, read_activation, read_mlp
from intelgemm._graph.values import Value, read_norm, read_soft_cap, rope


def gemma3_text(model: Model) -> Value:
    settings, root = model.settings, model.root
    heads, bias = read_heads(model, keys=4, size=256), settings.flag("attention_bias", False)
    norm = read_norm(settings, offset=1)
    mlp = read_mlp(settings, activation=read_activation(settings, "hidden_activation", "gelu_pytorch_tanh"))
    scale = settings.number("query_pre_attn_scalar", 256) ** -0.5
    period = settings.size("sliding_window_pattern", 6)
    windows = read_windows(model, read_window(settings), lambda layer: (layer + 1) % period != 0)
    model.states_scaled_context = True
    read_turns = partial(read_rotary, model, heads.size, context=131072)
    full_turns = read_turns(base=1e6, layer_type=FULL)
    local_turns = read_turns(base=settings.number("rope_local_base_freq", 1e4), layer_type=SLIDING)
    settings.skip("attn_logit_softcapping", "hidden_act", "_sliding_window_pattern")  # as transformers does

    x = model.embed(root.model.embed_tokens) * model.hidden**0.5
    for layer, window in zip(model.layers, windows, strict=True):
        turns = local_turns if window else full_turns
        q, k, v = heads.project(norm(x, layer.input_layernorm), layer.self_attn, bias)
        q = rope(norm(q, layer.self_attn.q_norm), turns)
        k = rope(norm(k, layer.self_attn.k_norm), turns)
        attended = linear(attend(q, k, v, scale=scale, window=window), layer.self_attn.o_proj, x.width, bias)
        x = x + norm(attended, layer.post_attention_layernorm)
        y = mlp(norm(x, layer.pre_feedforward_layernorm), layer.mlp)
        x = x + norm(y, layer.post_feedforward_layernorm)
    return read_soft_cap(settings, model.head(norm(x, root.model.norm), root.lm_head))
