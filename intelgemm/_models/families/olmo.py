"""OLMo 2: a norm after each block and none before, and q and k normed over all their heads."""

from collections.abc import Callable, Sequence
from functools import partial

from intelgemm._files.names import FULL, SLIDING
from intelgemm._graph.attention import Window, attend, read_heads, read_window, read_windows
from intelgemm._graph.model import Model
from intelgemm._graph.rotary import read_rotary
from intelgemm._graph.steps import linear, read_mlp
from intelgemm._graph.values import Value, read_norm, rope


def _layers(model: Model, windows: Sequence[Window], turns_for: Callable[[Window], Value]) -> Value:
    settings, root = model.settings, model.root
    heads, bias = read_heads(model), settings.flag("attention_bias", False)
    norm, mlp = read_norm(settings, epsilon=1e-5), read_mlp(settings)

    x = model.embed(root.model.embed_tokens)
    for layer, window in zip(model.layers, windows, strict=True):
        q, k, v = heads.project(x, layer.self_attn, bias)
        q = rope(norm(q.in_heads(1), layer.self_attn.q_norm).in_heads(heads.queries), turns_for(window))
        k = rope(norm(k.in_heads(1), layer.self_attn.k_norm).in_heads(heads.keys), turns_for(window))
        attended = linear(attend(q, k, v, window=window), layer.self_attn.o_proj, x.width, bias)
        x = x + norm(attended, layer.post_attention_layernorm)
        x = x + norm(mlp(x, layer.mlp), layer.post_feedforward_layernorm)
    return model.head(norm(x, root.model.norm), root.lm_head)


def olmo2(model: Model) -> Value:
    turns = read_rotary(model, read_heads(model).size, context=2048)
    return _layers(model, [None] * model.layer_count, lambda window: turns)


def olmo3(model: Model) -> Value:
    """OLMo 3: OLMo 2 with a window in most layers. Only the others scale their RoPE."""
    windows = read_windows(model, read_window(model.settings), lambda layer: (layer + 1) % 4 != 0)
    read = partial(read_rotary, model, read_heads(model).size, context=2048)
    full = read(base=5e5, layer_type=FULL)
    sliding = read(base=model.settings.number("rope_theta", 5e5), layer_type=SLIDING)
    return _layers(model, windows, lambda window: sliding if window else full)
