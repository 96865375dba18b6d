"""Qwen3-Next: a gated delta rule in most layers, and attention with a gate in the others.

Qwen3.5 is the same, with other defaults, and with an MLP in each layer of its dense models.
"""

from intelgemm._files.gguf_layout import GgufLayout
from intelgemm._files.gguf_settings import Translation
from intelgemm._files.names import FULL, RECURRENT
from intelgemm._graph.attention import (
    attend,
    read_heads,
)
from intelgemm._graph.delta_rule import delta_rule, read_delta
from intelgemm._graph.model import Model
from intelgemm._graph.modules import Module
from intelgemm._graph.prediction import PredictionModules, after_the_last_layer, predict
from intelgemm._graph.rotary import read_rotary
from intelgemm._graph.steps import BlockByLayer, linear
from intelgemm._graph.values import Value, gate, read_norm, rope
from intelgemm._models.families import qwen
from intelgemm._models.family import Family, Prediction, Wrapper


def _read_layer(model: Model, feed_forward: BlockByLayer) -> BlockByLayer:
    settings = model.settings
    heads = read_heads(model, keys=2, size=256)
    bias = settings.flag("attention_bias", False)
    norm = read_norm(settings, offset=1)
    delta = read_delta(settings)
    rotary = read_rotary(model, heads.size, context=32768, share=0.25)
    period = settings.size("full_attention_interval", 4)
    kinds = [RECURRENT if (index + 1) % period else FULL for index in range(model.layer_count)]
    kinds = settings.per_layer("layer_types", [FULL, RECURRENT], kinds)
    settings.expect(attn_output_gate=True)

    def gated_attention(x: Value, module: Module) -> Value:
        def project(matrix: Module, count: int, size: int) -> Value:
            return linear(x, matrix, count * size, bias).in_heads(count)

        q, gates = project(module.q_proj, heads.queries, 2 * heads.size).split(heads.size)
        k = project(module.k_proj, heads.keys, heads.size)
        v = project(module.v_proj, heads.keys, heads.size)
        attended = attend(rope(norm(q, module.q_norm), rotary), rope(norm(k, module.k_norm), rotary), v)
        return linear(gate(attended, gates, "sigmoid"), module.o_proj, x.width, bias)

    def run_layer(x: Value, layer: Module, index: int) -> Value:
        normed = norm(x, layer.input_layernorm)
        is_prediction_layer = index == model.layer_count
        if is_prediction_layer or kinds[index] == FULL:
            x = x + gated_attention(normed, layer.self_attn)
        else:
            x = x + linear(delta_rule(normed, layer.linear_attn, delta), layer.linear_attn.out_proj, x.width)
        return x + feed_forward(norm(x, layer.post_attention_layernorm), layer.mlp, index)

    return run_layer


def _layers(model: Model, feed_forward: BlockByLayer) -> Value:
    model.settings.skip("mtp_num_hidden_layers", "mtp_use_dedicated_embeddings")
    model.skip_prediction_layers(default=0)
    run_layer = _read_layer(model, feed_forward)
    x = model.embed(model.root.model.embed_tokens)
    for index, layer in enumerate(model.layers):
        x = run_layer(x, layer, index)
    return model.head(read_norm(model.settings, offset=1)(x, model.root.model.norm), model.root.lm_head)


def with_experts(model: Model) -> Value:
    return _layers(model, qwen.read_feed_forward(model.settings, has_shared_expert=True))


def dense(model: Model) -> Value:
    return _layers(model, qwen.read_dense_feed_forward(model.settings))


def _prediction_modules(model: Model) -> PredictionModules:
    for mtp in (model.root.mtp, model.root["model.mtp"]):
        if "fc.weight" in mtp:
            return PredictionModules(
                embedding_norm=mtp.pre_fc_norm_embedding,
                hidden_norm=mtp.pre_fc_norm_hidden,
                projection=mtp.fc,
                layer=mtp.layers[0],
                last_norm=mtp.norm,
            )
    return after_the_last_layer(model)


