"""The models that `bench --model` takes, and their matrices as one tensor-parallel rank has them."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from intelgemm._base import checks
from intelgemm._base.checks import Json
from intelgemm._bench import lookalike
from intelgemm._files import audit
from intelgemm._files.checkpoint import Checkpoint
from intelgemm._files.places import read_json
from intelgemm._graph import steps
from intelgemm._graph.declaration import Declaration
from intelgemm._graph.experts import Experts
from intelgemm._graph.latent import IntoLatents
from intelgemm._graph.model import Architecture, Model
from intelgemm._graph.settings import Settings
from intelgemm._graph.wrappers import WRAPPERS
from intelgemm._models.opening import open_checkpoint
from intelgemm._models.registry import architecture_of

_HEADS = "num_attention_heads", "num_key_value_heads"
_OTHER_HEADS = "num_global_key_value_heads", "linear_num_key_heads"
_WIDTHS = "intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"
_VOCABULARY = 1024  # the head is not timed


@dataclass(frozen=True)
class Projection:
    """Matrices that take the same input."""

    name: str
    layers: int
    ic: int
    ocs: tuple[int, ...]


@dataclass(frozen=True)
class FeedForward:
    """A gated MLP, or with `experts` a mixture of them."""

    name: str
    layers: int
    hidden: int
    width: int
    experts: int = 0
    top_k: int = 0
    shared_width: int = 0


Block = Projection | FeedForward


def _declared(architecture: Architecture, config: Json) -> Declaration:
    return Declaration(architecture, Model(Settings("the model", config)))


def _understood(config: Json) -> tuple[Architecture, Json]:
    """With every size that it has, under its usual name."""
    config = config | {"vocab_size": _VOCABULARY}
    with suppress(ValueError):
        architecture = architecture_of(Settings("the model", config))
        settings = _declared(architecture, config).model.settings
        lookalike.require_known_matrices(config, settings.unread)
        return architecture, config | settings.sizes
    return lookalike.architecture, lookalike.usual_sizes(config)


def _with_fewer_heads(config: Json, tp: int) -> Json:
    return config | {name: -(-config[name] // tp) for name in (*_HEADS, *_OTHER_HEADS) if config.get(name)}


def _one_rank(config: Json, tp: int) -> tuple[Architecture, Json]:
    tp = checks.integer("tp", tp, 1, 4096)
    architecture, config = _understood(config)
    if keys := config.get("linear_num_key_heads"):
        config["linear_num_value_heads"] = config["linear_num_value_heads"] // keys * -(-keys // tp)
    config = _with_fewer_heads(config, tp)
    if isinstance(layers := config.get("per_layer_config"), dict):
        config["per_layer_config"] = {name: _with_fewer_heads(own, tp) for name, own in layers.items()}
    for name in _WIDTHS:
        if type(config.get(name)) is int:
            config[name] = -(-config[name] // (32 * tp)) * 32
    return architecture, config


def rank_config(config: Json, tp: int) -> Json:
    """The settings of a model that is one rank's part of this one, and that could run alone."""
    _, config = _one_rank(config, tp)
    queries, keys = (config[name] for name in _HEADS)
    return config | {"num_attention_heads": queries + -queries % keys}


def _block_of(step: steps.Step) -> Block | None:
    if isinstance(step, steps.Projection | IntoLatents):
        matrices = step.matrices if isinstance(step, steps.Projection) else [step.matrix]
        return Projection(step.kind, 1, matrices[0].ic, tuple(matrix.oc for matrix in matrices))
    if isinstance(step, steps.Mlp):
        return FeedForward("mlp", 1, step.sizes.hidden, step.sizes.width)
    if isinstance(step, Experts):
        each, hidden = step.mixture, step.inputs[0].width
        top_k = min(each.top_k, each.experts)
        return FeedForward("experts", 1, hidden, each.width, each.experts, top_k, each.shared_width)
    return None


def decoder_blocks(config: Json, tp: int) -> list[Block]:
    counts = Counter(filter(None, map(_block_of, _declared(*_one_rank(config, tp)).steps)))
    blocks = [replace(block, layers=count) for block, count in counts.items()]
    return sorted(blocks, key=lambda block: block.name == "mlp")


def _model(kind: str, layers: int, hidden: int, heads: int, context: int, **more: int) -> Json:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads}
    return {"model_type": kind, "max_position_embeddings": context, **sizes, **more}


_R1 = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
_R1 |= {"v_head_dim": 128, "first_k_dense_replace": 3, "intermediate_size": 18432, "n_shared_experts": 1}
_R1 |= {"n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048}
_QWEN = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
MODELS = {
    "deepseek-r1": _model("deepseek_v3", 61, 7168, 128, 163840, **_R1),
    "llama-3.1-8b": _model("llama", 32, 4096, 32, 131072, num_key_value_heads=8, intermediate_size=14336),
    "qwen3-30b-a3b": _model("qwen3_moe", 48, 2048, 32, 40960, num_key_value_heads=4, head_dim=128, **_QWEN),
}


def open_model(model: str, revision: str | None = None) -> tuple[Json, Checkpoint | None]:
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
        kinds = f"one of {', '.join(MODELS)}, a checkpoint or a config.json"
        raise ValueError(f"the model must be {kinds}; {path} does not exist")
    if not isinstance(inner := config.get("text_config") or config, dict):
        raise ValueError(f"{path}: text_config must be a JSON object")
    return WRAPPERS.get(str(config.get("model_type")), {}) | inner, checkpoint
