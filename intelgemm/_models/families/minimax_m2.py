"""MiniMax-M2: q and k normed over all their heads, RoPE on a part of each, and a sigmoid router."""

from intelgemm._files.gguf_layout import GgufLayout
from intelgemm._files.gguf_settings import Translation
from intelgemm._graph.attention import attend, read_heads
from intelgemm._graph.experts import (
    Mixture,
    mix_experts,
    mixture_module,
    read_expert_count,
)
from intelgemm._graph.model import Model
from intelgemm._graph.rotary import read_rotary
from intelgemm._graph.steps import linear, read_activation
from intelgemm._graph.values import Value, read_norm, rope
from intelgemm._models.families.deepseek import GGUF_SIGMOID
from intelgemm._models.family import Family


def _accept_published_settings(model: Model) -> None:
    settings = model.settings
    settings.expect(
        attn_type_list=[1] * model.layer_count,
        scoring_func="sigmoid",
        use_routing_bias=True,
        use_qk_norm=True,
        qk_norm_type="per_layer",
        shared_intermediate_size=0,
        layernorm_full_attention_beta=1,
        layernorm_linear_attention_beta=1,
        layernorm_mlp_beta=1,
    )
    # These describe parts that its checkpoints do not have.
    settings.skip("use_mtp", "num_mtp_modules", "mtp_transformer_layers")
    settings.skip("mlp_intermediate_size", "shared_moe_mode")


def minimax_m2(model: Model) -> Value:
    settings = model.settings
    heads = read_heads(model, keys=8, size=128)
    norm = read_norm(settings)
    rotary = read_rotary(model, heads.size, context=196608, base=5e6, share=1.0)
    mixture = Mixture(
        experts=read_expert_count(settings, "num_experts", 256),
        top_k=settings.size("num_experts_per_tok", 8),
        width=settings.size("intermediate_size"),
        activation=read_activation(settings),
        is_sigmoid=True,
    )
    _accept_published_settings(model)

    x = model.embed(model.root.model.embed_tokens)
    for layer in model.layers:
        q, k, v = heads.project(norm(x, layer.input_layernorm), layer.self_attn)
        q = norm(q.in_heads(1), layer.self_attn.q_norm).in_heads(heads.queries)
        k = norm(k.in_heads(1), layer.self_attn.k_norm).in_heads(heads.keys)
        x = x + linear(attend(rope(q, rotary), rope(k, rotary), v), layer.self_attn.o_proj, x.width)
        x = x + mix_experts(norm(x, layer.post_attention_layernorm), mixture_module(layer), mixture)
    return model.head(norm(x, model.root.model.norm), model.root.lm_head)


def _translate(gguf: Translation) -> None:
    gguf.move_experts(width="intermediate_size")
    gguf.move(rotary_dim="rope.dimension_count")
    gguf.drop("expert_gating_func", GGUF_SIGMOID)


_GGUF = GgufLayout(architecture="minimax-m2", model_type="minimax_m2", translate=_translate)
FAMILIES = [Family(model_type="minimax_m2", architecture=minimax_m2, gguf=(_GGUF,))]
