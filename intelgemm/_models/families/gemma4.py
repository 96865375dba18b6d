"""Gemma 4's text model: Gemma 3 with wider heads in its full layers, and with several options.

Those are an embedding for each layer, last layers that read earlier layers' keys and values, values that are
made from the keys, and experts beside the MLP. The `unified` type of the 12B model has other defaults.
"""

from dataclasses import replace
from functools import cache, partial

from intelgemm import _core
from intelgemm._files.gguf_layout import GgufLayout
from intelgemm._files.gguf_settings import Translation
from intelgemm._files.names import FULL, SLIDING
from intelgemm._files.stacks import Stacking
from intelgemm._graph.attention import (
    Heads,
    Window,
    attend,
    attend_in_target,
    attend_like,
    read_heads,
    read_window,
    read_windows,
)
from intelgemm._graph.experts import (
    Mixture,
    mix_experts,
)
from intelgemm._graph.model import Model
from intelgemm._graph.modules import Module
from intelgemm._graph.rotary import read_rotary
from intelgemm._graph.settings import Settings
from intelgemm._graph.steps import (
    HIDDEN_STATES,
    NEXT_HIDDEN_STATES,
    GatedMlp,
    linear,
    read_activation,
    read_mlp,
)
from intelgemm._graph.values import Norm, Value, gate, join, read_norm, read_soft_cap, rope
from intelgemm._models.family import Assistant, Family, Wrapper
from intelgemm._weights.parameters import NormWeights, Vector


def _read_layer_heads(model: Model, windows: list[Window], keys_are_values: bool) -> list[Heads]:
    settings = model.settings
    usual = read_heads(model, keys=4, size=256)
    full_keys = settings.size("num_global_key_value_heads", usual.keys)
    full_size = settings.size("global_head_dim", 512, high=_core.MAX_HEAD_SIZE)
    if "per_layer_config" not in settings:
        full = Heads(usual.queries, full_keys if keys_are_values else usual.keys, full_size)
        return [usual if window else full for window in windows]

    by_layer = settings.group("per_layer_config")
    heads = [usual] * model.layer_count
    for name in by_layer.values:
        if name.isdecimal() and int(name) < model.layer_count:
            layer = by_layer.group(name)
            size = layer.size("head_dim", usual.size, high=_core.MAX_HEAD_SIZE)
            heads[int(name)] = Heads(usual.queries, layer.size("num_key_value_heads", usual.keys), size)
    return heads


class _Attention:
    """Each layer's attention block. Those from `first_sharing` on have no keys or values of their own.

    An assistant's read those of its target. Its row takes the place of the target's last, and has the
    position of the token after that.
    """

    def __init__(self, model: Model, first_sharing: int, is_assistant: bool = False) -> None:
        settings = model.settings
        self._model = model
        self._first_sharing = first_sharing
        self._is_assistant = is_assistant
        self._norm = read_norm(settings)
        self._bias = settings.flag("attention_bias", False)
        self._keys_are_values = settings.flag("attention_k_eq_v", False)  # in the full layers
        window = read_window(settings, default=512)
        self._windows = read_windows(model, window, lambda index: (index + 1) % 6 != 0)
        self._windows[-1] = None  # as transformers does
        if not is_assistant and set(self._windows[:first_sharing]) != set(self._windows):
            raise settings.error(
                "num_kv_shared_layers must leave a layer of each type that has keys of its own"
            )
        self._heads = _read_layer_heads(model, self._windows, self._keys_are_values)
        self._latest: dict[Window, Value] = {}  # the result of the last layer of each type that has keys

        settings.expect(use_bidirectional_attention="vision")  # that is among an image's tokens
        base = settings.number("rope_theta", 1e4)
        self._rotary = cache(
            partial(
                read_rotary, model, context=131072, base=base, context_is_scaled=True, ahead=int(is_assistant)
            )
        )
        for kind in (SLIDING, FULL):  # so that the settings are read even for a kind that no layer has
            self._rotary(self._heads[0].size, layer_type=kind)

    def __call__(self, x: Value, module: Module, index: int) -> Value:
        heads = self._heads[index]
        window = self._windows[index]
        rotary = self._rotary(heads.size, layer_type=SLIDING if window else FULL)

        def project(matrix: Module, count: int) -> Value:
            return linear(x, matrix, count * heads.size, self._bias).in_heads(count)

        q = rope(self._norm(project(module.q_proj, heads.queries), module.q_norm), rotary)
        if self._is_assistant:
            attended = attend_in_target(self._model, q, has_window=window is not None)
        elif index >= self._first_sharing:
            self._model.skipped += [module.k_proj, module.v_proj, module.k_norm]
            attended = attend_like(q, self._latest[window])
        else:
            k = project(module.k_proj, heads.keys)
            v = k if self._keys_are_values and not window else project(module.v_proj, heads.keys)
            v = Norm(v, NormWeights(heads.size, vector=None), self._norm.epsilon)
            k = rope(self._norm(k, module.k_norm), rotary)
            attended = attend(q, k, v, scale=1, window=window)
            self._latest[window] = attended
        return linear(attended, module.o_proj, x.width, self._bias)


