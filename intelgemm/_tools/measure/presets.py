"""What `bench --model` takes: the name of a well-known model, a checkpoint or a config.json."""

from pathlib import Path
from typing import Any

from intelgemm._checkpoints import audit
from intelgemm._checkpoints.checkpoint import Checkpoint
from intelgemm._checkpoints.files import read_json
from intelgemm._checkpoints.load import open_checkpoint
from intelgemm._decoder.wrappers import WRAPPERS

MODELS: dict[str, dict[str, Any]] = {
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
        "n_routed_experts": 256,
        "n_shared_experts": 1,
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


def open_model(model: str, revision: str | None = None) -> tuple[dict[str, Any], Checkpoint | None]:
    """Its config, and its checkpoint if it has weights."""
    if model.lower() in MODELS:
        return MODELS[model.lower()], None
    path, checkpoint = Path(model), None
    if path.is_dir() and (path / "config.json").exists():
        config = read_json(path / "config.json")
        try:
            checkpoint = open_checkpoint(model)
        except (OSError, ValueError) as error:  # the config is enough for timing its layers
            audit.warn("Random weights are timed in the checkpoint's place", str(error))
    elif path.is_file() and path.suffix not in (".gguf", ".safetensors"):
        config = read_json(path)
    elif path.exists() or "/" in model:
        config = (checkpoint := open_checkpoint(model, revision)).settings
    else:
        raise ValueError(
            f"the model must be one of {', '.join(MODELS)}, a checkpoint or a config.json; "
            f"{path} does not exist"
        )
    if not isinstance(inner := config.get("text_config") or config, dict):
        raise ValueError(f"{path}: text_config must be a JSON object")
    return WRAPPERS.get(str(config.get("model_type")), {}) | inner, checkpoint
