"""SmolLM3: Llama in which some layers have no RoPE."""

from intelgemm._graph.attention import attend, read_heads, read_window, read_windows
from intelgemm._graph.model import Model
from intelgemm._graph.rotary import read_rotary
from intelgemm._graph.steps import linear, read_mlp
from intelgemm._graph.values import Value, read_norm, rope


def smollm3(model: Model) -> Value:
    settings, root = model.settings, model.root
    heads, bias = read_heads(model, keys=4), settings.flag("attention_bias", False)
    norm, mlp = read_norm(settings), read_mlp(settings, bias=settings.flag("mlp_bias", False))
    turns = read_rotary(model, heads.size, context=32768, base=2e6)
    period = settings.size("no_rope_layer_interval", 4)
    usual = [int((index + 1) % period > 0) for index in range(model.layer_count)]
    has_rope = settings.per_layer("no_rope_layers", [0, 1], usual)  # in spite of its name
    window, slides = read_window(settings, default=None), settings.flag("use_sliding_window", False)
    windows = read_windows(model, window if slides else None, lambda index: not has_rope[index])
    settings.skip("max_window_layers")  # as transformers does

    x = model.embed(root.model.embed_tokens)
    for index, layer in enumerate(model.layers):
        q, k, v = heads.project(norm(x, layer.input_layernorm), layer.self_attn, bias)
        if has_rope[index]:
            q, k = rope(q, turns), rope(k, turns)
        x = x + linear(attend(q, k, v, window=windows[index]), layer.self_attn.o_proj, x.width, bias)
        x = x + mlp(norm(x, layer.post_attention_layernorm), layer.mlp)
    return model.head(norm(x, root.model.norm), root.lm_head)
