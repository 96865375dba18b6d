"""DeepSeek-V3 and R1: latent attention, and after the first layers a mixture with a shared expert.

In V3.2 each token sees only the positions that an indexer selects. Kimi K2 is V3 under another name.
"""

from collections.abc import Sequence

from intelgemm._files.gguf_layout import GgufLayout
from intelgemm._files.gguf_settings import Translation
from intelgemm._graph.experts import Mixture, read_expert_count, read_mlp_or_mixture
from intelgemm._graph.indexer import Indexer
from intelgemm._graph.latent import latent_attention, read_latent
from intelgemm._graph.model import Model
from intelgemm._graph.modules import Module
from intelgemm._graph.prediction import after_the_last_layer, predict
from intelgemm._graph.rotary import read_rotary
from intelgemm._graph.steps import BlockByLayer, linear, read_activation
from intelgemm._graph.values import ModelNorm, Value, read_norm
from intelgemm._models.family import Family, Prediction, Wrapper

GGUF_SIGMOID = 2  # a value of `expert_gating_func`
GGUF_MODULES = {
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
    "attn_k_b": "self_attn.k_b_proj",
    "attn_v_b": "self_attn.v_b_proj",
    "indexer.attn_q_b": "self_attn.indexer.wq_b",
    "indexer.attn_k": "self_attn.indexer.wk",
    "indexer.k_norm": "self_attn.indexer.k_norm",
    "indexer.proj": "self_attn.indexer.weights_proj",
    "ffn_gate_shexp": "mlp.shared_experts.gate_proj",
    "ffn_up_shexp": "mlp.shared_experts.up_proj",
    "ffn_down_shexp": "mlp.shared_experts.down_proj",
}


def read_feed_forward(model: Model) -> BlockByLayer:
    settings = model.settings
    settings.choice("scoring_func", ["sigmoid"], "sigmoid")
    settings.choice("topk_method", ["noaux_tc"], "noaux_tc")
    settings.size("moe_layer_freq", 1, high=1)
    first_sparse = settings.size("first_k_dense_replace", 3, low=0)
    kinds = ["dense" if index < first_sparse else "sparse" for index in range(model.layer_count)]
    kinds = settings.per_layer("mlp_layer_types", ["dense", "sparse"], kinds)
    width = settings.size("moe_intermediate_size", 2048)
    mixture = Mixture(
        experts=read_expert_count(settings, "n_routed_experts", 256),
        top_k=settings.size("num_experts_per_tok", 8),
        width=width,
        activation=read_activation(settings),
        normalizes=settings.flag("norm_topk_prob", True),
        is_sigmoid=True,
        expert_groups=settings.size("n_group", 8),
        kept_groups=settings.size("topk_group", 4),
        scale=settings.number("routed_scaling_factor", 2.5),
        shared_width=width * settings.size("n_shared_experts", 1, low=0),
    )
    dense_layers = {index for index, kind in enumerate(kinds) if kind == "dense"}
    return read_mlp_or_mixture(settings, mixture, is_dense=dense_layers.__contains__)


def _read_layer(
    model: Model, has_indexer: Sequence[bool], is_index_interleaved: bool = False
) -> BlockByLayer:
    """A layer with no indexer of its own takes the selection of the one before, if that has any."""
    settings = model.settings
    latent = read_latent(settings)
    feed_forward = read_feed_forward(model)
    norm = read_norm(settings)
    rotary = read_rotary(model, latent.rotary_size, context=4096)
    indexer = None

    def run_layer(x: Value, layer: Module, index: int) -> Value:
        nonlocal indexer
        normed = norm(x, layer.input_layernorm)
        if has_indexer[index]:
            indexer = Indexer(settings, normed, layer.self_attn.indexer, rotary, is_index_interleaved)
        elif indexer:
            model.skipped.append(layer.self_attn.indexer)  # some files keep a copy in each layer
        attended = latent_attention(normed, layer.self_attn, latent, rotary, indexer)
        x = x + linear(attended, layer.self_attn.o_proj, x.width, latent.bias)
        return x + feed_forward(norm(x, layer.post_attention_layernorm), layer.mlp, index)

    return run_layer


def logits_from(model: Model, run_layer: BlockByLayer, norm: ModelNorm) -> Value:
    model.skip_prediction_layers()
    x = model.embed(model.root.model.embed_tokens)
    for index, layer in enumerate(model.layers):
        x = run_layer(x, layer, index)
    return model.head(norm(x, model.root.model.norm), model.root.lm_head)


