"""Mistral: Llama with a sliding window."""

from intelgemm._graph.attention import attend, read_heads, read_window, read_windows
from intelgemm._graph.experts import Mixture, experts_of, mix_experts, read_counts
from intelgemm._graph.model import Model
from intelgemm._graph.rotary import read_rotary
from intelgemm._graph.steps import Mlps, linear, read_activation, read_mlp
from intelgemm._graph.values import Value, read_norm, rope


def _layers(model: Model, feed_forward: Mlps, base: float, epsilon: float) -> Value:
    """`feed_forward` takes the whole layer."""
    settings, root = model.settings, model.root
    heads, norm = read_heads(model, keys=8), read_norm(settings, epsilon)
    turns = read_rotary(model, heads.size, context=131072, base=base)

    x = model.embed(root.model.embed_tokens)
    for layer, window in zip(model.layers, read_windows(model, read_window(settings)), strict=True):
        q, k, v = heads.project(norm(x, layer.input_layernorm), layer.self_attn)
        attended = attend(rope(q, turns), rope(k, turns), v, window=window)
        x = x + linear(attended, layer.self_attn.o_proj, x.width)
        x = x + feed_forward(norm(x, layer.post_attention_layernorm), layer)
    return model.head(norm(x, root.model.norm), root.lm_head)


def mistral(model: Model) -> Value:
    mlp = read_mlp(model.settings)
    return _layers(model, lambda x, layer: mlp(x, layer.mlp), base=1e4, epsilon=1e-6)


def mixtral(model: Model) -> Value:
    """Mistral with a mixture of experts in each layer."""
    settings = model.settings
    settings.assume(sliding_window=None)
    counts = read_counts(settings, "num_experts", 8, top_k=2)
    mixture = Mixture(*counts, settings.size("intermediate_size"), read_activation(settings))
    return _layers(model, lambda x, layer: mix_experts(x, experts_of(layer), mixture), base=1e6, epsilon=1e-5)
