"""Gemma 4's text model: Gemma 3 with wider heads in its full layers, and with several options.

Those are an embedding for each layer, last layers that read earlier layers' keys and values, values that are
made from the keys, and experts beside the MLP.
"""

from functools import cache, partial

from intelgemm._core import MAX_HEAD_SIZE, MAX_IC
from intelgemm._files.names import FULL, SLIDING
from intelgemm._graph.attention import Heads, attend, attend_like, read_heads, read_window, read_windows
from intelgemm._graph.experts import Mixture, Routing, mix_experts
from intelgemm._graph.model import Model
from intelgemm._graph.rotary import read_rotary
from intelgemm._graph.settings import Settings
from intelgemm._graph.steps import ByLayer, gated_mlp, linear, read_activation
from intelgemm._graph.tensors import Module, Vector
from intelgemm._graph.values import Norm, Value, gate, read_norm, read_soft_cap, rope

_ROPE = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def _read_layer_heads(model: Model, windows: list[int | None], reuses_keys: bool) -> list[Heads]:
    settings, usual = model.settings, read_heads(model, keys=4, size=256)
    keys = settings.size("num_global_key_value_heads", usual.keys)
    size = settings.size("global_head_dim", 512, high=MAX_HEAD_SIZE)
    wide = Heads(usual.queries, keys if reuses_keys else usual.keys, size)
    if "per_layer_config" not in settings:
        return [usual if window else wide for window in windows]
    layers, heads = settings.group("per_layer_config"), [usual] * model.layer_count
    for name in layers.values:
        if name.isdecimal() and int(name) < len(heads):
            own = layers.group(name)
            size = own.size("head_dim", usual.size, high=MAX_HEAD_SIZE)
            heads[int(name)] = Heads(usual.queries, own.size("num_key_value_heads", usual.keys), size)
    return heads


def _read_attention(model: Model, first_shared: int) -> ByLayer:
    settings, norm = model.settings, read_norm(model.settings)
    bias, reuses_keys = settings.flag("attention_bias", False), settings.flag("attention_k_eq_v", False)
    windows = read_windows(model, read_window(settings, default=512), lambda index: (index + 1) % 6 != 0)
    windows[-1] = None  # as transformers does
    if set(windows[:first_shared]) != set(windows):
        raise settings.error("num_kv_shared_layers must leave a layer of each type that has keys of its own")
    layer_heads, latest = _read_layer_heads(model, windows, reuses_keys), dict[int | None, Value]()
    settings.assume(rope_parameters=_ROPE)
    settings.expect(use_bidirectional_attention="vision")  # that is among an image's tokens
    model.states_scaled_context = True
    read_turns = cache(partial(read_rotary, model, context=131072, base=settings.number("rope_theta", 1e4)))
    for kind in _ROPE:  # also for a kind that no layer has
        read_turns(layer_heads[0].size, layer_type=kind)

    def attention(x: Value, module: Module, index: int) -> Value:
        heads, window = layer_heads[index], windows[index]
        turns = read_turns(heads.size, layer_type=SLIDING if window else FULL)

        def project(name: str, count: int) -> Value:
            return linear(x, module[name], count * heads.size, bias).in_heads(count)

        q = rope(norm(project("q_proj", heads.queries), module.q_norm), turns)
        if index >= first_shared:
            model.skipped += [module.k_proj, module.v_proj, module.k_norm]
            return linear(attend_like(q, latest[window]), module.o_proj, x.width, bias)
        k = project("k_proj", heads.keys)
        v = Norm(k if reuses_keys and not window else project("v_proj", heads.keys), None, norm.epsilon)
        latest[window] = attend(q, rope(norm(k, module.k_norm), turns), v, scale=1, window=window)
        return linear(latest[window], module.o_proj, x.width, bias)

    return attention


def _read_layer_inputs(model: Model, x: Value) -> list[Value]:
    """Each layer's own embedding of the token, or none."""
    settings, body, count = model.settings, model.root.model, model.layer_count
    size = settings.size("hidden_size_per_layer_input", 256, low=0, high=MAX_IC // count)
    settings.skip("vocab_size_per_layer_input")  # the table must have a row for each token
    if not size:
        return []
    embedded = model.embed(body.embed_tokens_per_layer, count * size).in_heads(count) * size**0.5
    projected = linear(x, body.per_layer_model_projection, count * size).in_heads(count) * model.hidden**-0.5
    inputs: Value = (read_norm(settings)(projected, body.per_layer_projection_norm) + embedded) * 0.5**0.5
    return inputs.in_heads(1).split(*[size] * (count - 1))


def _experts(x: Value, layer: Module, settings: Settings, activation: str) -> Value:
    norm, router = read_norm(settings), layer.router
    counts = settings.size("num_experts"), settings.size("top_k_experts")
    mixture = Mixture(*counts, settings.size("moe_intermediate_size"), activation)
    scored = Norm(x, Vector(str(router.scale), x.width), norm.epsilon, factor=x.width**-0.5)
    routing = Routing(router.proj, scored, router.per_expert_scale)
    mixed = mix_experts(norm(x, layer.pre_feedforward_layernorm_2), layer, mixture, routing)
    return norm(mixed, layer.post_feedforward_layernorm_2)


def gemma4_text(model: Model) -> Value:
    settings, root, norm = model.settings, model.root, read_norm(model.settings)
    first_shared = model.layer_count - settings.size("num_kv_shared_layers", 0, low=0, high=model.layer_count)
    attention = _read_attention(model, first_shared)
    activation = read_activation(settings, "hidden_activation", "gelu_pytorch_tanh")
    width, doubles = settings.size("intermediate_size"), settings.flag("use_double_wide_mlp", False)
    has_experts = settings.flag("enable_moe_block", False)
    settings.skip("num_experts", "top_k_experts", "moe_intermediate_size")  # for where it has none

    x = model.embed(root.model.embed_tokens) * model.hidden**0.5
    layer_inputs = _read_layer_inputs(model, x)
    for index, layer in enumerate(model.layers):
        attended = attention(norm(x, layer.input_layernorm), layer.self_attn, index)
        x = x + norm(attended, layer.post_attention_layernorm)
        own = 2 * width if doubles and index >= first_shared else width
        y = gated_mlp(norm(x, layer.pre_feedforward_layernorm), layer.mlp, width=own, activation=activation)
        if has_experts:
            y = norm(y, layer.post_feedforward_layernorm_1) + _experts(x, layer, settings, activation)
        x = x + norm(y, layer.post_feedforward_layernorm)
        if layer_inputs:
            gates = linear(x, layer.per_layer_input_gate, layer_inputs[index].width)
            y = gate(layer_inputs[index], gates, activation)
            x = x + norm(linear(y, layer.per_layer_projection, x.width), layer.post_per_layer_input_norm)
        x = x * layer.layer_scalar
    return read_soft_cap(settings, model.head(norm(x, root.model.norm), root.lm_head))
