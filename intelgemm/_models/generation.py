"""A model's generation config. Each setting is applied, known to change no token, or refused."""

import re
from dataclasses import dataclass
from typing import Any

from intelgemm._base import checks
from intelgemm._base.checks import Json
from intelgemm._files import harmless
from intelgemm._files.checkpoint import Checkpoint
from intelgemm._files.overrides import how_to_drop
from intelgemm._graph.settings import OLDER_SETTINGS
from intelgemm._vocabulary.side_files import GENERATION_CONFIG, side_file
from intelgemm._vocabulary.token_files import TokenFiles

_DRAWING = "temperature", "top_k", "top_p", "min_p"
_PENALTIES = "repetition_penalty", "presence_penalty", "frequency_penalty"
_APPLIED = {*_DRAWING, *_PENALTIES, "do_sample", "max_new_tokens", "stop_strings", "eos_token_id"}
_APPLIED |= {"suppress_tokens", "begin_suppress_tokens", "bad_words_ids"}
# These concern speed, the writing program or the form of a result. `max_length` counts the prompt, and most
# files have it only as an old default.
_NO_EFFECT = re.compile(
    r"(_|output_|return_|assistant_|num_assistant_|cache_).*|(?!forced_).*_token_id|transformers_version"
    r"|max_length|use_cache|chat_format|trust_remote_code|attn_implementation|(disable_)?compile(_config)?"
    r"|low_memory|prefill_chunk_size|prompt_lookup_num_tokens|max_matching_ngram_size|target_lookbehind"
    r"|renormalize_logits|remove_invalid_values|early_stopping|length_penalty|mirostat_(tau|eta)|xtc_threshold"
)
_NEUTRAL_AT_ONE = {"num_beams", "num_beam_groups", "num_return_sequences", "typical_p", "guidance_scale"}
_NEUTRAL_AT_ONE |= {"encoder_repetition_penalty"}


@dataclass(frozen=True)
class TokenRules:
    """Where a model's answers end, and what they never hold."""

    stops: frozenset[int] = frozenset()
    suppressed: tuple[int, ...] = ()
    suppressed_first: tuple[int, ...] = ()  # as an answer's first token
    bad_words: tuple[tuple[int, ...], ...] = ()  # the last token may not follow the others


def setting_names(checkpoint: Checkpoint) -> set[str]:
    """The settings that belong to generation, and not to the model."""
    return {*_APPLIED, *side_file(checkpoint, GENERATION_CONFIG)}


def _settings(checkpoint: Checkpoint) -> Json:
    """The generation settings, with the user's changes."""
    stored = side_file(checkpoint, GENERATION_CONFIG)
    if not stored:
        stored = {name: value for name, value in checkpoint.config.items() if name in OLDER_SETTINGS}
        if stored.get("temperature") == 1:  # transformers wrote all its defaults there
            stored.setdefault("do_sample", False)
    new = {name: value for name, value in checkpoint.overrides.settings.items() if name in _APPLIED}
    if any(new.get(name) is not None for name in _DRAWING):
        new.setdefault("do_sample", True)
    settings = checkpoint.overrides.applied_to(stored, new)
    return {name: value for name, value in settings.items() if value is not None}


def _tokens(name: str, given: Any) -> tuple[int, ...]:
    tokens = given if isinstance(given, list) else [given]
    if not all(type(token) is int for token in tokens):
        raise ValueError(f"{name} must be a token or a list, got {given!r:.80}")
    return tuple(tokens)


def _stops(checkpoint: Checkpoint, settings: Json) -> frozenset[int]:
    sources = settings, checkpoint.config, checkpoint.config.get("text_config")
    named = (source.get("eos_token_id") for source in sources if isinstance(source, dict))
    stops = _tokens("eos_token_id", next((each for each in named if each is not None), []))
    try:
        return frozenset([*stops, *TokenFiles(checkpoint).stops()])
    except (AttributeError, ImportError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"its tokenizer's eos_token, which ends an answer, is not known: {error!s:.200}"
        ) from None


def token_rules(checkpoint: Checkpoint, vocab_size: int) -> TokenRules:
    settings = _settings(checkpoint)

    def in_vocabulary(name: str) -> tuple[int, ...]:
        return tuple(token for token in _tokens(name, settings.get(name, [])) if 0 <= token < vocab_size)

    try:
        listed = checks.of_type("bad_words_ids", settings.get("bad_words_ids", []), list, "a list")
        words = [_tokens("each of bad_words_ids", word) for word in listed]
        stops = _stops(checkpoint, settings)
        words = [word for word in words if len(word) > 1 or not stops.issuperset(word)]  # as in transformers
        return TokenRules(
            stops=stops,
            suppressed=in_vocabulary("suppress_tokens"),
            suppressed_first=in_vocabulary("begin_suppress_tokens"),
            bad_words=tuple(word for word in words if 0 <= word[-1] < vocab_size),
        )
    except (TypeError, ValueError) as error:
        raise ValueError(f"{checkpoint.place}: {error}") from None


def _changes_tokens(name: str, value: Any) -> bool:
    is_neutral = not value or (name in _NEUTRAL_AT_ONE and value == 1)
    return not (is_neutral or _NO_EFFECT.fullmatch(name) or harmless.says_origin(name, value))


def default_options(checkpoint: Checkpoint) -> Json:
    """The model's own defaults, under the names that `LLM.generate` has."""
    settings = _settings(checkpoint)
    for name, value in settings.items():
        if name not in _APPLIED and _changes_tokens(name, value):
            problem = f"the generation setting {name:.60} = {value!r:.40} is not applied"
            raise ValueError(f"{checkpoint.place}: {problem}; {how_to_drop(name)}")
    options = {name: settings[name] for name in (*_DRAWING, *_PENALTIES) if name in settings}
    draws = settings.get("do_sample", any(name in settings for name in _DRAWING))
    options["temperature"] = settings.get("temperature", 1.0) if draws else 0.0
    renamed = {"max_tokens": "max_new_tokens", "stop": "stop_strings"}
    return options | {ours: settings[theirs] for ours, theirs in renamed.items() if theirs in settings}
