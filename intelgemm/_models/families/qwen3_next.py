"""Qwen3-Next: a gated delta rule in most layers, and attention with a gate in the others."""

from intelgemm._files.names import FULL, RECURRENT
from intelgemm._graph.attention import attend, read_heads
from intelgemm._graph.delta_rule import delta_rule, read_delta
from intelgemm._graph.model import Model
from intelgemm._graph.rotary import read_rotary
from intelgemm._graph.steps import ByLayer, linear, read_mlp
from intelgemm._graph.tensors import Module
from intelgemm._graph.values import Value, gate, read_norm, rope
from intelgemm._models.families.qwen import read_qwen_mixture


def _layers(model: Model, feed_forward: ByLayer) -> Value:
    settings, root = model.settings, model.root
    heads, bias = read_heads(model, keys=2, size=256), settings.flag("attention_bias", False)
    norm, delta = read_norm(settings, offset=1), read_delta(settings)
    turns = read_rotary(model, heads.size, context=32768, part=0.25)
    period, options = settings.size("full_attention_interval", 4), [FULL, RECURRENT]
    kinds = [options[(index + 1) % period > 0] for index in range(model.layer_count)]
    kinds = settings.per_layer("layer_types", options, kinds)
    settings.expect(attn_output_gate=True)
    settings.skip("mtp_num_hidden_layers", "mtp_use_dedicated_embeddings")
    model.skip_prediction_layers(default=0)

    def gated_attention(x: Value, module: Module) -> Value:
        def project(own: Module, count: int, size: int) -> Value:
            return linear(x, own, count * size, bias).in_heads(count)

        q, gates = project(module.q_proj, heads.queries, 2 * heads.size).split(heads.size)
        k, v = project(module.k_proj, heads.keys, heads.size), project(module.v_proj, heads.keys, heads.size)
        attended = attend(rope(norm(q, module.q_norm), turns), rope(norm(k, module.k_norm), turns), v)
        return linear(gate(attended, gates, "sigmoid"), module.o_proj, x.width, bias)

    x = model.embed(root.model.embed_tokens)
    for index, layer in enumerate(model.layers):
        normed = norm(x, layer.input_layernorm)
        if kinds[index] == FULL:
            x = x + gated_attention(normed, layer.self_attn)
        else:
            x = x + linear(delta_rule(normed, layer.linear_attn, delta), layer.linear_attn.out_proj, x.width)
        x = x + feed_forward(norm(x, layer.post_attention_layernorm), layer.mlp, index)
    return model.head(norm(x, root.model.norm), root.lm_head)


def qwen3_next(model: Model) -> Value:
    model.settings.assume(num_experts=512, num_experts_per_tok=10, norm_topk_prob=True)
    model.settings.assume(moe_intermediate_size=512, shared_expert_intermediate_size=512)
    return _layers(model, read_qwen_mixture(model.settings, has_shared=True))


def qwen3_5_text(model: Model) -> Value:
    """Qwen3.5's dense text model: Qwen3-Next with an MLP in each layer."""
    model.settings.assume(num_key_value_heads=4)
    mlp = read_mlp(model.settings)
    return _layers(model, lambda x, module, index: mlp(x, module))


def qwen3_5_moe_text(model: Model) -> Value:
    """Qwen3.5's text model with experts: Qwen3-Next with other defaults."""
    model.settings.assume(num_experts=256, num_experts_per_tok=8)
    return qwen3_next(model)
