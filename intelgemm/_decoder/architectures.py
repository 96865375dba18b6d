"""One function for each architecture. The defaults are transformers', for settings that a file leaves out."""

from collections.abc import Callable

from intelgemm._decoder.blueprint import NO_WINDOW, Blueprint, Heads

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


ARCHITECTURES: dict[str, Callable[[Blueprint], None]] = {
    "llama": llama,
    "mistral": mistral,
    "ministral": mistral,  # transformers' name for it when it has layer_types
    "qwen2": qwen2,
    "qwen3": qwen3,
}
