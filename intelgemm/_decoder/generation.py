"""Generating: where an answer ends, how its tokens are drawn, and guesses at the next ones."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from math import log
from secrets import randbits
from typing import Any

from intelgemm._base import checks
from intelgemm._checkpoints import audit
from intelgemm._checkpoints.checkpoint import Checkpoint
from intelgemm._checkpoints.token_files import TokenFiles

_SAMPLING = "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"
# `max_length` counts the prompt, and most files have it only as an old default.
_KNOWN = {*_SAMPLING, "do_sample", "temperature", "max_new_tokens", "max_length", "use_cache", "chat_format"}
_KNOWN |= {"transformers_version", "cache_implementation", "trust_remote_code"}
_NO_EFFECT = "_|output_|return_|(?!forced_).*_token_id$"
_NEUTRAL_AT_ONE = "num_beams", "num_beam_groups", "num_return_sequences", "typical_p", "length_penalty"
# Before there was a generation_config.json, these stood in config.json.
OLDER_SETTINGS = """max_length min_length do_sample early_stopping top_k top_p temperature diversity_penalty
repetition_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size forced_bos_token_id forced_eos_token_id
""".split()
OLDER_SETTINGS += _NEUTRAL_AT_ONE
_MAX_DRAFT, _MAX_TOP_K = 15, 1 << 60


def stop_tokens(checkpoint: Checkpoint) -> frozenset[int]:
    stops: Any = checkpoint.side_file("generation_config.json").get("eos_token_id")
    for config in (checkpoint.config, checkpoint.config.get("text_config")):
        stops = config.get("eos_token_id") if stops is None and isinstance(config, dict) else stops
    stops = stops if isinstance(stops, list) else [] if stops is None else [stops]
    if not all(type(token) is int for token in stops):
        raise ValueError(f"{checkpoint.place}: eos_token_id must be a token or a list, got {stops!r:.80}")
    try:
        return frozenset(stops + TokenFiles(checkpoint).stops())
    except (AttributeError, ImportError, KeyError, TypeError, ValueError) as error:  # a decoder needs no text
        audit.warn(checkpoint.place, f"its tokenizer's eos_token may not end an answer: {error!s:.200}")
        return frozenset(stops)


def default_options(checkpoint: Checkpoint) -> dict[str, Any]:
    """Under the names that `LLM.generate` has. It warns of the settings that it has no option for."""
    older = {name: own for name, own in checkpoint.config.items() if name in OLDER_SETTINGS}
    config = checkpoint.side_file("generation_config.json") or older
    config = {name: value for name, value in config.items() if value is not None}
    odd = [name for name in config if name not in _KNOWN and not re.match(_NO_EFFECT, name)]
    odd = [name for name in odd if config[name] and (name not in _NEUTRAL_AT_ONE or config[name] != 1)]
    if unknown := [f"{name} = {config[name]!r:.40}" for name in odd]:
        audit.warn(checkpoint.place, f"the generation setting {checks.listed(unknown)} is not applied")
    options = {name: config[name] for name in _SAMPLING if name in config}
    options["temperature"] = config.get("temperature", 1.0) if config.get("do_sample") else 0.0
    return options | {"max_tokens": config.get("max_new_tokens")}


@dataclass
class Sampling:
    """The fields are the arguments of `Decoder.generate`. cpp/decoder/sampler.h applies them."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    seed: Any = None
    repetition_penalty: float = 1.0
    draft: int = 0
    min_p: float = 0.0

    def __post_init__(self) -> None:
        self.temperature = checks.real("temperature", self.temperature, 0, 1e6)
        self.top_k = _MAX_TOP_K if self.top_k is None else checks.integer("top_k", self.top_k, 1, _MAX_TOP_K)
        self.top_p = 1.0 if self.top_p is None else checks.real("top_p", self.top_p, 0, 1)
        self.repetition_penalty = checks.real("repetition_penalty", self.repetition_penalty, 1e-6, 1e6)
        self.log_min_p = log(checks.real("min_p", self.min_p, 0, 1) or 1e-100)
        self.seed = checks.integer("seed", randbits(64) if self.seed is None else self.seed, 0, (1 << 64) - 1)
        self.draft = checks.integer("draft", self.draft, 0, _MAX_DRAFT)
        if self.draft and self.temperature != 0:
            raise ValueError(f"draft needs a temperature of 0, got {self.temperature}")


class Drafter:
    """Guesses that the text goes on as it did the last time that its latest few tokens appeared."""

    _LENGTHS = (3, 2)

    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._next_after: dict[tuple[int, ...], int] = {}  # the position that followed each run of tokens

    def note(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            for length in self._LENGTHS:
                self._next_after[tuple(self._tokens[-length:])] = len(self._tokens)
            self._tokens.append(token)

    def guess(self, most: int) -> list[int]:
        for length in self._LENGTHS:
            if start := self._next_after.get(tuple(self._tokens[-length:])):
                return (self._tokens[start : start + most] * most)[:most]  # a loop goes round again
        return []
