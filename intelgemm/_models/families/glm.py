"""GLM-4.5 to 4.7 are DeepSeek-V3's mixture with ordinary attention, and RoPE on half of each head.

GLM-4.7-Flash is DeepSeek-V3 with other defaults. GLM-5 is V3.2 in which some layers have no indexer.
"""

from functools import partial

from intelgemm._files.gguf_layout import GgufLayout
from intelgemm._files.gguf_settings import Translation
from intelgemm._graph.attention import attend, read_heads
from intelgemm._graph.model import Model
from intelgemm._graph.modules import Module
from intelgemm._graph.rotary import read_rotary
from intelgemm._graph.steps import BlockByLayer, linear
from intelgemm._graph.values import ModelNorm, Value, read_norm, rope
from intelgemm._models.families import deepseek
from intelgemm._models.family import Family, Prediction

# The values of `indexer_types`.
_OWN_INDEXER = "full"
_SHARED_INDEXER = "shared"


def _read_norm(model: Model) -> ModelNorm:
    return read_norm(model.settings, epsilon=1e-5)


def _read_glm4_layer(model: Model) -> BlockByLayer:
    settings = model.settings
    heads = read_heads(model, keys=8)
    bias = settings.flag("attention_bias", False)
    norm = _read_norm(model)
    norms_heads = settings.flag("use_qk_norm", False)
    rotary = read_rotary(model, heads.size, context=131072, share=0.5)
    feed_forward = deepseek.read_feed_forward(model)

    def run_layer(x: Value, layer: Module, index: int) -> Value:
        q, k, v = heads.project(norm(x, layer.input_layernorm), layer.self_attn, bias)
        if norms_heads:
            q = norm(q, layer.self_attn.q_norm)
            k = norm(k, layer.self_attn.k_norm)
        x = x + linear(attend(rope(q, rotary), rope(k, rotary), v), layer.self_attn.o_proj, x.width)
        return x + feed_forward(norm(x, layer.post_attention_layernorm), layer.mlp, index)

    return run_layer


def glm4_moe(model: Model) -> Value:
    return deepseek.logits_from(model, _read_glm4_layer(model), _read_norm(model))


def glm4_prediction(model: Model) -> Value:
    return deepseek.guess_from(model, _read_glm4_layer(model), _read_norm(model))


def _read_indexer_types(model: Model) -> list[str]:
    """Three settings can say them, and each wins over the one before."""
    settings = model.settings
    options = [_OWN_INDEXER, _SHARED_INDEXER]
    period = settings.size("index_topk_freq", 1)
    offset = settings.size("index_skip_topk_offset", 2, low=0)
    phases = [max(index - offset + 1, 0) % period for index in range(model.layer_count)]
    kinds = [_SHARED_INDEXER if phase else _OWN_INDEXER for phase in phases]

    pattern = settings.values.get("index_topk_pattern")
    if isinstance(pattern, str):
        words = {"F": _OWN_INDEXER, "S": _SHARED_INDEXER}
        settings.replace("index_topk_pattern", [words.get(letter, letter) for letter in pattern])
    kinds = settings.per_layer("index_topk_pattern", options, kinds)

    kinds = settings.per_layer("indexer_types", options, kinds)
    if kinds[0] != _OWN_INDEXER:
        raise settings.error("the first layer needs an indexer of its own, and indexer_types says `shared`")
    return kinds


def glm_moe_dsa(model: Model) -> Value:
    settings = model.settings
    settings.expect(indexer_rope_interleave=True)
    settings.skip("index_share_for_mtp_iteration")
    settings.replace("head_dim", None)  # transformers overwrites it
    has_indexer = [kind == _OWN_INDEXER for kind in _read_indexer_types(model)]
    return deepseek.sparse_layers(model, has_indexer, is_index_interleaved=True)


def _translate_glm4(gguf: Translation) -> None:
    deepseek.translate_mixture(gguf)
    gguf.move(rotary_dim="rope.dimension_count")
    gguf.config["use_qk_norm"] = gguf.has("self_attn.q_norm.weight")


def _translate_glm5(gguf: Translation) -> None:
    deepseek.translate(gguf)
    gguf.move_layer_kinds(
        "indexer_types", "attention.indexer.types", if_false=_SHARED_INDEXER, if_true=_OWN_INDEXER
    )
    if "indexer_types" not in gguf.config and gguf.config["max_position_embeddings"] >= 1 << 20:
        # The first files of GLM-5.2 lack the key. Its first three layers select, and then every fourth.
        gguf.config |= {"index_topk_freq": 4, "index_skip_topk_offset": 3}


_GLM4_GGUF = GgufLayout(
    architecture="glm4moe",
    model_type="glm4_moe",
    layer_modules=deepseek.GGUF_MODULES,
    translate=_translate_glm4,
)
_GLM5_GGUF = GgufLayout(
    architecture="glm-dsa",
    model_type="glm_moe_dsa",
    layer_modules=deepseek.GGUF_MODULES,
    translate=_translate_glm5,
)
_LATENT_DEFAULTS = {
    "n_group": 1,
    "topk_group": 1,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 202752,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
}
FAMILIES = [
    Family(
        model_type="glm4_moe",
        architecture=glm4_moe,
        prediction=Prediction(architecture=glm4_prediction),
        defaults={
            "n_routed_experts": 128,
            "moe_intermediate_size": 1408,
            "first_k_dense_replace": 1,
            "n_group": 1,
            "topk_group": 1,
            "routed_scaling_factor": 1.0,
        },
        gguf=(_GLM4_GGUF,),
    ),
    Family(
        model_type="glm4_moe_lite",
        architecture=deepseek.deepseek_v3,
        prediction=Prediction(architecture=deepseek.v3_prediction),
        defaults={
            **_LATENT_DEFAULTS,
            "q_lora_rank": 768,
            "first_k_dense_replace": 1,
            "routed_scaling_factor": 1.8,
            "n_routed_experts": 64,
            "num_experts_per_tok": 4,
            "moe_intermediate_size": 1536,
        },
    ),
    Family(
        model_type="glm_moe_dsa",
        architecture=glm_moe_dsa,
        prediction=Prediction(architecture=partial(deepseek.sparse_prediction, is_index_interleaved=True)),
        defaults={**_LATENT_DEFAULTS, "q_lora_rank": 2048, "index_n_heads": 32},
        gguf=(_GLM5_GGUF,),
    ),
]
