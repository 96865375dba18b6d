"""Finds the text model in a checkpoint, which may wrap it together with encoders for images or sound."""

import re
from collections.abc import Container

from intelgemm._base.checks import Json
from intelgemm._graph.settings import Settings
from intelgemm._models.family import Family

_ENCODERS_SETTING = re.compile(r"vision|audio|image|video|media|project|^mm_|spatial|_index$")
_BODIES = "model.language_model", "language_model.model"


def with_defaults(text_config: Json, family: Family) -> Json:
    assert family.wrapper
    return {"model_type": family.model_type, **family.wrapper.defaults, **text_config}


def unwrapped(place: object, config: Json, family: Family) -> Settings:
    """The text model's settings. Those of the wrapper must concern only its encoders, or repeat them."""
    wrapper = family.wrapper
    assert wrapper
    outer = Settings(place, config)
    text_config = outer.group("text_config")
    inner = with_defaults(text_config.values, family)
    text_config.skip(*inner)  # the architecture will read them
    outer.skip("model_type", "tie_word_embeddings", "language_model_only")
    outer.skip(*filter(_ENCODERS_SETTING.search, config))
    outer.expect(**{name: value for name, value in inner.items() if name != "model_type"})
    if all(str(name).endswith("ForConditionalGeneration") for name in outer.items("architectures")):
        inner.pop("architectures", None)
    else:  # it has another head, for which it will be refused
        inner["architectures"] = config["architectures"]
    outer.require_all_read()
    return Settings(place, {name: value for name, value in inner.items() if name not in wrapper.ignored})


def renamed_modules(stored: Container[str], family: Family) -> dict[str, str]:
    """Where a checkpoint has what a plain text model calls `model`, `model.layers` and `lm_head`."""
    body = next((name for name in _BODIES if f"{name}.embed_tokens.weight" in stored), "model")
    renamed = {"model": body}
    if "language_model.lm_head.weight" in stored:
        renamed["lm_head"] = "language_model.lm_head"
    for name in family.layer_lists:
        if f"{body}.{name}.0.input_layernorm.weight" in stored:
            renamed[f"{body}.layers"] = f"{body}.{name}"
    return renamed
