"""Granite: Llama with factors for the embedding, the scores, each block's result and the logits."""

from intelgemm._files.gguf_layout import GgufLayout
from intelgemm._files.gguf_settings import Translation
from intelgemm._files.names import FULL, RECURRENT
from intelgemm._graph.attention import (
    attend,
    read_heads,
    read_windows,
)
from intelgemm._graph.model import Model
from intelgemm._graph.rotary import read_rotary
from intelgemm._graph.steps import Block, linear, read_mlp
from intelgemm._graph.values import Value, read_norm, rope
from intelgemm._models.family import Family


def layers(model: Model, feed_forward: Block, has_rope: bool = True) -> Value:
    """`feed_forward` takes the whole layer."""
    settings = model.settings
    heads = read_heads(model)
    bias = settings.flag("attention_bias", False)
    norm = read_norm(settings)
    scale = settings.number("attention_multiplier", 1)
    residual = settings.number("residual_multiplier", 1)
    rotary = read_rotary(model, heads.size, context=2048)

    x = model.embed(model.root.model.embed_tokens) * settings.number("embedding_multiplier", 1)
    for layer in model.layers:
        q, k, v = heads.project(norm(x, layer.input_layernorm), layer.self_attn, bias)
        if has_rope:
            q = rope(q, rotary)
            k = rope(k, rotary)
        x = x + linear(attend(q, k, v, scale=scale), layer.self_attn.o_proj, x.width, bias) * residual
        x = x + feed_forward(norm(x, layer.post_attention_layernorm), layer) * residual
    logits = model.head(norm(x, model.root.model.norm), model.root.lm_head)
    return logits * (1 / settings.number("logits_scaling", 1))


def granite(model: Model) -> Value:
    mlp = read_mlp(model.settings, bias=model.settings.flag("mlp_bias", False))
    read_windows(model, None)  # a file may say that no layer has one
    return layers(model, lambda x, layer: mlp(x, layer.mlp))


def granitemoehybrid(model: Model) -> Value:
    """Granite 4, where every layer is attention and there are no experts."""
    settings = model.settings
    kinds = settings.items("layer_types") or ["mamba"]
    if any(kind in ("mamba", RECURRENT) for kind in kinds):
        raise settings.error("it has Mamba layers, which the decoder does not run")
    settings.per_layer("layer_types", ["attention", FULL], ["attention"] * model.layer_count)
    settings.size("num_local_experts", 8, low=0, high=0)
    settings.skip("num_experts_per_tok", "intermediate_size", "time_step_limit")
    settings.skip(*(name for name in settings.values if name.startswith("mamba_")))
    settings.expect(normalization_function="rmsnorm")
    parts = "input_linear", "input_linear", "output_linear"
    mlp = read_mlp(settings, width="shared_intermediate_size", parts=parts)
    has_rope = settings.choice("position_embedding_type", ["rope", "nope"], "nope") == "rope"
    return layers(model, lambda x, layer: mlp(x, layer.shared_mlp), has_rope)


def translate_factors(gguf: Translation) -> None:
    gguf.config["attention_multiplier"] = gguf.config["head_dim"] ** -0.5  # llama.cpp's default
    gguf.move(
        attention_multiplier="attention.scale",
        embedding_multiplier="embedding_scale",
        residual_multiplier="residual_scale",
        logits_scaling="logit_scale",
    )
    gguf.drop("rope.scaling.finetuned", True)  # here, False would mean that it has no RoPE


def _translate(gguf: Translation) -> None:
    translate_factors(gguf)
    gguf.move(intermediate_size="expert_shared_feed_forward_length")
    # Granite 4 keeps the sizes of Mamba layers that it does not have.
    for key in [key for key in gguf.keys if key.startswith("ssm.")]:
        del gguf.keys[key]


_GGUF = GgufLayout(
    architecture="granite",
    model_type="granite",
    translate=_translate,
    has_usual_rope_keys=False,
    interleaves_heads=True,
)
FAMILIES = [
    Family(model_type="granite", architecture=granite, gguf=(_GGUF,)),
    Family(
        model_type="granitemoehybrid",
        architecture=granitemoehybrid,
        defaults={"shared_intermediate_size": 1024},
    ),
]
