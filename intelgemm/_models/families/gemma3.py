"""Gemma 3's text model: norms before and after each block, and sliding layers with a RoPE of their own."""

from functools import partial

from intelgemm._files.gguf_layout import GgufLayout
from intelgemm._files.gguf_settings import Translation
from intelgemm._files.names import FULL, SLIDING
from intelgemm._graph.attention import (
    attend,
    read_heads,
    read_window,
    read_windows,
)
from intelgemm._graph.model import Model
from intelgemm._graph.rotary import read_rotary
from intelgemm._graph.steps import linear, read_activation, read_mlp
from intelgemm._graph.values import Value, read_norm, read_soft_cap, rope
from intelgemm._models.family import Family, Wrapper


def gemma3_text(model: Model) -> Value:
    settings = model.settings
    heads = read_heads(model, keys=4, size=256)
    bias = settings.flag("attention_bias", False)
    norm = read_norm(settings, offset=1)
    mlp = read_mlp(settings, activation=read_activation(settings, "hidden_activation", "gelu_pytorch_tanh"))
    scale = settings.number("query_pre_attn_scalar", 256) ** -0.5
    period = settings.size("sliding_window_pattern", 6)
    windows = read_windows(model, read_window(settings), lambda index: (index + 1) % period != 0)
    read_table = partial(read_rotary, model, heads.size, context=131072, context_is_scaled=True)
    full_rotary = read_table(base=1e6, layer_type=FULL)
    sliding_rotary = read_table(base=settings.number("rope_local_base_freq", 1e4), layer_type=SLIDING)
    settings.skip("attn_logit_softcapping", "hidden_act", "_sliding_window_pattern")  # as transformers does

    x = model.embed(model.root.model.embed_tokens) * model.hidden**0.5
    for layer, window in zip(model.layers, windows, strict=True):
        rotary = sliding_rotary if window else full_rotary
        q, k, v = heads.project(norm(x, layer.input_layernorm), layer.self_attn, bias)
        q = rope(norm(q, layer.self_attn.q_norm), rotary)
        k = rope(norm(k, layer.self_attn.k_norm), rotary)
        attended = linear(attend(q, k, v, scale=scale, window=window), layer.self_attn.o_proj, x.width, bias)
        x = x + norm(attended, layer.post_attention_layernorm)
        y = mlp(norm(x, layer.pre_feedforward_layernorm), layer.mlp)
        x = x + norm(y, layer.post_feedforward_layernorm)
    return read_soft_cap(settings, model.head(norm(x, model.root.model.norm), model.root.lm_head))


def _translate(gguf: Translation) -> None:
    config = gguf.config
    gguf.move_sliding_layers(default_base=1e4)
    gguf.move(
        final_logit_softcapping="final_logit_softcapping",
        sliding_window_pattern="attention.sliding_window_pattern",
    )
    is_27b = gguf.layer_count == 62  # the only size whose scores are not scaled by the size of a head
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    config["query_pre_attn_scalar"] = scalar


_GGUF = GgufLayout(
    architecture="gemma3",
    model_type="gemma3_text",
    layer_modules={"ffn_norm": "pre_feedforward_layernorm"},
    translate=_translate,
    norms_plus_one=r"norm\.weight$",
)
_WRAPPER = Wrapper(
    model_type="gemma3",
    defaults={
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
    },
    ignored=("final_logit_softcapping",),
)
FAMILIES = [Family(model_type="gemma3_text", architecture=gemma3_text, wrapper=_WRAPPER, gguf=(_GGUF,))]
