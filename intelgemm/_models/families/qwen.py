"""Qwen2 is Llama with biases on q, k and v. Qwen3 has a norm on each head of q and k instead."""

from collections.abc import Callable
from operator import ge

from intelgemm._graph.attention import Heads, Window, attend, read_heads, read_window, read_windows
from intelgemm._graph.experts import Mixture, read_counts, read_mlp_or_mixture
from intelgemm._graph.model import Model
from intelgemm._graph.rotary import read_rotary
from intelgemm._graph.settings import Settings
from intelgemm._graph.steps import ByLayer, linear, read_activation, read_mlp
from intelgemm._graph.values import Value, read_norm, rope


def read_qwen_mixture(settings: Settings, has_shared: bool) -> ByLayer:
    dense, step = settings.items("mlp_only_layers"), settings.size("decoder_sparse_step", 1)
    mixture = Mixture(
        *read_counts(settings, "num_experts", 128, top_k=8),
        width=settings.size("moe_intermediate_size", 768),
        activation=read_activation(settings),
        normalizes=settings.flag("norm_topk_prob", False),
        shared_width=settings.size("shared_expert_intermediate_size") if has_shared else 0,
        weighs_shared=has_shared,
    )
    return read_mlp_or_mixture(settings, mixture, lambda index: index in dense or (index + 1) % step > 0)


def _layers(
    model: Model, heads: Heads, windows: list[Window], moe: ByLayer | None, *, bias: bool, is_qwen3: bool
) -> Value:
    """`bias` is that of q, k and v, and in Qwen3 also that of o."""
    settings, root = model.settings, model.root
    norm, turns = read_norm(settings), read_rotary(model, heads.size, context=32768)

    x = model.embed(root.model.embed_tokens)
    for index, (layer, window) in enumerate(zip(model.layers, windows, strict=True)):
        q, k, v = heads.project(norm(x, layer.input_layernorm), layer.self_attn, bias)
        if is_qwen3:
            q, k = norm(q, layer.self_attn.q_norm), norm(k, layer.self_attn.k_norm)
        attended = attend(rope(q, turns), rope(k, turns), v, window=window)
        x = x + linear(attended, layer.self_attn.o_proj, x.width, bias and is_qwen3)
        normed = norm(x, layer.post_attention_layernorm)
        x = x + (moe(normed, layer.mlp, index) if moe else read_mlp(settings)(normed, layer.mlp))
    return model.head(norm(x, root.model.norm), root.lm_head)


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
    heads, windows = read_heads(model, keys=32), _read_windows(model, ge)
    return _layers(model, heads, windows, None, bias=True, is_qwen3=False)


def qwen3(model: Model) -> Value:
    heads, bias = read_heads(model, keys=32, size=128), model.settings.flag("attention_bias", False)
    return _layers(model, heads, _read_windows(model, ge), None, bias=bias, is_qwen3=True)


def qwen2_moe(model: Model) -> Value:
    """Its shared expert has a weight for each token."""
    model.settings.assume(num_experts=60, num_experts_per_tok=4)
    model.settings.assume(moe_intermediate_size=1408, shared_expert_intermediate_size=5632)
    windows = _read_windows(model, lambda index, bound: index % 2 == 0 and index < bound)
    moe, bias = read_qwen_mixture(model.settings, has_shared=True), model.settings.flag("qkv_bias", True)
    return _layers(model, read_heads(model, keys=16), windows, moe, bias=bias, is_qwen3=False)


def qwen3_moe(model: Model) -> Value:
    heads, bias = read_heads(model, keys=4), model.settings.flag("attention_bias", False)
    model.settings.expect(qkv_bias=bias, use_qk_norm=True, shared_expert_intermediate_size=0)
    moe = read_qwen_mixture(model.settings, has_shared=False)
    return _layers(model, heads, _read_windows(model, None), moe, bias=bias, is_qwen3=True)
