"""Granite: Llama with factors for the embedding, the scores, each block's result and the logits."""

from intelgemm._files.names import FULL, RECURRENT
from intelgemm._graph.attention import attend, read_heads, read_windows
from intelgemm._graph.model import Model
from intelgemm._graph.rotary import read_rotary
from intelgemm._graph.steps import Mlps, linear, read_mlp
from intelgemm._graph.values import Value, read_norm, rope


def _layers(model: Model, mlp: Mlps, has_rope: bool) -> Value:
    """`mlp` takes the whole layer."""
    settings, root = model.settings, model.root
    heads, bias, norm = read_heads(model), settings.flag("attention_bias", False), read_norm(settings)
    scale, residual = settings.number("attention_multiplier", 1), settings.number("residual_multiplier", 1)
    turns = read_rotary(model, heads.size, context=2048)

    x = model.embed(root.model.embed_tokens) * settings.number("embedding_multiplier", 1)
    for layer in model.layers:
        q, k, v = heads.project(norm(x, layer.input_layernorm), layer.self_attn, bias)
        if has_rope:
            q, k = rope(q, turns), rope(k, turns)
        x = x + linear(attend(q, k, v, scale=scale), layer.self_attn.o_proj, x.width, bias) * residual
        x = x + mlp(norm(x, layer.post_attention_layernorm), layer) * residual
    return model.head(norm(x, root.model.norm), root.lm_head) * (1 / settings.number("logits_scaling", 1))


def granite(model: Model) -> Value:
    mlp = read_mlp(model.settings, bias=model.settings.flag("mlp_bias", False))
    read_windows(model, None)  # a file may say that no layer has one
    return _layers(model, lambda x, layer: mlp(x, layer.mlp), has_rope=True)


def granitemoehybrid(model: Model) -> Value:
    """Granite 4, where every layer is attention and there are no experts."""
    settings = model.settings
    if {"mamba", RECURRENT} & set(map(str, settings.items("layer_types") or ["mamba"])):
        raise settings.error("it has Mamba layers, which the decoder does not run")
    settings.per_layer("layer_types", ["attention", FULL], ["attention"] * model.layer_count)
    settings.size("num_local_experts", 8, low=0, high=0)
    settings.skip("num_experts_per_tok", "intermediate_size", "time_step_limit")
    settings.skip(*(name for name in settings.values if name.startswith("mamba_")))
    settings.expect(normalization_function="rmsnorm")
    settings.assume(shared_intermediate_size=1024)
    parts = "input_linear", "input_linear", "output_linear"
    mlp = read_mlp(settings, width="shared_intermediate_size", parts=parts)
    has_rope = settings.choice("position_embedding_type", ["rope", "nope"], "nope") == "rope"
    return _layers(model, lambda x, layer: mlp(x, layer.shared_mlp), has_rope)
