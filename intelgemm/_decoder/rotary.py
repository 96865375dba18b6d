"""The frequencies of rotary position embedding (RoPE), with the scalings that stretch a model's context."""

from dataclasses import dataclass, replace
from math import ceil, floor, log, tau

import numpy as np

from intelgemm import _core
from intelgemm._decoder.settings import Settings
from intelgemm._layers.dtypes import Array


@dataclass(frozen=True)
class Rotary:
    frequencies: Array  # radians a position, for each pair of a head's values
    context: int  # the positions that the model can take
    factor: float = 1.0  # of the rotated values
    latent_factor: float = 1.0  # of all the scores, in latent attention alone


def _llama3(plain: Rotary, scaling: Settings, trained: int) -> Rotary:
    low, high = scaling.number("low_freq_factor"), scaling.number("high_freq_factor")
    if high < low:
        raise scaling.error(f"high_freq_factor, {high}, must not be below low_freq_factor, {low}")
    kept = np.clip((trained * plain.frequencies / tau - low) / max(high - low, 1e-9), 0, 1)
    return replace(
        plain, frequencies=plain.frequencies * (kept + (1 - kept) / scaling.number("factor", low=0.1))
    )


def _yarn(plain: Rotary, scaling: Settings, trained: int, base: float) -> Rotary:
    stretch, pairs = scaling.number("factor", plain.context / trained, low=0.1), len(plain.frequencies)

    def pair_that_turns(name: str, default: float) -> float:
        """The pair that makes so many turns within the trained length."""
        return pairs * log(trained / (tau * (scaling.number(name, 0, low=0) or default))) / log(base)

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * log(max(stretch, 1))

    first, last = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if scaling.flag("truncate", True):
        first, last = floor(first), ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0, 1)
    own, overall = scaling.number("mscale", 0, low=0), scaling.number("mscale_all_dim", 0, low=0)
    factor = magnitude(own) / magnitude(overall) if own and overall else magnitude(1)
    scaling.skip("finetuned")
    return Rotary(
        plain.frequencies * (1 - slowed + slowed / stretch),
        max(plain.context, int(stretch * trained)),
        scaling.number("attention_factor", factor),
        magnitude(overall) ** 2,
    )


def read_rotary(settings: Settings, size: int, default_context: int, default_base: float) -> Rotary:
    """For heads of which `size` values turn. Where old and new spellings meet, transformers' choice wins."""
    if size % 2:
        raise settings.error(f"RoPE turns pairs of values, so a head cannot have {size}")
    if "rope_scaling" in settings:
        settings.skip("rope_parameters")
    scaling = settings.group("rope_scaling" if "rope_scaling" in settings else "rope_parameters")
    base = scaling.number("rope_theta", settings.number("rope_theta", default_base), low=1.001)
    context = settings.size("max_position_embeddings", default_context, high=1 << 40)
    rotary = Rotary(base ** (-np.arange(0, size, 2) / size), context)
    kind = scaling.choice(
        "rope_type" if "rope_type" in scaling else "type", ("default", "linear", "llama3", "yarn"), "default"
    )
    scaling.skip("type")
    trained = context
    for source in (scaling, settings):
        trained = source.size("original_max_position_embeddings", trained, high=1 << 40)
    if kind == "linear":
        rotary = replace(rotary, frequencies=rotary.frequencies / scaling.number("factor", low=0.1))
    elif kind == "llama3":
        rotary = _llama3(rotary, scaling, trained)
    elif kind == "yarn":
        rotary = _yarn(rotary, scaling, trained, base)
    return replace(rotary, context=min(rotary.context, _core.MAX_POSITIONS))
