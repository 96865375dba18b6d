"""From a checkpoint to a network. All that can be wrong with it is found before the long work."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from intelgemm._checkpoints.checkpoint import Checkpoint, Options
from intelgemm._decoder.architectures import ARCHITECTURES
from intelgemm._decoder.blueprint import Blueprint, Network
from intelgemm._decoder.settings import Settings
from intelgemm._decoder.tensors import Progress, Tensors

# Takes the number of tensors, and gives what to call as each one starts to load.
ProgressBar = Callable[[int], AbstractContextManager[Progress]]


def no_bar(total: int) -> AbstractContextManager[Progress]:
    return nullcontext(lambda name: None)


def design(settings: Settings, tensors: Tensors) -> Callable[[], Network]:
    """Returns the function that loads the network."""
    architecture = ARCHITECTURES[settings.choice("model_type", ARCHITECTURES)]
    for name in settings.items("architectures"):
        if not str(name).endswith("ForCausalLM"):
            raise settings.error(f"it is a {name!s:.80}, and the decoder runs language models")
    architecture(model := Blueprint(settings, tensors))
    load = model.finish()
    settings.require_all_read()
    return load


def load_network(checkpoint: Checkpoint, options: Options, bar: ProgressBar = no_bar) -> Network:
    if not checkpoint.settings:
        raise ValueError(f"{checkpoint.place} has no config.json, which a decoder needs beside the weights")
    checkpoint.check_settings()
    load = design(Settings(checkpoint.place, checkpoint.settings), tensors := Tensors(checkpoint, options))
    tensors.require_all_wanted()
    checkpoint.require_room(tensors.team, tensors.least_bytes())
    checkpoint.require_room(tensors.team, tensors.check_shapes())
    with bar(tensors.loads) as tensors.progress:
        return load()


def stop_tokens(checkpoint: Checkpoint) -> frozenset[int]:
    stops: Any = checkpoint.side_file("generation_config.json").get("eos_token_id")
    stops = checkpoint.config.get("eos_token_id") if stops is None else stops
    stops = stops if isinstance(stops, list) else [] if stops is None else [stops]
    if not all(type(token) is int for token in stops):
        raise ValueError(
            f"{checkpoint.place}: eos_token_id must be a token or a list of them, got {stops!r:.80}"
        )
    return frozenset(stops)
