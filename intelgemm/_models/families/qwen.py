"""Qwen2 is Llama with biases on q, k and v. Qwen3 has a norm on each head of q and k instead."""

from collections.abc import Callable

from intelgemm._files.gguf_layout import GgufLayout
from intelgemm._files.gguf_settings import Translation
from intelgemm._graph.attention import Heads, Window, attend, read_heads, read_window, read_windows
from intelgemm._graph.experts import (
    Mixture,
    read_expert_count,
    read_mlp_or_mixture,
)
from intelgemm._graph.model import Model
from intelgemm._graph.rotary import read_rotary
from intelgemm._graph.settings import Settings
from intelgemm._graph.steps import BlockByLayer, linear, read_activation, read_mlp
from intelgemm._graph.values import Value, read_norm, rope
from intelgemm._models.family import Family


def read_feed_forward(settings: Settings, has_shared_expert: bool) -> BlockByLayer:
    dense_layers = settings.items("mlp_only_layers")
    period = settings.size("decoder_sparse_step", 1)
    mixture = Mixture(
        experts=read_expert_count(settings, "num_experts", 128),
        top_k=settings.size("num_experts_per_tok", 8),
        width=settings.size("moe_intermediate_size", 768),
        activation=read_activation(settings),
        normalizes=settings.flag("norm_topk_prob", False),
        shared_width=settings.size("shared_expert_intermediate_size") if has_shared_expert else 0,
        weighs_shared=has_shared_expert,
    )
    return read_mlp_or_mixture(
        settings, mixture, is_dense=lambda index: index in dense_layers or (index + 1) % period > 0
    )


def read_dense_feed_forward(settings: Settings) -> BlockByLayer:
    mlp = read_mlp(settings)
    return lambda x, module, index: mlp(x, module)


def _layers(
    model: Model,
    heads: Heads,
    windows: list[Window],
    feed_forward: BlockByLayer,
    *,
    bias: bool,
    is_qwen3: bool,
) -> Value:
    """`bias` is that of q, k and v, and in Qwen3 also that of o."""
    norm = read_norm(model.settings)
    rotary = read_rotary(model, heads.size, context=32768)

    x = model.embed(model.root.model.embed_tokens)
    for index, layer in enumerate(model.layers):
        q, k, v = heads.project(norm(x, layer.input_layernorm), layer.self_attn, bias)
        if is_qwen3:
            q = norm(q, layer.self_attn.q_norm)
            k = norm(k, layer.self_attn.k_norm)
        attended = attend(rope(q, rotary), rope(k, rotary), v, window=windows[index])
        x = x + linear(attended, layer.self_attn.o_proj, x.width, bias and is_qwen3)
        x = x + feed_forward(norm(x, layer.post_attention_layernorm), layer.mlp, index)
    return model.head(norm(x, model.root.model.norm), model.root.lm_head)


def _read_windows(model: Model, slides: Callable[[int, int], bool] | None) -> list[Window]:
    """`slides` takes a layer's index and max_window_layers. Without it, every layer has the window."""
    settings = model.settings
    settings.skip("sliding_window", "max_window_layers")  # unused ones may be saved as 0 and -1
    window = read_window(settings) if settings.flag("use_sliding_window", False) else None
    if not (window and slides):
        return read_windows(model, window)
    bound = settings.size("max_window_layers", 28, low=0)
    return read_windows(model, window, lambda index: slides(index, bound))


def qwen2(model: Model) -> Value:
    heads = read_heads(model, keys=32)
    windows = _read_windows(model, lambda index, bound: index >= bound)
    return _layers(model, heads, windows, read_dense_feed_forward(model.settings), bias=True, is_qwen3=False)


def qwen3(model: Model) -> Value:
    heads = read_heads(model, keys=32, size=128)
    bias = model.settings.flag("attention_bias", False)
    windows = _read_windows(model, lambda index, bound: index >= bound)
    return _layers(model, heads, windows, read_dense_feed_forward(model.settings), bias=bias, is_qwen3=True)


def qwen2_moe(model: Model) -> Value:
    heads = read_heads(model, keys=16)
    bias = model.settings.flag("qkv_bias", True)
    windows = _read_windows(model, lambda index, bound: index % 2 == 0 and index < bound)
    feed_forward = read_feed_forward(model.settings, has_shared_expert=True)
    return _layers(model, heads, windows, feed_forward, bias=bias, is_qwen3=False)


def qwen3_moe(model: Model) -> Value:
    heads = read_heads(model, keys=4)
    bias = model.settings.flag("attention_bias", False)
    model.settings.expect(qkv_bias=bias, use_qk_norm=True, shared_expert_intermediate_size=0)
    feed_forward = read_feed_forward(model.settings, has_shared_expert=False)
    return _layers(model, heads, _read_windows(model, None), feed_forward, bias=bias, is_qwen3=True)


def _translate_qwen2(gguf: Translation) -> None:
    # q always has a bias, so only o's tells.
    gguf.config["attention_bias"] = "model.layers.0.self_attn.o_proj.bias" in gguf.tensors


def _translate_qwen2_moe(gguf: Translation) -> None:
    _translate_qwen2(gguf)
    gguf.move_experts(count="num_experts")
    gguf.move(shared_expert_intermediate_size="expert_shared_feed_forward_length")


def _translate_qwen3_moe(gguf: Translation) -> None:
    gguf.move_experts(count="num_experts")
    gguf.config["norm_topk_prob"] = True  # as llama.cpp always does


def _gguf(architecture: str, model_type: str, translate: Callable[[Translation], None] | None) -> GgufLayout:
    return GgufLayout(
        architecture=architecture, model_type=model_type, translate=translate, is_convertible=True
    )


FAMILIES = [
    Family(model_type="qwen2", architecture=qwen2, gguf=(_gguf("qwen2", "qwen2", _translate_qwen2),)),
    Family(model_type="qwen3", architecture=qwen3, gguf=(_gguf("qwen3", "qwen3", None),)),
    Family(
        model_type="qwen2_moe",
        architecture=qwen2_moe,
        defaults={
            "num_experts": 60,
            "num_experts_per_tok": 4,
            "moe_intermediate_size": 1408,
            "shared_expert_intermediate_size": 5632,
        },
        gguf=(_gguf("qwen2moe", "qwen2_moe", _translate_qwen2_moe),),
    ),
    Family(
        model_type="qwen3_moe",
        architecture=qwen3_moe,
        gguf=(_gguf("qwen3moe", "qwen3_moe", _translate_qwen3_moe),),
    ),
]
