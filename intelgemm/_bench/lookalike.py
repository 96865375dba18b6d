"""For a model that the decoder cannot run: one with the same matrices, so that those can be timed."""

import re
from collections.abc import Collection
from typing import Any

import numpy as np

from intelgemm import _core
from intelgemm._base import checks
from intelgemm._files.names import FULL, SLIDING
from intelgemm._graph.attention import attend, read_heads
from intelgemm._graph.experts import Mixture, mix_experts
from intelgemm._graph.latent import latent_attention, read_latent
from intelgemm._graph.model import Model
from intelgemm._graph.rotary import Rotary, Turns
from intelgemm._graph.settings import Settings
from intelgemm._graph.steps import gated_mlp, linear
from intelgemm._graph.tensors import Module
from intelgemm._graph.values import Value

_UNGATED = {"gpt2", "gptj", "gpt_neo", "gpt_neox", "gpt_bigcode", "opt", "bloom", "falcon", "phi"}
_UNGATED |= {"starcoder2", "arcee", "apertus", "nemotron", "persimmon"}
_LATENT = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
_EXPERTS = ("num_local_experts", "n_routed_experts", "num_experts")
_MIXTURE = """moe_intermediate_size num_experts_per_tok n_shared_experts shared_expert_intermediate_size
first_k_dense_replace decoder_sparse_step""".split()
# A setting like these says something about the matrices, so one that is not read means that ours are wrong.
_STRUCTURE = r"(^|_)(moe|experts?|mamba|ssm|linear|hybrid|conv|lora|heads?|kv|ffn|intermediate)(_|$)"
_NO_MATRIX = re.compile(r".*(loss|coef|dropout|bias|norm|eps|_act|activation|scal|jitter|cache|impl).*")


def require_known_matrices(config: dict[str, Any], unread: Collection[str]) -> None:
    kinds = config["layer_types"] if "layer_types" in unread and type(config["layer_types"]) is list else []
    usual = FULL, SLIDING, "chunked_attention"
    unknown = {f"layers of {kind}" for kind in kinds if kind not in usual}
    structural = (name for name in unread if config[name] and re.search(_STRUCTURE, name))
    unknown |= {name for name in structural if not _NO_MATRIX.fullmatch(name)}
    if unknown:
        problem = f"the matrices of the architecture {config.get('model_type')!r:.40} are not known"
        raise ValueError(f"{problem}: it has {checks.listed(sorted(unknown))}. Give them as shapes instead")


def _names_of_sizes(config: dict[str, Any]) -> dict[str, list[str]]:
    """The sizes that this kind of model has, each with its other names."""
    names = {"num_hidden_layers": ["n_layer"], "hidden_size": ["n_embd"], "num_attention_heads": ["n_head"]}
    names |= {name: [] for name in ("head_dim", "intermediate_size", "moe_layer_freq")}
    names["num_key_value_heads"] = ["num_kv_heads"]
    if str(config.get("model_type")) in _UNGATED:
        names["intermediate_size"] = ["n_inner", "ffn_dim", "ffn_hidden_size"]
    if config.get("kv_lora_rank"):
        names |= {name: [] for name in (*_LATENT, "q_lora_rank", "qk_head_dim")}
    if any(map(config.get, _EXPERTS)):
        names |= {name: [] for name in _MIXTURE} | {_EXPERTS[0]: list(_EXPERTS[1:])}
    return names


def usual_sizes(config: dict[str, Any]) -> dict[str, Any]:
    """The config with its sizes checked, under their usual names, and with those that follow from others."""
    names, sizes = _names_of_sizes(config), dict[str, int]()
    for usual, others in names.items():
        if name := next(filter(config.get, (usual, *others)), None):
            try:
                sizes[usual] = checks.integer(f"the config's {name}", config[name], 1, _core.MAX_IC)
            except TypeError as error:
                raise ValueError(str(error)) from None

    def require(*wanted: str) -> None:
        for name in wanted:
            if name not in sizes:
                raise ValueError(f"the config has no {' or '.join([name, *names[name]])}")

    require("num_hidden_layers", "hidden_size", "num_attention_heads", *_LATENT * ("kv_lora_rank" in sizes))
    hidden, heads = sizes["hidden_size"], sizes["num_attention_heads"]
    sizes = {"num_key_value_heads": heads, "head_dim": max(hidden // heads, 1)} | sizes
    if config.get("multi_query") and not config.get("new_decoder_architecture"):
        sizes["num_key_value_heads"] = 1
    if (kind := str(config.get("model_type"))) in _UNGATED:
        sizes.setdefault("intermediate_size", 4 * hidden)
    if "num_local_experts" in sizes:
        if "intermediate_size" in sizes:
            sizes.setdefault("moe_intermediate_size", sizes["intermediate_size"])
        require("num_experts_per_tok", "moe_intermediate_size")
        shared = sizes["moe_intermediate_size"] * sizes.get("n_shared_experts", 0)
        sizes.setdefault("shared_expert_intermediate_size", shared)
    known = {name for usual, others in names.items() for name in (usual, *others)}
    require_known_matrices(config, set(config) - known)
    activation = config.get("hidden_act") or config.get("activation_function") or "silu"
    if not (kind in _UNGATED or "gemma" in kind or re.fullmatch("silu|swish|.*glu", str(activation))):
        raise ValueError(f"the architecture {kind!r:.40} has {activation!r:.20}, so its MLP may lack a gate")
    return {name: value for name, value in config.items() if name not in known} | sizes


def _attention(x: Value, module: Module, model: Model) -> Value:
    sizes = model.settings.values
    if not sizes.get("kv_lora_rank"):
        return attend(*read_heads(model).project(x, module))
    names = "num_attention_heads", "q_lora_rank", *_LATENT
    latent = read_latent(Settings("the model", {name: sizes.get(name) for name in names}))
    turns = Turns(model, Rotary(np.ones(latent.rotary_size // 2), 1))
    return latent_attention(x, module, latent, turns, None)


def _is_sparse(settings: Settings, index: int) -> bool:
    first, step = settings.size("first_k_dense_replace", 0, low=0), settings.size("decoder_sparse_step", 1)
    return index >= first and (index + 1) % step == 0 and index not in settings.items("mlp_only_layers")


def _feed_forward(x: Value, module: Module, settings: Settings, index: int) -> Value:
    sizes = settings.values
    if sizes.get("num_local_experts") and _is_sparse(settings, index):
        counts = sizes["num_local_experts"], sizes["num_experts_per_tok"], sizes["moe_intermediate_size"]
        mixture = Mixture(*counts, activation="silu", shared_width=sizes["shared_expert_intermediate_size"])
        return mix_experts(x, module, mixture)
    width = settings.size("intermediate_size")
    if str(sizes.get("model_type")) in _UNGATED:
        return linear(linear(x, module.up_proj, width), module.down_proj, x.width)
    return gated_mlp(x, module, width=width, activation="silu")


def architecture(model: Model) -> Value:
    """For a config from `usual_sizes`."""
    x = model.embed(model.root.embedding)
    for index, layer in enumerate(model.layers):
        x = x + linear(_attention(x, layer, model), layer.o_proj, x.width)
        x = x + _feed_forward(x, layer, model.settings, index)
    return model.head(x, model.root.head)
