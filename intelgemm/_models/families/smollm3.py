"""SmolLM3: Llama in which some layers have no RoPE."""

from intelgemm._files.gguf_layout import GgufLayout
from intelgemm._graph.attention import (
    attend,
    read_heads,
    read_window,
    read_windows,
)
from intelgemm._graph.model import Model
from intelgemm._graph.rotary import read_rotary
from intelgemm._graph.steps import linear, read_mlp
from intelgemm._graph.values import Value, read_norm, rope
from intelgemm._models.family import Family


def smollm3(model: Model) -> Value:
    settings = model.settings
    heads = read_heads(model, keys=4)
    bias = settings.flag("attention_bias", False)
    norm = read_norm(settings)
    mlp = read_mlp(settings, bias=settings.flag("mlp_bias", False))
    rotary = read_rotary(model, heads.size, context=32768, base=2e6)
    period = settings.size("no_rope_layer_interval", 4)
    usual = [int((index + 1) % period > 0) for index in range(model.layer_count)]
    has_rope = settings.per_layer("no_rope_layers", [0, 1], usual)  # in spite of its name
    window = read_window(settings, default=None)
    if not settings.flag("use_sliding_window", False):
        window = None
    windows = read_windows(model, window, lambda index: not has_rope[index])
    settings.skip("max_window_layers")  # as transformers does

    x = model.embed(model.root.model.embed_tokens)
    for index, layer in enumerate(model.layers):
        q, k, v = heads.project(norm(x, layer.input_layernorm), layer.self_attn, bias)
        if has_rope[index]:
            q = rope(q, rotary)
            k = rope(k, rotary)
        x = x + linear(attend(q, k, v, window=windows[index]), layer.self_attn.o_proj, x.width, bias)
        x = x + mlp(norm(x, layer.post_attention_layernorm), layer.mlp)
    return model.head(norm(x, model.root.model.norm), model.root.lm_head)


_GGUF = GgufLayout(architecture="smollm3", model_type="smollm3", interleaves_heads=True)
FAMILIES = [Family(model_type="smollm3", architecture=smollm3, gguf=(_GGUF,))]
