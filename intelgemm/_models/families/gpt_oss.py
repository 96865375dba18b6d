"""gpt-oss: attention with sinks, a window in every other layer, and experts with biases and clamped gates."""

from intelgemm._files.gguf_layout import GgufLayout
from intelgemm._files.gguf_settings import Translation
from intelgemm._files.stacks import Stacking
from intelgemm._graph.attention import attend, read_heads, read_window, read_windows
from intelgemm._graph.experts import (
    Mixture,
    mix_experts,
    read_expert_count,
)
from intelgemm._graph.model import Model
from intelgemm._graph.rotary import read_rotary
from intelgemm._graph.steps import linear
from intelgemm._graph.values import Value, read_norm, rope
from intelgemm._layers.fused import Clamped
from intelgemm._models.family import Family


def gpt_oss(model: Model) -> Value:
    settings = model.settings
    heads = read_heads(model, keys=8, size=64)
    bias = settings.flag("attention_bias", True)
    norm = read_norm(settings, epsilon=1e-5)
    rotary = read_rotary(model, heads.size, context=131072, base=150000.0)
    windows = read_windows(model, read_window(settings, default=128), lambda index: index % 2 == 0)
    mixture = Mixture(
        experts=read_expert_count(settings, "num_experts", 128),
        top_k=settings.size("num_experts_per_tok", 4),
        width=settings.size("intermediate_size"),
        activation=Clamped(settings.number("swiglu_alpha", 1.702), settings.number("swiglu_limit", 7)),
        bias=True,
    )
    settings.expect(hidden_act="silu", experts_per_token=mixture.top_k)
    settings.skip("initial_context_length")  # OpenAI's own name for original_max_position_embeddings

    x = model.embed(model.root.model.embed_tokens)
    for layer, window in zip(model.layers, windows, strict=True):
        q, k, v = heads.project(norm(x, layer.input_layernorm), layer.self_attn, bias)
        attended = attend(rope(q, rotary), rope(k, rotary), v, window=window, sinks=layer.self_attn.sinks)
        x = x + linear(attended, layer.self_attn.o_proj, x.width, bias)
        normed = norm(x, layer.post_attention_layernorm)
        x = x + mix_experts(normed, layer.mlp, mixture, router=layer.mlp.router)
    return model.head(norm(x, model.root.model.norm), model.root.lm_head)


def _translate(gguf: Translation) -> None:
    gguf.move_experts(width="intermediate_size")
    gguf.move(sliding_window="attention.sliding_window")
    # An empty scaling keeps the family's default from applying.
    scaling = gguf.config.setdefault("rope_scaling", {})
    if scaling:
        scaling["truncate"] = False


_GGUF = GgufLayout(
    architecture="gpt-oss",
    model_type="gpt_oss",
    layer_modules={"ffn_gate_inp": "mlp.router", "attn_sinks.weight": "self_attn.sinks"},
    translate=_translate,
)
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
FAMILIES = [
    Family(
        model_type="gpt_oss",
        architecture=gpt_oss,
        defaults={"rope_parameters": _YARN},
        gguf=(_GGUF,),
        stacking=Stacking(is_interleaved=True),
    )
]
