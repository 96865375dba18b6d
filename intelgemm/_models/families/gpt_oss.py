"""gpt-oss: attention with sinks, a window in every other layer, and experts with biases and clamped gates."""

from intelgemm._graph.attention import attend, read_heads, read_window, read_windows
from intelgemm._graph.experts import Mixture, Routing, mix_experts, read_counts
from intelgemm._graph.model import Model
from intelgemm._graph.rotary import read_rotary
from intelgemm._graph.steps import linear
from intelgemm._graph.values import Value, read_norm, rope
from intelgemm._layers.fused import Clamped

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def gpt_oss(model: Model) -> Value:
    settings, root = model.settings, model.root
    heads, bias = read_heads(model, keys=8, size=64), settings.flag("attention_bias", True)
    norm = read_norm(settings, epsilon=1e-5)
    settings.assume(rope_parameters=_YARN)
    turns = read_rotary(model, heads.size, context=131072, base=150000.0)
    windows = read_windows(model, read_window(settings, default=128), lambda index: index % 2 == 0)
    clamped = Clamped(settings.number("swiglu_alpha", 1.702), settings.number("swiglu_limit", 7))
    counts = read_counts(settings, "num_experts", 128, top_k=4)
    mixture = Mixture(*counts, settings.size("intermediate_size"), clamped, bias=True)
    settings.expect(hidden_act="silu", experts_per_token=mixture.top_k)
    settings.skip("initial_context_length")  # OpenAI's own name for original_max_position_embeddings

    x = model.embed(root.model.embed_tokens)
    for layer, window in zip(model.layers, windows, strict=True):
        q, k, v = heads.project(norm(x, layer.input_layernorm), layer.self_attn, bias)
        attended = attend(rope(q, turns), rope(k, turns), v, window=window, sinks=layer.self_attn.sinks)
        x = x + linear(attended, layer.self_attn.o_proj, x.width, bias)
        normed = norm(x, layer.post_attention_layernorm)
        x = x + mix_experts(normed, layer.mlp, mixture, Routing(layer.mlp.router))
    return model.head(norm(x, root.model.norm), root.lm_head)