def _read_layer_inputs(model: Model, x: Value) -> list[Value]:
    """Each layer's own embedding of the token, or none."""
    settings = model.settings
    body = model.root.model
    count = model.layer_count
    size = settings.size("hidden_size_per_layer_input", 256, low=0, high=_core.MAX_IC // count)
    settings.skip("vocab_size_per_layer_input")  # the table must have a row for each token
    if not size:
        return []
    embedded = model.embed(body.embed_tokens_per_layer, count * size).in_heads(count) * size**0.5
    projected = linear(x, body.per_layer_model_projection, count * size).in_heads(count) * model.hidden**-0.5
    inputs: Value = (read_norm(settings)(projected, body.per_layer_projection_norm) + embedded) * 0.5**0.5
    return inputs.in_heads(1).split(*[size] * (count - 1))


def _experts(x: Value, layer: Module, settings: Settings, activation: str) -> Value:
    norm = read_norm(settings)
    mixture = Mixture(
        experts=settings.size("num_experts"),
        top_k=settings.size("top_k_experts"),
        width=settings.size("moe_intermediate_size"),
        activation=activation,
    )
    router_norm = NormWeights(x.width, Vector(str(layer.router.scale), x.width), factor=x.width**-0.5)
    router_input = Norm(x, router_norm, norm.epsilon)
    mixed = mix_experts(
        norm(x, layer.pre_feedforward_layernorm_2),
        layer,
        mixture,
        router=layer.router.proj,
        router_input=router_input,
        expert_scales=layer.router.per_expert_scale,
    )
    return norm(mixed, layer.post_feedforward_layernorm_2)


def _layers(model: Model, x: Value, attention: _Attention, first_sharing: int) -> Value:
    """The result of all the layers, after the last norm."""
    settings = model.settings
    norm = read_norm(settings)
    activation = read_activation(settings, "hidden_activation", "gelu_pytorch_tanh")
    usual_mlp = read_mlp(settings, activation=activation)
    sharing_mlp = usual_mlp
    if settings.flag("use_double_wide_mlp", False):
        sharing_mlp = GatedMlp(width=2 * usual_mlp.width, activation=activation)
    has_experts = settings.flag("enable_moe_block", False)
    settings.skip("num_experts", "top_k_experts", "moe_intermediate_size")  # for where it has none

    layer_inputs = _read_layer_inputs(model, x)
    for index, layer in enumerate(model.layers):
        attended = attention(norm(x, layer.input_layernorm), layer.self_attn, index)
        x = x + norm(attended, layer.post_attention_layernorm)
        mlp = sharing_mlp if index >= first_sharing else usual_mlp
        y = mlp(norm(x, layer.pre_feedforward_layernorm), layer.mlp)
        if has_experts:
            y = norm(y, layer.post_feedforward_layernorm_1) + _experts(x, layer, settings, activation)
        x = x + norm(y, layer.post_feedforward_layernorm)
        if layer_inputs:
            gates = linear(x, layer.per_layer_input_gate, layer_inputs[index].width)
            y = gate(layer_inputs[index], gates, activation)
            x = x + norm(linear(y, layer.per_layer_projection, x.width), layer.post_per_layer_input_norm)
        x = x * layer.layer_scalar
    return norm(x, model.root.model.norm)


def gemma4_text(model: Model) -> Value:
    sharing = model.settings.size("num_kv_shared_layers", 0, low=0, high=model.layer_count)
    first_sharing = model.layer_count - sharing
    attention = _Attention(model, first_sharing)
    x = model.embed(model.root.model.embed_tokens) * model.hidden**0.5
    x = _layers(model, x, attention, first_sharing)
    return read_soft_cap(model.settings, model.head(x, model.root.lm_head))


def assistant(model: Model) -> Value:
    """It scores every token, where transformers may score only those of the likeliest clusters."""
    assert model.target
    settings = model.settings
    target = model.target.model
    width = settings.size("backbone_hidden_size", 1536)
    if (width, model.vocab_size) != (target.hidden, target.vocab_size):
        own = f"a hidden size of {width} and a vocabulary of {model.vocab_size}"
        raise settings.error(
            f"it guesses for {own}, and the model has {target.hidden} and {target.vocab_size}"
        )
    settings.skip("num_kv_shared_layers", "final_logit_softcapping")
    settings.skip("use_ordered_embeddings", "num_centroids", "centroid_intermediate_top_k")
    model.skipped += [model.root.masked_embedding, model.root.model.embed_tokens]
    attention = _Attention(model, first_sharing=0, is_assistant=True)

    both = join(model.embed_as_target() * width**0.5, model.input(HIDDEN_STATES, width))
    x = linear(both, model.root.pre_projection, model.hidden)
    x = _layers(model, x, attention, first_sharing=0)
    model.output(NEXT_HIDDEN_STATES, linear(x, model.root.post_projection, width))
    return model.head(x, model.root.lm_head)


def _translate_heads(gguf: Translation) -> None:
    """The file's usual keys are those of the full layers, and the config's those of the sliding ones."""
    config = gguf.config
    config["global_head_dim"] = config["head_dim"]
    config["head_dim"] = gguf.keys.pop("attention.key_length_swa")
    for key in ("attention.value_length", "rope.dimension_count"):
        gguf.drop(key, config["global_head_dim"])
        gguf.drop(f"{key}_swa", config["head_dim"])
    first_full = config["layer_types"].index(FULL)
    config["attention_k_eq_v"] = f"model.layers.{first_full}.self_attn.v_proj.weight" not in gguf.tensors
    key_heads = config["num_key_value_heads"]
    if isinstance(key_heads, list):
        config["num_key_value_heads"] = key_heads[config["layer_types"].index(SLIDING)]
        config["num_global_key_value_heads"] = key_heads[first_full]


def _translate(gguf: Translation) -> None:
    config = gguf.config
    gguf.move_sliding_layers(default_base=1e4)
    gguf.move(
        final_logit_softcapping="final_logit_softcapping",
        num_kv_shared_layers="attention.shared_kv_layers",
        hidden_size_per_layer_input="embedding_length_per_layer_input",
        num_experts="expert_count",
        top_k_experts="expert_used_count",
        moe_intermediate_size="expert_feed_forward_length",
    )
    config["enable_moe_block"] = gguf.has("router.proj.weight")
    widths = config["intermediate_size"]
    if isinstance(widths, list):  # the tensors' shapes check the other layers
        config |= {"intermediate_size": widths[0], "use_double_wide_mlp": True}
    _translate_heads(gguf)


def _translate_assistant(gguf: Translation) -> None:
    gguf.move(backbone_hidden_size="embedding_length_out")
    _translate(gguf)


_GGUF = GgufLayout(
    architecture="gemma4",
    model_type="gemma4_text",
    modules={
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    },
    layer_modules={
        "ffn_norm": "pre_feedforward_layernorm",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "layer_output_scale.weight": "layer_scalar",
    },
    experts="experts",
    translate=_translate,
)
_ASSISTANT_GGUF = replace(
    _GGUF,
    architecture="gemma4-assistant",
    model_type="gemma4_assistant",
    modules={
        "nextn.pre_projection": "pre_projection",
        "nextn.post_projection": "post_projection",
        "masked_embd_centroids": "masked_embedding.centroids",
        "masked_embd_ordering": "masked_embedding.token_ordering",
    },
    translate=_translate_assistant,
)
_DEFAULT_ROPE = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_GEMMA4 = Family(
    model_type="gemma4_text",
    architecture=gemma4_text,
    defaults={"rope_parameters": _DEFAULT_ROPE},
    wrapper=Wrapper(model_type="gemma4"),
    assistant=Assistant(model_type="gemma4_assistant", architecture=assistant, gguf=_ASSISTANT_GGUF),
    gguf=(_GGUF,),
    stacking=Stacking(can_be_unstacked=False),
)
_UNIFIED = Family(
    model_type="gemma4_unified_text",
    architecture=gemma4_text,
    defaults={
        "rope_parameters": _DEFAULT_ROPE,
        "hidden_size_per_layer_input": 0,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "backbone_hidden_size": 3840,
    },
    wrapper=Wrapper(model_type="gemma4_unified"),
    assistant=Assistant(model_type="gemma4_unified_assistant", architecture=assistant, gguf=_ASSISTANT_GGUF),
)
FAMILIES = [_GEMMA4, _UNIFIED]
