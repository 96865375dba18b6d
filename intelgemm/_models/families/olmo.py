"""OLMo 2: a norm after each block and none before, and q and k normed over all their heads.

OLMo 3 has a window in most layers. Only the others scale their RoPE.
"""

from collections.abc import Sequence
from functools import partial

from intelgemm._files.gguf_layout import GgufLayout
from intelgemm._files.gguf_settings import Translation
from intelgemm._files.names import FULL, SLIDING
from intelgemm._graph.attention import (
    Window,
    attend,
    read_heads,
    read_window,
    read_windows,
)
from intelgemm._graph.model import Model
from intelgemm._graph.rotary import RopeTable, read_rotary
from intelgemm._graph.steps import linear, read_mlp
from intelgemm._graph.values import Value, read_norm, rope
from intelgemm._models.family import Family


def _layers(model: Model, windows: Sequence[Window], full: RopeTable, sliding: RopeTable) -> Value:
    settings = model.settings
    heads = read_heads(model)
    bias = settings.flag("attention_bias", False)
    norm = read_norm(settings, epsilon=1e-5)
    mlp = read_mlp(settings)

    x = model.embed(model.root.model.embed_tokens)
    for layer, window in zip(model.layers, windows, strict=True):
        rotary = sliding if window else full
        q, k, v = heads.project(x, layer.self_attn, bias)
        q = rope(norm(q.in_heads(1), layer.self_attn.q_norm).in_heads(heads.queries), rotary)
        k = rope(norm(k.in_heads(1), layer.self_attn.k_norm).in_heads(heads.keys), rotary)
        attended = linear(attend(q, k, v, window=window), layer.self_attn.o_proj, x.width, bias)
        x = x + norm(attended, layer.post_attention_layernorm)
        x = x + norm(mlp(x, layer.mlp), layer.post_feedforward_layernorm)
    return model.head(norm(x, model.root.model.norm), model.root.lm_head)


def olmo2(model: Model) -> Value:
    rotary = read_rotary(model, read_heads(model).size, context=2048)
    return _layers(model, [None] * model.layer_count, full=rotary, sliding=rotary)


def olmo3(model: Model) -> Value:
    windows = read_windows(model, read_window(model.settings), lambda index: (index + 1) % 4 != 0)
    read_table = partial(read_rotary, model, read_heads(model).size, context=2048)
    full = read_table(base=5e5, layer_type=FULL)
    sliding = read_table(base=model.settings.number("rope_theta", 5e5), layer_type=SLIDING)
    return _layers(model, windows, full, sliding)


def _translate(gguf: Translation) -> None:
    """llama.cpp calls OLMo 3 `olmo2` too."""
    config = gguf.config
    if not gguf.keys.get("attention.sliding_window"):
        return
    config["model_type"] = "olmo3"
    if "rope_scaling" in config:  # its converter stores YaRN's whole factor under this name
        config["rope_scaling"]["attention_factor"] = gguf.keys.pop("rope.scaling.attn_factor", None)
    gguf.move_sliding_layers(default_base=config["rope_theta"])


_GGUF = GgufLayout(architecture="olmo2", model_type="olmo2", translate=_translate)
FAMILIES = [
    Family(model_type="olmo2", architecture=olmo2, gguf=(_GGUF,)),
    Family(model_type="olmo3", architecture=olmo3),
]
