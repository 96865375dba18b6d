"""Qwen2 is Llama with biases on q, k and v. Qwen3 has a norm on each head of q and k instead."""

from collections.abc import Callable
from operator import ge

from intelgemm._decoder.attention import Heads, Window, attend, read_heads, read_window, read_windows
from intelgemm._decoder.experts import Mixture, mix_experts, read_counts
from intelgemm._decoder.model import Model
from intelgemm._decoder.rotary import read_rotary
from intelgemm._decoder.settings import Settings
from intelgemm._decoder.steps import ByLayer, linear, read_activation, read_mlp
from intelgemm._decoder.tensors import Module
from intelgemm._decoder.values import Value, read_norm, rope


def read_qwen_mixture(settings: Settings, has_shared: bool) -> ByLayer:
    """A layer's mixture or MLP. The result takes its input, its module and the layer's index."""
    settings.skip("intermediate_size")  # for where no layer is dense
    dense_layers, sparse_step = settings.items("mlp_only_layers"), settings.size("decoder_sparse_step", 1)
    counts = read_counts(settings, "num_experts", 128, top_k=8)
    mixture = Mixture(*counts, settings.size("moe_intermediate_size", 768), read_activation(settings))
    mixture.normalizes, mixture.weighs_shared = settings.flag("norm_topk_prob", False), has_shared
    mixture.shared_width = settings.size("shared_expert_intermediate_size") if has_shared else 0

    def feed_forward(x: Value, module: Module, index: int) -> Value:
        if index in dense_layers or (index + 1) % sparse_step:
            return read_mlp(settings)(x, module)
        return mix_experts(x, module, mixture)

    return feed_forward


def _layers(model: Model, version: int, heads: Heads, windows: list[Window], moe: ByLayer | None) -> Value:
    settings, root, is_qwen2 = model.settings, model.root, version == 2
    bias = (is_qwen2 and not moe) or settings.flag("qkv_bias" if is_qwen2 else "attention_bias", is_qwen2)
    norm, turns = read_norm(settings), read_rotary(model, heads.size, context=32768)

    x = model.embed(root.model.embed_tokens)
    for index, (layer, window) in enumerate(zip(model.layers, windows, strict=True)):
        q, k, v = heads.project(norm(x, layer.input_layernorm), layer.self_attn, bias)
        if not is_qwen2:
            q, k = norm(q, layer.self_attn.q_norm), norm(k, layer.self_attn.k_norm)
        attended = attend(rope(q, turns), rope(k, turns), v, window=window)
        x = x + linear(attended, layer.self_attn.o_proj, x.width, bias and not is_qwen2)
        normed = norm(x, layer.post_attention_layernorm)
        x = x + (moe(normed, layer.mlp, index) if moe else read_mlp(settings)(normed, layer.mlp))
    return model.head(norm(x, root.model.norm), root.lm_head)


def _read_windows(model: Model, slides: Callable[[int, int], bool]) -> list[Window]:
    """`slides` takes a layer's index and max_window_layers."""
    settings, bound = model.settings, model.settings.size("max_window_layers", 28, low=-1)
    settings.skip("sliding_window")  # an unused one may be saved as 0
    window = read_window(settings) if settings.flag("use_sliding_window", False) else None
    return read_windows(model, window, lambda index: slides(index, bound))


def qwen2(model: Model) -> Value:
    return _layers(model, 2, read_heads(model, keys=32), _read_windows(model, ge), None)


def qwen3(model: Model) -> Value:
    return _layers(model, 3, read_heads(model, keys=32, size=128), _read_windows(model, ge), None)


def qwen2_moe(model: Model) -> Value:
    """Its shared expert has a weight for each token."""
    model.settings.assume(num_experts=60, num_experts_per_tok=4)
    model.settings.assume(moe_intermediate_size=1408, shared_expert_intermediate_size=5632)
    windows = _read_windows(model, lambda index, bound: index % 2 == 0 and index < bound)
    return _layers(model, 2, read_heads(model, keys=16), windows, read_qwen_mixture(model.settings, True))


def qwen3_moe(model: Model) -> Value:
    bias, windows = model.settings.flag("attention_bias", False), _read_windows(model, lambda *_: True)
    model.settings.expect(qkv_bias=bias, use_qk_norm=True, shared_expert_intermediate_size=0)
    return _layers(model, 3, read_heads(model, keys=4), windows, read_qwen_mixture(model.settings, False))
