"""The models that `bench --model` takes, and the part of one that a tensor-parallel rank holds."""

from math import ceil
from pathlib import Path

from intelgemm._base import checks
from intelgemm._base.checks import Json
from intelgemm._files import audit
from intelgemm._files.checkpoint import Checkpoint
from intelgemm._files.places import read_json
from intelgemm._graph.settings import Settings
from intelgemm._models.opening import open_checkpoint, open_for_decoder
from intelgemm._models.registry import declare, text_config

MODELS: dict[str, Json] = {
    "deepseek-r1": {
        "model_type": "deepseek_v3",
        "max_position_embeddings": 163840,
        "num_hidden_layers": 61,
        "hidden_size": 7168,
        "num_attention_heads": 128,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "first_k_dense_replace": 3,
        "intermediate_size": 18432,
        "n_shared_experts": 1,
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
    },
    "llama-3.1-8b": {
        "model_type": "llama",
        "max_position_embeddings": 131072,
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "intermediate_size": 14336,
    },
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "max_position_embeddings": 40960,
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
}
MAX_RANKS = 4096

_HEADS = "num_attention_heads", "num_key_value_heads", "num_global_key_value_heads", "linear_num_key_heads"
_WIDTHS = "intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"
_WIDTH_MULTIPLE = 32
_VOCABULARY = 1024  # small, since a rank's head is not timed


def _with_all_sizes(config: Json) -> Json:
    """Adds the sizes that are left to their defaults. A model that the decoder cannot run is refused."""
    settings = Settings("the model", config)
    declare(settings)
    return config | settings.sizes


def _with_fewer_heads(config: Json, tp: int) -> Json:
    return config | {name: ceil(config[name] / tp) for name in _HEADS if config.get(name)}


def rank_config(config: Json, tp: int) -> Json:
    """The settings of a model that is one of `tp` ranks' part of this one, and that could run alone."""
    tp = checks.integer("tp", tp, 1, MAX_RANKS)
    whole = _with_all_sizes(config | {"vocab_size": _VOCABULARY})
    rank = _with_fewer_heads(whole, tp)
    if whole.get("linear_num_key_heads"):
        values_per_key = whole["linear_num_value_heads"] // whole["linear_num_key_heads"]
        rank["linear_num_value_heads"] = values_per_key * rank["linear_num_key_heads"]
    layers = whole.get("per_layer_config")
    if isinstance(layers, dict):
        rank["per_layer_config"] = {index: _with_fewer_heads(layer, tp) for index, layer in layers.items()}
    for name in _WIDTHS:
        if isinstance(whole.get(name), int):
            rank[name] = ceil(whole[name] / (tp * _WIDTH_MULTIPLE)) * _WIDTH_MULTIPLE
    key_heads = rank["num_key_value_heads"]
    rank["num_attention_heads"] = ceil(rank["num_attention_heads"] / key_heads) * key_heads
    return rank


def _language_model(config: Json, path: Path) -> Json:
    try:
        return text_config(config)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _checkpoint_if_any(folder: str) -> Checkpoint | None:
    try:
        return open_checkpoint(folder)
    except (OSError, ValueError) as error:  # the config is enough for timing its layers
        audit.warn("Random weights are timed in the checkpoint's place", str(error))
        return None


def open_model(model: str, revision: str | None = None) -> tuple[Json, Checkpoint | None]:
    """Its config, and its checkpoint if it has weights."""
    if model.lower() in MODELS:
        return MODELS[model.lower()], None
    path = Path(model)
    if (path / "config.json").exists():
        return _language_model(read_json(path / "config.json"), path), _checkpoint_if_any(model)
    if path.is_file() and path.suffix not in (".gguf", ".safetensors"):
        return _language_model(read_json(path), path), None
    if path.exists() or "/" in model:
        checkpoint = open_for_decoder(model, revision)
        return _language_model(checkpoint.config, path), checkpoint
    kinds = f"one of {', '.join(MODELS)}, a checkpoint or a config.json"
    raise ValueError(f"the model must be {kinds}; {path} does not exist")