def _prediction(model: Model, feed_forward: BlockByLayer) -> Value:
    run_layer = _read_layer(model, feed_forward)
    norm = read_norm(model.settings, offset=1)
    return predict(
        model, _prediction_modules(model), norm, lambda x, layer: run_layer(x, layer, model.layer_count)
    )


def prediction_with_experts(model: Model) -> Value:
    return _prediction(model, qwen.read_feed_forward(model.settings, has_shared_expert=True))


def dense_prediction(model: Model) -> Value:
    return _prediction(model, qwen.read_dense_feed_forward(model.settings))


def _translate(gguf: Translation) -> None:
    config = gguf.config
    gguf.move_experts()
    gguf.move(
        shared_expert_intermediate_size="expert_shared_feed_forward_length",
        rotary_dim="rope.dimension_count",
        linear_conv_kernel_dim="ssm.conv_kernel",
        linear_key_head_dim="ssm.state_size",
        linear_num_key_heads="ssm.group_count",
        linear_num_value_heads="ssm.time_step_rank",
        full_attention_interval="full_attention_interval",
    )
    gguf.move_layer_kinds("layer_types", "attention.recurrent_layers", if_false=FULL, if_true=RECURRENT)
    config["linear_value_head_dim"] = gguf.keys.pop("ssm.inner_size") // config["linear_num_value_heads"]
    config["gguf.heads_alternate"] = config["model_type"] != "qwen3_next"
    gguf.keys.pop("rope.dimension_sections", None)  # they tell an image's rows from its columns


def _gguf(architecture: str, model_type: str) -> GgufLayout:
    return GgufLayout(
        architecture=architecture,
        model_type=model_type,
        layer_modules={
            "attn_qkv": "linear_attn.in_proj_qkv",
            "attn_gate": "linear_attn.in_proj_z",
            "ssm_in": "linear_attn.in_proj_qkvz",
            "ssm_ba": "linear_attn.in_proj_ba",
            "ssm_beta": "linear_attn.in_proj_b",
            "ssm_alpha": "linear_attn.in_proj_a",
            "ssm_a": "linear_attn.decay_factors",
            "ssm_conv1d": "linear_attn.conv1d",
            "ssm_dt.bias": "linear_attn.dt_bias",
            "ssm_norm": "linear_attn.norm",
            "ssm_out": "linear_attn.out_proj",
        },
        translate=_translate,
        norms_plus_one=r"(?<!linear_attn\.)norm\.weight$",
    )


_MIXTURE_DEFAULTS = {
    "norm_topk_prob": True,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_MIXTURE_PREDICTION = Prediction(architecture=prediction_with_experts, modules=_prediction_modules)
FAMILIES = [
    Family(
        model_type="qwen3_next",
        architecture=with_experts,
        prediction=_MIXTURE_PREDICTION,
        defaults={**_MIXTURE_DEFAULTS, "num_experts": 512, "num_experts_per_tok": 10},
        gguf=(_gguf("qwen3next", "qwen3_next"),),
    ),
    Family(
        model_type="qwen3_5_text",
        architecture=dense,
        prediction=Prediction(architecture=dense_prediction, modules=_prediction_modules),
        defaults={"num_key_value_heads": 4},
        wrapper=Wrapper(model_type="qwen3_5"),
        gguf=(_gguf("qwen35", "qwen3_5_text"),),
    ),
    Family(
        model_type="qwen3_5_moe_text",
        architecture=with_experts,
        prediction=_MIXTURE_PREDICTION,
        defaults={**_MIXTURE_DEFAULTS, "num_experts": 256, "num_experts_per_tok": 8},
        wrapper=Wrapper(model_type="qwen3_5_moe"),
        gguf=(_gguf("qwen35moe", "qwen3_5_moe_text"),),
    ),
]