def guess_from(model: Model, run_layer: BlockByLayer, norm: ModelNorm) -> Value:
    """The logits of the prediction layer, which counts as one more layer."""
    return predict(
        model, after_the_last_layer(model), norm, lambda x, layer: run_layer(x, layer, model.layer_count)
    )


def deepseek_v3(model: Model) -> Value:
    return logits_from(model, _read_layer(model, [False] * model.layer_count), read_norm(model.settings))


def v3_prediction(model: Model) -> Value:
    return guess_from(model, _read_layer(model, [False] * (model.layer_count + 1)), read_norm(model.settings))


def sparse_layers(model: Model, has_indexer: Sequence[bool], is_index_interleaved: bool = False) -> Value:
    kinds = ["indexed_attention", "deepseek_sparse_attention"]
    model.settings.per_layer("layer_types", kinds, kinds[:1] * model.layer_count)
    return logits_from(
        model, _read_layer(model, has_indexer, is_index_interleaved), read_norm(model.settings)
    )


def deepseek_v32(model: Model) -> Value:
    return sparse_layers(model, has_indexer=[True] * model.layer_count)


def sparse_prediction(model: Model, is_index_interleaved: bool = False) -> Value:
    """It has an indexer of its own, which selects anew for each guess."""
    run_layer = _read_layer(model, [True] * (model.layer_count + 1), is_index_interleaved)
    return guess_from(model, run_layer, read_norm(model.settings))


def translate_mixture(gguf: Translation) -> None:
    gguf.move_experts()
    gguf.drop("expert_gating_func", GGUF_SIGMOID)  # in a file without it, the router's bias tells
    gguf.config |= {"first_k_dense_replace": 0, "routed_scaling_factor": 1, "norm_topk_prob": False}
    gguf.config |= {"n_group": 1, "topk_group": 1}  # those were llama.cpp's defaults
    gguf.move(
        first_k_dense_replace="leading_dense_block_count",
        n_shared_experts="expert_shared_count",
        routed_scaling_factor="expert_weights_scale",
        norm_topk_prob="expert_weights_norm",
        n_group="expert_group_count",
        topk_group="expert_group_used_count",
    )


def _translate_latent(gguf: Translation) -> None:
    config, keys = gguf.config, gguf.keys
    config["q_lora_rank"] = keys.pop("attention.q_lora_rank", None)
    gguf.move(kv_lora_rank="attention.kv_lora_rank")
    config["qk_rope_head_dim"] = keys.pop("rope.dimension_count")
    # Newer files describe the latent as one head, and have further keys for the real ones.
    key_size = keys.pop("attention.key_length_mla", config.pop("head_dim"))
    config["qk_nope_head_dim"] = key_size - config["qk_rope_head_dim"]
    config["v_head_dim"] = keys.pop("attention.value_length_mla", keys.pop("attention.value_length"))
    del config["num_key_value_heads"]
    log_multiplier = keys.pop("rope.scaling.yarn_log_multiplier", 0)
    if log_multiplier:
        mscale = round(10 * log_multiplier, 5)
        config["rope_scaling"] |= {"mscale": mscale, "mscale_all_dim": mscale}


def translate(gguf: Translation) -> None:
    is_r1_sized = gguf.layer_count == 61 and gguf.keys.get("expert_count") == 256
    if is_r1_sized:  # its first files are older than llama.cpp's keys for groups of experts
        gguf.keys.setdefault("expert_group_count", 8)
        gguf.keys.setdefault("expert_group_used_count", 4)
    translate_mixture(gguf)
    _translate_latent(gguf)
    gguf.move(
        index_n_heads="attention.indexer.head_count",
        index_head_dim="attention.indexer.key_length",
        index_topk="attention.indexer.top_k",
    )


def _gguf(architecture: str, model_type: str) -> GgufLayout:
    return GgufLayout(
        architecture=architecture, model_type=model_type, layer_modules=GGUF_MODULES, translate=translate
    )


FAMILIES = [
    Family(
        model_type="deepseek_v3",
        architecture=deepseek_v3,
        prediction=Prediction(architecture=v3_prediction),
        aliases=("kimi_k2",),
        wrapper=Wrapper(model_type="kimi_k25"),
        gguf=(_gguf("deepseek2", "deepseek_v3"),),
        layer_lists=("layers", "blocks"),  # transformers saves Kimi K2.5 with the second
    ),
    Family(
        model_type="deepseek_v32",
        architecture=deepseek_v32,
        prediction=Prediction(architecture=sparse_prediction),
        defaults={"max_position_embeddings": 163840},
        gguf=(_gguf("deepseek32", "deepseek_v32"),),
    ),
]
