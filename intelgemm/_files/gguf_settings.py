"""A GGUF file's metadata as the settings of a config.json."""

from collections.abc import Mapping
from typing import Any

from intelgemm._base.checks import Json
from intelgemm._files.names import FULL, SLIDING
from intelgemm._files.tensors import Tensor

_MAX_LAYERS = 4096
_USUAL_KEYS = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "max_position_embeddings": "context_length",
    "rope_theta": "rope.freq_base",
}
_ROPE_SCALING_KEYS = {
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
}
# These change nothing while they have these values.
_NEUTRAL_KEYS = {
    "tensor_data_layout": "Meta AI original pth",
    "pooling_type": 0,
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_shared_feed_forward_length": 0,
    "attention.causal": True,
    "attention.sliding_window": 0,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
}


def same_in_all_layers(value: Any) -> Any:
    """A list with a value for each layer becomes that value, if they are all the same."""
    is_uniform = isinstance(value, list) and value and value.count(value[0]) == len(value)
    return value[0] if is_uniform else value


class Translation:
    """Moves what is understood from the file's `keys` to `config`. The decoder refuses what is left.

    The keys lack the architecture's prefix, and the tensors go by transformers' names. A family's function
    may raise KeyError or ValueError for a key that is missing or wrong.
    """

    def __init__(self, keys: Json, model_type: str, tensors: Mapping[str, Tensor]) -> None:
        self.keys = keys
        self.config: Json = {"model_type": model_type}
        self.tensors = tensors

    @property
    def layer_count(self) -> int:
        count = self.config["num_hidden_layers"]
        if type(count) is not int or not 0 < count <= _MAX_LAYERS:
            raise ValueError(f"it has {count} layers")
        return count

    def has(self, tensor: str) -> bool:
        """Whether any layer has a tensor of this name."""
        return any(f"model.layers.{layer}.{tensor}" in self.tensors for layer in range(self.layer_count))

    def move(self, **keys: str) -> None:
        """Gives each setting the value of its key, if the file has that."""
        for setting, key in keys.items():
            if key in self.keys:
                self.config[setting] = self.keys.pop(key)

    def drop(self, key: str, value: object) -> None:
        """Drops a key if it has this value, for which it says only what is known already."""
        if key in self.keys and self.keys[key] == value:
            del self.keys[key]

    def move_layer_kinds(self, setting: str, key: str, *, if_false: str, if_true: str) -> None:
        """For a key that is a list with a flag for each layer."""
        if isinstance(self.keys.get(key), list):
            flags = self.keys.pop(key)[: self.layer_count]
            self.config[setting] = [if_true if flag else if_false for flag in flags]

    def move_window(self) -> None:
        self.config["sliding_window"] = self.keys.pop("attention.sliding_window", None) or None

    def move_sliding_layers(self, default_base: float) -> None:
        """For a model with a window in some layers. Those have a RoPE of their own, which is not scaled."""
        full = self.config.pop("rope_scaling", {}) | {"rope_theta": self.config.pop("rope_theta")}
        sliding = {"rope_theta": self.keys.pop("rope.freq_base_swa", default_base)}
        self.config["rope_parameters"] = {FULL: full, SLIDING: sliding}
        self.move_window()
        self.move_layer_kinds(
            "layer_types", "attention.sliding_window_pattern", if_false=FULL, if_true=SLIDING
        )

    def move_experts(self, count: str = "num_local_experts", width: str = "moe_intermediate_size") -> None:
        """The arguments are the family's names for those two settings."""
        self.move(**{count: "expert_count", width: "expert_feed_forward_length"})
        self.move(num_experts_per_tok="expert_used_count")

    def skip_prediction_layers(self) -> None:
        """The file counts the layers that guess further tokens among the others, unless all do."""
        extra = self.keys.pop("nextn_predict_layers", 0)
        if extra and extra != self.layer_count:
            self.config["num_hidden_layers"] = self.layer_count - extra

    def move_usual_keys(self) -> None:
        for setting, key in _USUAL_KEYS.items():
            if key in self.keys:
                self.config[setting] = same_in_all_layers(self.keys.pop(key))
        self.config.setdefault("rope_theta", 1e4)  # llama.cpp's default for every architecture
        heads = self.config.get("num_attention_heads")
        hidden = self.config.get("hidden_size")
        if type(heads) is int and type(hidden) is int and heads:
            self.config.setdefault("num_key_value_heads", heads)
            self.config.setdefault("head_dim", hidden // heads)

        # No key says these.
        self.config["vocab_size"] = self.tensors["model.embed_tokens.weight"].shape[0]
        biases = (f"model.layers.0.self_attn.{matrix}.bias" for matrix in ("q_proj", "o_proj"))
        self.config["attention_bias"] = any(name in self.tensors for name in biases)
        if "model.layers.0.mlp.up_proj.bias" in self.tensors:
            self.config["mlp_bias"] = True

    def move_rope_scaling(self) -> None:
        present = {setting: key for setting, key in _ROPE_SCALING_KEYS.items() if key in self.keys}
        scaling = {setting: self.keys.pop(key) for setting, key in present.items()}
        for unread in ("rope.scaling.finetuned", "rope.scaling.yarn_attn_factor"):  # by llama.cpp too
            self.keys.pop(unread, None)
        factor = scaling.pop("factor", None) or self.keys.pop("rope.scale_linear", None)  # its older key
        is_scaled = scaling["rope_type"] != "none" if "rope_type" in scaling else bool(factor)
        if is_scaled:
            self.config["rope_scaling"] = {"rope_type": "linear", "factor": factor or 1.0} | scaling

    def unknown_keys(self) -> Json:
        """Those that are left, and that may change a logit."""
        implied = _NEUTRAL_KEYS | {
            "attention.value_length": self.config.get("head_dim"),
            "rope.dimension_count": self.config.get("head_dim"),
            "vocab_size": self.config["vocab_size"],
        }
        return {key: value for key, value in self.keys.items() if value != implied.get(key)}
