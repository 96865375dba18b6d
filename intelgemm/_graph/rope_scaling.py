"""The ways in which a model stretches its context, by changing the frequencies of its RoPE."""

from dataclasses import dataclass, replace
from math import ceil, floor, log, tau

import numpy as np

from intelgemm._graph.model import Model
from intelgemm._graph.settings import Settings
from intelgemm._layers.dtypes import Array

_KINDS = "default", "linear", "llama3", "yarn", "longrope", "su", "proportional"


@dataclass(frozen=True, kw_only=True)
class Rope:
    base: float
    frequencies: Array  # radians a position, for each pair of a head's floats
    context: int  # the positions that the model can take
    factor: float = 1.0  # of the rotated floats
    latent_score_factor: float = 1.0  # of all the scores, in latent attention alone
    trained: int = 0  # the context before any scaling
    growth: float = 0.0  # `factor` grows by this times the log of the trained lengths that have begun


def _linear(plain: Rope, scaling: Settings, trained: int, context_is_scaled: bool) -> Rope:
    stretch = scaling.number("factor", low=0.1)
    context = plain.context if context_is_scaled else max(plain.context, int(trained * stretch))
    return replace(plain, frequencies=plain.frequencies / stretch, context=context)


def _proportional(plain: Rope, scaling: Settings) -> Rope:
    """Only the first pairs rotate."""
    pairs = len(plain.frequencies)
    rotates = np.arange(pairs) < int(scaling.number("partial_rotary_factor", 1) * pairs)
    return replace(plain, frequencies=plain.frequencies * rotates / scaling.number("factor", 1, low=0.1))


def _llama3(plain: Rope, scaling: Settings, trained: int) -> Rope:
    low = scaling.number("low_freq_factor")
    high = scaling.number("high_freq_factor")
    if high < low:
        raise scaling.error(f"high_freq_factor, {high}, must not be below low_freq_factor, {low}")
    revolutions = trained * plain.frequencies / tau
    kept = np.clip((revolutions - low) / max(high - low, 1e-9), 0, 1)
    stretch = scaling.number("factor", low=0.1)
    return replace(plain, frequencies=plain.frequencies * (kept + (1 - kept) / stretch))


def _yarn(plain: Rope, scaling: Settings, trained: int) -> Rope:
    stretch = scaling.number("factor", plain.context / trained, low=0.1)
    pairs = len(plain.frequencies)

    def pair_with(revolutions: float) -> float:
        """The pair that makes so many revolutions within the trained length."""
        return pairs * log(trained / (tau * revolutions)) / log(plain.base)

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * log(max(stretch, 1))

    # The fast pairs stay as they are, the slow ones are stretched, and those between are blended.
    first = pair_with(scaling.number("beta_fast", 0, low=0) or 32)
    last = pair_with(scaling.number("beta_slow", 0, low=0) or 1)
    if scaling.flag("truncate", True):
        first = floor(first)
        last = ceil(last)
    first = max(first, 0)
    last = min(last, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0, 1)

    mscale = scaling.number("mscale", 0, low=0)
    mscale_all = scaling.number("mscale_all_dim", 0, low=0)
    factor = magnitude(mscale) / magnitude(mscale_all) if mscale and mscale_all else magnitude(1)
    scaling.skip("finetuned", "attn_factor")  # R1-0528-Qwen3-8B has the second, which no engine reads
    return replace(
        plain,
        frequencies=plain.frequencies * (1 - slowed + slowed / stretch),
        context=max(plain.context, int(stretch * trained)),
        factor=scaling.number("attention_factor", factor),
        latent_score_factor=magnitude(mscale_all) ** 2,
    )


def _longrope(plain: Rope, scaling: Settings, trained: int, model: Model) -> Rope:
    """transformers takes the long factors for any call that ends past `trained`. Here the context decides."""
    model.default_context = trained
    name = "long_factor" if (model.wanted_context or 0) > trained else "short_factor"
    divisors = scaling.items(name)
    pairs = len(plain.frequencies)
    if len(divisors) != pairs or not all(type(each) in (int, float) and each >= 0.1 for each in divisors):
        raise scaling.error(f"{name} must be {pairs} numbers from 0.1 on, got {divisors!r:.60}")
    scaling.skip("long_factor", "short_factor")
    stretch = max(scaling.number("factor", plain.context / trained), 1)
    factor = scaling.number("attention_factor", (1 + log(stretch) / log(max(trained, 2))) ** 0.5)
    return replace(plain, frequencies=plain.frequencies / divisors, factor=factor)


def scaled(plain: Rope, scaling: Settings, model: Model, context_is_scaled: bool) -> Rope:
    """Applies the scaling that the settings name, if any."""
    kind = scaling.choice("rope_type" if "rope_type" in scaling else "type", _KINDS, "default")
    scaling.skip("type")
    if kind == "su" or (kind == "yarn" and "long_factor" in scaling):  # its older names
        kind = "longrope"
    trained = plain.context
    for source in (scaling, model.settings):
        trained = source.size("original_max_position_embeddings", trained, high=1 << 40)
    plain = replace(plain, trained=trained)
    match kind:
        case "linear":
            return _linear(plain, scaling, trained, context_is_scaled)
        case "proportional":
            return _proportional(plain, scaling)
        case "llama3":
            return _llama3(plain, scaling, trained)
        case "yarn":
            return _yarn(plain, scaling, trained)
        case "longrope":
            return _longrope(plain, scaling, trained, model)
    return plain
