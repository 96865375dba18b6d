"""Finds the text model in a checkpoint, which may wrap it together with encoders for images or sound."""

import re
from collections.abc import Container
from typing import Any

from intelgemm._graph.settings import Settings

# For each wrapper, the settings that its text_config may leave out.
_GEMMA3 = {"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26}
_TYPES = {"gemma4": "gemma4_text", "kimi_k25": "deepseek_v3", "mistral3": "mistral"}
_TYPES |= {"qwen3_5": "qwen3_5_text", "qwen3_5_moe": "qwen3_5_moe_text"}
WRAPPERS: dict[str, dict[str, Any]] = {wrapper: {"model_type": kind} for wrapper, kind in _TYPES.items()}
WRAPPERS["gemma3"] = {"model_type": "gemma3_text", "num_attention_heads": 8} | _GEMMA3
_OTHER_SETTING = re.compile(r"vision|audio|image|video|media|project|^mm_|spatial|_index$")
_OTHER_PARTS = "vision_tower|visual|audio_tower|(multi_modal|mm)_projector|embed_vision|embed_audio|mtp"
_BODIES = "model.language_model", "language_model.model"


def is_beside_the_text_model(tensor: str) -> bool:
    """`mtp` is Qwen's layer for guessing tokens further ahead."""
    return bool(re.match(rf"(model\.)?({_OTHER_PARTS})\.", tensor))


def text_settings(place: object, config: dict[str, Any]) -> Settings:
    outer = Settings(place, config)
    if not isinstance(kind := config.get("model_type"), str) or kind not in WRAPPERS:
        return outer
    inner = WRAPPERS[kind] | outer.group("text_config").values
    outer.group("text_config").skip(*inner)
    outer.skip("model_type", "tie_word_embeddings", *filter(_OTHER_SETTING.search, config))
    outer.expect(**{name: value for name, value in inner.items() if name != "model_type"})
    if all(str(name).endswith("ForConditionalGeneration") for name in outer.items("architectures")):
        inner.pop("architectures", None)
    else:
        inner["architectures"] = config["architectures"]
    outer.require_all_read()
    if kind == "gemma3":  # transformers' wrapper does not apply it
        inner.pop("final_logit_softcapping", None)
    return Settings(place, inner)


def renamed_modules(stored: Container[str]) -> dict[str, str]:
    """Where this checkpoint has the modules that a plain text model calls `model` and `lm_head`."""
    body = next((name for name in _BODIES if f"{name}.embed_tokens.weight" in stored), "model")
    renamed = {"model": body}
    if "language_model.lm_head.weight" in stored:
        renamed["lm_head"] = "language_model.lm_head"
    if f"{body}.blocks.0.input_layernorm.weight" in stored:  # as transformers saves Kimi K2.5
        renamed[f"{body}.layers"] = f"{body}.blocks"
    return renamed
