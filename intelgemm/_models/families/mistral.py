"""Mistral: Llama with a sliding window. Mixtral has a mixture of experts in each layer.

In Ministral 3 and Devstral 2, the queries grow with their position.
"""

from intelgemm._files.gguf_layout import GgufLayout
from intelgemm._files.gguf_settings import Translation
from intelgemm._graph.attention import attend, read_heads, read_window, read_windows
from intelgemm._graph.experts import (
    Mixture,
    mix_experts,
    mixture_module,
    read_expert_count,
)
from intelgemm._graph.model import Model
from intelgemm._graph.rotary import read_growing_queries, read_rotary
from intelgemm._graph.steps import Block, linear, read_activation, read_mlp
from intelgemm._graph.values import Value, read_norm, rope
from intelgemm._models.family import Family, Wrapper


def _layers(
    model: Model, feed_forward: Block, base: float, epsilon: float, queries_grow: bool = False
) -> Value:
    """`feed_forward` takes the whole layer. `base` and `epsilon` are defaults."""
    settings = model.settings
    heads = read_heads(model, keys=8)
    norm = read_norm(settings, epsilon)
    rotary = read_rotary(model, heads.size, context=131072, base=base)
    query_rotary = read_growing_queries(settings, rotary) if queries_grow else rotary
    windows = read_windows(model, read_window(settings))

    x = model.embed(model.root.model.embed_tokens)
    for layer, window in zip(model.layers, windows, strict=True):
        q, k, v = heads.project(norm(x, layer.input_layernorm), layer.self_attn)
        attended = attend(rope(q, query_rotary), rope(k, rotary), v, window=window)
        x = x + linear(attended, layer.self_attn.o_proj, x.width)
        x = x + feed_forward(norm(x, layer.post_attention_layernorm), layer)
    return model.head(norm(x, model.root.model.norm), model.root.lm_head)


def mistral(model: Model) -> Value:
    mlp = read_mlp(model.settings)
    return _layers(model, lambda x, layer: mlp(x, layer.mlp), base=1e4, epsilon=1e-6)


def ministral3(model: Model) -> Value:
    mlp = read_mlp(model.settings)
    return _layers(model, lambda x, layer: mlp(x, layer.mlp), base=1e6, epsilon=1e-5, queries_grow=True)


def mixtral(model: Model) -> Value:
    settings = model.settings
    mixture = Mixture(
        experts=read_expert_count(settings, "num_experts", 8),
        top_k=settings.size("num_experts_per_tok", 2),
        width=settings.size("intermediate_size"),
        activation=read_activation(settings),
    )
    return _layers(
        model, lambda x, layer: mix_experts(x, mixture_module(layer), mixture), base=1e6, epsilon=1e-5
    )


def translate_experts(gguf: Translation) -> None:
    """A file that has experts is a Mixtral."""
    if gguf.keys.get("expert_count"):
        gguf.config["model_type"] = "mixtral"
        gguf.move(num_local_experts="expert_count", num_experts_per_tok="expert_used_count")


def _translate(gguf: Translation) -> None:
    gguf.move_window()
    translate_experts(gguf)
    mscale = gguf.keys.pop("rope.scaling.yarn_log_multiplier", 0)
    if mscale:
        gguf.config["rope_scaling"] |= {"mscale": 1, "mscale_all_dim": mscale}
    growth = gguf.keys.pop("attention.temperature_scale", 0)
    if growth:
        gguf.config["model_type"] = "ministral3"
        gguf.config["rope_scaling"]["llama_4_scaling_beta"] = growth


_GGUF = GgufLayout(
    architecture="mistral3", model_type="mistral", translate=_translate, interleaves_heads=True
)
_MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}
FAMILIES = [
    Family(
        model_type="mistral",
        architecture=mistral,
        aliases=("ministral",),
        wrapper=Wrapper(model_type="mistral3"),
        gguf=(_GGUF,),
    ),
    Family(
        model_type="ministral3",
        architecture=ministral3,
        defaults={
            "head_dim": 128,
            "max_position_embeddings": 262144,
            "sliding_window": None,
            "rope_parameters": _MINISTRAL3_ROPE,
        },
    ),
    Family(model_type="mixtral", architecture=mixtral, defaults={"sliding_window": None}),
]
