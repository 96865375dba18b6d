"""What a checkpoint says about generating: where an answer ends, and how its tokens are drawn."""

from typing import Any

from intelgemm._base.checks import listed
from intelgemm._checkpoints import audit
from intelgemm._checkpoints.checkpoint import Checkpoint

_SAMPLING = "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"
# `max_length` counts the prompt, and most files have it only as an old default.
_KNOWN = {
    *(*_SAMPLING, "do_sample", "temperature", "max_new_tokens", "max_length", "use_cache"),
    *("transformers_version", "cache_implementation", "trust_remote_code", "chat_format"),
}
_NEUTRAL_AT_ONE = "num_beams", "num_beam_groups", "num_return_sequences", "typical_p", "length_penalty"


def _named_stop(checkpoint: Checkpoint) -> list[int]:
    """The tokenizer's own, which the model's settings may lack."""
    config = checkpoint.side_file("tokenizer_config.json")
    name = config.get("eos_token")
    if not (name := name.get("content") if isinstance(name, dict) else name):
        return []
    try:
        known = {each["content"]: int(id) for id, each in config.get("added_tokens_decoder", {}).items()}
        if name not in known and checkpoint.place.fetch("tokenizer.json"):
            added = checkpoint.side_file("tokenizer.json").get("added_tokens", [])
            known = {each["content"]: int(each["id"]) for each in added}
        return [known[name]] if name in known else []
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"{checkpoint.place}: its tokenizer's added tokens are malformed: {error}") from None


def stop_tokens(checkpoint: Checkpoint) -> frozenset[int]:
    stops: Any = checkpoint.side_file("generation_config.json").get("eos_token_id")
    for config in (checkpoint.config, checkpoint.config.get("text_config")):
        stops = config.get("eos_token_id") if stops is None and isinstance(config, dict) else stops
    stops = stops if isinstance(stops, list) else [] if stops is None else [stops]
    if not all(type(token) is int for token in stops):
        raise ValueError(
            f"{checkpoint.place}: eos_token_id must be a token or a list of them, got {stops!r:.80}"
        )
    return frozenset(stops + ([] if checkpoint.names_all_its_stops else _named_stop(checkpoint)))


def default_options(checkpoint: Checkpoint) -> dict[str, Any]:
    """Under the names that `LLM.generate` has. It warns of the settings that it has no option for."""
    config = checkpoint.side_file("generation_config.json")
    config = {name: value for name, value in config.items() if value is not None}
    if unknown := [
        f"{name} = {value!r:.40}"
        for name, value in config.items()
        if value and (name not in _NEUTRAL_AT_ONE or value != 1)
        if not (name in _KNOWN or name.startswith(("_", "output_", "return_")) or name.endswith("_token_id"))
    ]:
        audit.warn(checkpoint.place, f"the generation setting {listed(unknown)} is not applied")
    options = {name: config[name] for name in _SAMPLING if name in config}
    options["temperature"] = config.get("temperature", 1.0) if config.get("do_sample") else 0.0
    return options | {"max_tokens": config.get("max_new_tokens")}
