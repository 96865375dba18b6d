"""A transformers model as its checkpoint describes it, with no memory for its parameters."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from intelgemm._base import checks
from intelgemm._files import audit, names
from intelgemm._files.shards import Shards
from intelgemm._layers import tensors

_OTHER_HEADS = re.compile("Classification|QuestionAnswering|MultipleChoice|Reward")


@contextmanager
def _parameters_without_memory() -> Iterator[None]:
    """Buffers stay real, because a checkpoint does not hold computed ones such as rotary frequencies."""
    thread = threading.get_ident()

    def to_meta(module: nn.Module, name: str, value: nn.Parameter) -> Any:
        ours = threading.get_ident() == thread and not value.is_meta
        return nn.Parameter(value.to("meta"), value.requires_grad) if ours else None

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


def _untie_a_stored_head(checkpoint: Shards, model: Any) -> None:
    """As in transformers, a head that the file holds wins over the setting that ties it."""
    head: Any = model.get_output_embeddings()
    matrices = checkpoint.matrices()
    if head is None or id(head.weight) != id(getattr(model.get_input_embeddings(), "weight", None)):
        return
    stored = [next(filter(kind, matrices), None) for kind in (names.is_head, names.is_token_embedding)]
    tops = [checkpoint.weight(name).floats(slice(256)) for name in stored if name]
    if len(tops) == 2 and not np.array_equal(tops[0], tops[1]):
        head.weight = nn.Parameter(torch.empty_like(head.weight))
        model.config.tie_word_embeddings = model.config.is_encoder_decoder  # which scales its logits by it


def _keep_in_float32(model: Any, dtype: torch.dtype) -> None:
    """Some modules would overflow float16, and some need more than bfloat16's precision."""
    patterns = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if dtype == torch.float16:
        patterns += getattr(model, "_keep_in_fp32_modules", None) or ()
    for name, value in (*model.named_parameters(), *model.named_buffers()):
        if value.is_floating_point() and any(re.search(pattern, name) for pattern in patterns):
            value.data = value.data.float()


def _factory(checkpoint: Shards, config: Any) -> Any:
    """The `AutoModel` class that makes this model with its language head."""
    import transformers

    factories: list[Any] = [transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText]
    classes = config.architectures or ()
    if config.is_encoder_decoder:
        factories[0] = transformers.AutoModelForSeq2SeqLM
    elif any(name.endswith("ConditionalGeneration") for name in classes):
        factories.reverse()  # or the first would leave out its encoder of images
    factory = next((each for each in factories if type(config) in each._model_mapping), None)
    other_heads = list(filter(_OTHER_HEADS.search, classes))
    if other_heads or not factory:
        kind = other_heads[0] if other_heads else f"{checkpoint.config['model_type']} model"
        advice = "use transformers, and then quantize"
        raise ValueError(f"{checkpoint.place} is a {kind}, and no language model: {advice}")
    return factory


def empty_model(checkpoint: Shards, dtype: torch.dtype | None, **options: Any) -> Any:
    with checks.importing("torch", "from_pretrained"):
        import transformers
    place = checkpoint.place
    model_type = checkpoint.config.get("model_type")
    config_path = place.fetch("config.json")
    if model_type not in transformers.CONFIG_MAPPING or not config_path:
        raise ValueError(f"{place} needs a config.json with a model_type of transformers, got {model_type!r}")
    settings = audit.without_quantization(
        transformers.PreTrainedConfig.get_config_dict(config_path.parent)[0]
    )
    config = transformers.CONFIG_MAPPING[model_type].from_dict(settings)
    factory = _factory(checkpoint, config)
    dtype = dtype or (config.dtype if config.dtype in tensors.DTYPE_CODES else torch.float32)
    with _parameters_without_memory():
        model = factory.from_config(config, dtype=dtype, **options)
    _untie_a_stored_head(checkpoint, model)
    _keep_in_float32(model, dtype)

    generation_path = place.fetch("generation_config.json")
    if generation_path:
        model.generation_config = transformers.GenerationConfig.from_pretrained(generation_path.parent)
    else:  # an older config.json has the sampling settings, which its class drops
        model.generation_config = transformers.GenerationConfig.from_model_config(settings | config.to_dict())
    return model.eval()
