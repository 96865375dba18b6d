"""One function for each architecture. The defaults are transformers', for settings that a file leaves out."""

from collections.abc import Callable

from intelgemm._decoder.blueprint import NO_WINDOW, Blueprint, Heads
from intelgemm._decoder.experts import Mixture, add_experts
from intelgemm._decoder.latent import Latent, add_latent_attention

_MAX_HEAD_SIZE = 4096


def _heads(model: Blueprint, keys: int | None = None, size: int | None = None) -> Heads:
    settings = model.settings
    queries = settings.size("num_attention_heads")
    keys = settings.size(
        "num_key_value_heads", queries if settings.is_null("num_key_value_heads") else keys or queries
    )
    if queries % keys:
        raise settings.error(
            f"num_attention_heads, {queries}, must be a multiple of num_key_value_heads, {keys}"
        )
    return Heads(
        queries, keys, settings.size("head_dim", size or model.hidden // queries, high=_MAX_HEAD_SIZE)
    )


def _window(model: Blueprint, default: int = 4096) -> int:
    if model.settings.is_null("sliding_window"):
        return NO_WINDOW
    return min(model.settings.size("sliding_window", default, high=1 << 40), NO_WINDOW)


def _windows(model: Blueprint, window: int, first_sliding: int = 0) -> list[int]:
    """For each layer. `layer_types` says which ones slide, if it is given."""
    if "layer_types" not in model.settings:
        return [window if layer >= first_sliding else NO_WINDOW for layer in range(model.layers)]
    kinds = model.settings.items("layer_types")
    allowed = ["full_attention"] + ["sliding_attention"] * (window != NO_WINDOW)
    if wrong := [kind for kind in kinds if kind not in allowed]:
        raise model.settings.error(
            f"with this sliding_window, layer_types can hold {' or '.join(allowed)}, got {wrong[0]!r:.60}"
        )
    if len(kinds) != model.layers:
        raise model.settings.error(f"layer_types must name {model.layers} layers, got {len(kinds)}")
    return [window if kind == "sliding_attention" else NO_WINDOW for kind in kinds]


def _qwen_windows(model: Blueprint) -> list[int]:
    window, is_used = _window(model), model.settings.flag("use_sliding_window", False)
    return _windows(
        model, window if is_used else NO_WINDOW, model.settings.size("max_window_layers", 28, low=0)
    )


def llama(model: Blueprint) -> None:
    heads, bias = _heads(model), model.settings.flag("attention_bias", False)
    model.read_rotary(heads.size, context=2048)
    for layer, window in enumerate(_windows(model, NO_WINDOW)):
        model.attention(layer, heads, bias=bias, out_bias=bias, window=window)
        model.mlp(layer, bias=model.settings.flag("mlp_bias", False))


def mistral(model: Blueprint) -> None:
    heads = _heads(model, keys=8)
    model.read_rotary(heads.size, context=131072)
    for layer, window in enumerate(_windows(model, _window(model))):
        model.attention(layer, heads, bias=False, out_bias=False, window=window)
        model.mlp(layer)


def qwen2(model: Blueprint) -> None:
    heads = _heads(model, keys=32)
    model.read_rotary(heads.size, context=32768)
    for layer, window in enumerate(_qwen_windows(model)):
        model.attention(layer, heads, bias=True, out_bias=False, window=window)
        model.mlp(layer)


def qwen3(model: Blueprint) -> None:
    heads, bias = _heads(model, keys=32, size=128), model.settings.flag("attention_bias", False)
    model.read_rotary(heads.size, context=32768)
    for layer, window in enumerate(_qwen_windows(model)):
        model.attention(layer, heads, bias=bias, out_bias=bias, norms=True, window=window)
        model.mlp(layer)


def _experts(model: Blueprint, name: str, default: int) -> int:
    """transformers also takes one name for this in every architecture."""
    return model.settings.size("num_local_experts", model.settings.size(name, default))


def mixtral(model: Blueprint) -> None:
    heads, size, model.default_epsilon = _heads(model, keys=8), model.settings.size, 1e-5
    model.read_rotary(heads.size, context=131072, base=1e6)
    mixture = Mixture(
        _experts(model, "num_experts", 8), size("intermediate_size"), size("num_experts_per_tok", 2), True
    )
    for layer, window in enumerate(_windows(model, _window(model, NO_WINDOW))):
        model.attention(layer, heads, bias=False, out_bias=False, window=window)
        add_experts(model, layer, mixture)


def qwen3_moe(model: Blueprint) -> None:
    settings, size = model.settings, model.settings.size
    heads, bias, window = _heads(model, keys=4), settings.flag("attention_bias", False), _window(model)
    model.read_rotary(heads.size, context=32768)
    sizes = (
        _experts(model, "num_experts", 128),
        size("moe_intermediate_size", 768),
        size("num_experts_per_tok", 8),
    )
    mixture, dense = (
        Mixture(*sizes, settings.flag("norm_topk_prob", False)),
        settings.items("mlp_only_layers"),
    )
    settings.skip("intermediate_size", "max_window_layers")  # transformers gives the window to every layer
    for layer, own in enumerate(
        _windows(model, window if settings.flag("use_sliding_window", False) else NO_WINDOW)
    ):
        model.attention(layer, heads, bias=bias, out_bias=bias, norms=True, window=own)
        is_dense = (layer + 1) % size("decoder_sparse_step", 1) or layer in dense
        model.mlp(layer) if is_dense else add_experts(model, layer, mixture)


def _latent(model: Blueprint) -> Latent:
    settings, size = model.settings, model.settings.size
    heads, rank = size("num_attention_heads"), size("kv_lora_rank", 512, high=_MAX_HEAD_SIZE)
    query_rank = 0 if settings.is_null("q_lora_rank") else size("q_lora_rank", 1536)
    plain, rotary, value = (
        size(f"{name}_head_dim", default, high=_MAX_HEAD_SIZE)
        for name, default in (("qk_nope", 128), ("qk_rope", 64), ("v", 128))
    )
    for name, implied in (
        ("num_key_value_heads", heads),
        ("head_dim", rotary),
        ("qk_head_dim", plain + rotary),
    ):
        if size(name, implied) != implied:
            raise settings.error(f"with latent attention, {name} must be {implied}, got {size(name)}")
    flags = settings.flag("attention_bias", False), settings.flag("rope_interleave", True)
    return Latent(heads, rank, query_rank, plain, rotary, value, *flags)


def deepseek_v3(model: Blueprint) -> None:
    settings, size, latent = model.settings, model.settings.size, _latent(model)
    model.read_rotary(latent.rotary_size, context=4096)
    settings.choice("scoring_func", ["sigmoid"], "sigmoid")
    settings.choice("topk_method", ["noaux_tc"], "noaux_tc")
    size("moe_layer_freq", 1, high=1)
    settings.skip("intermediate_size")
    mixture = Mixture(
        experts=_experts(model, "n_routed_experts", 256),
        width=(width := size("moe_intermediate_size", 2048)),
        top_k=size("num_experts_per_tok", 8),
        normalizes=settings.flag("norm_topk_prob", True),
        is_sigmoid=True,
        groups=size("n_group", 8),
        kept_groups=size("topk_group", 4),
        scale=settings.number("routed_scaling_factor", 2.5),
        shared_width=width * size("n_shared_experts", 1, low=0),
    )
    for layer in range(model.layers):
        add_latent_attention(model, layer, latent)
        is_dense = layer < size("first_k_dense_replace", 3, low=0)
        model.mlp(layer) if is_dense else add_experts(model, layer, mixture)
    # These layers guess tokens further ahead, and change no logit.
    for extra in range(size("num_nextn_predict_layers", size("num_mtp_layers", 1, low=0), low=0, high=64)):
        model.tensors.skip(f"model.layers.{model.layers + extra}.")


ARCHITECTURES: dict[str, Callable[[Blueprint], None]] = {
    "llama": llama,
    "mistral": mistral,
    "ministral": mistral,  # transformers' name for it when it has layer_types
    "qwen2": qwen2,
    "qwen3": qwen3,
    "mixtral": mixtral,
    "qwen3_moe": qwen3_moe,
    "deepseek_v3": deepseek_v3,
}
