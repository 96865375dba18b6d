"""Rotary position embedding (RoPE): its frequencies, and the scalings that stretch a model's context."""

from dataclasses import dataclass, replace
from math import ceil, floor, log, tau

import numpy as np

from intelgemm import _core
from intelgemm._files.names import SLIDING
from intelgemm._graph.model import Model
from intelgemm._graph.settings import Settings
from intelgemm._graph.steps import Loaded, Step, Wires
from intelgemm._graph.tensors import Vector, Weights
from intelgemm._graph.values import Value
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
    stretch = scaling.number("factor", low=0.1)
    return replace(plain, frequencies=plain.frequencies * (kept + (1 - kept) / stretch))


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
    scaling.skip("finetuned", "attn_factor")  # R1-0528-Qwen3-8B has the second, which no engine reads
    frequencies = plain.frequencies * (1 - slowed + slowed / stretch)
    context = max(plain.context, int(stretch * trained))
    return Rotary(frequencies, context, scaling.number("attention_factor", factor), magnitude(overall) ** 2)


def _long(plain: Rotary, model: Model, scaling: Settings, trained: int) -> Rotary:
    """transformers takes the long factors for any call that ends past `trained`. Here the context decides."""
    model.default_context = trained
    name = "long_factor" if (model.wanted_context or 0) > trained else "short_factor"
    divisors, pairs = scaling.items(name), len(plain.frequencies)
    if len(divisors) != pairs or not all(type(each) in (int, float) and each >= 0.1 for each in divisors):
        raise scaling.error(f"{name} must be {pairs} numbers from 0.1 on, got {divisors!r:.60}")
    scaling.skip("long_factor", "short_factor")
    stretch = max(scaling.number("factor", plain.context / trained), 1)
    factor = scaling.number("attention_factor", (1 + log(stretch) / log(max(trained, 2))) ** 0.5)
    return Rotary(plain.frequencies / divisors, plain.context, factor)


def _scaled(plain: Rotary, model: Model, scaling: Settings, base: float) -> Rotary:
    kinds = "default", "linear", "llama3", "yarn", "longrope", "su", "proportional"
    kind = scaling.choice("rope_type" if "rope_type" in scaling else "type", kinds, "default")
    scaling.skip("type")
    trained = plain.context
    for source in (scaling, model.settings):
        trained = source.size("original_max_position_embeddings", trained, high=1 << 40)
    if kind == "linear":
        factor = scaling.number("factor", low=0.1)
        context = plain.context if model.states_scaled_context else max(plain.context, int(trained * factor))
        return Rotary(plain.frequencies / factor, context)
    if kind == "proportional":  # only the first pairs turn
        pairs = np.arange(len(plain.frequencies))
        turns = pairs < int(scaling.number("partial_rotary_factor", 1) * len(pairs))
        return replace(plain, frequencies=plain.frequencies * turns / scaling.number("factor", 1, low=0.1))
    if kind in ("longrope", "su") or (kind == "yarn" and "long_factor" in scaling):  # Phi-3's older names
        return _long(plain, model, scaling, trained)
    if kind == "llama3":
        return _llama3(plain, scaling, trained)
    return _yarn(plain, scaling, trained, base) if kind == "yarn" else plain


def _scaling(settings: Settings, layer_type: str) -> Settings:
    """Where old and new spellings meet, transformers' choice wins. The old one is not for sliding layers."""
    if "rope_scaling" in settings and layer_type != SLIDING:
        if not layer_type:
            settings.skip("rope_parameters")
        return settings.group("rope_scaling")
    parameters = settings.group("rope_parameters")
    return parameters.group(layer_type) if layer_type else parameters


class _RotaryEmbedding(Step):
    kind = "embedding"

    def __init__(self, model: Model, rotary: Rotary, slides: bool) -> None:
        self._settings, self._rotary = model.settings, rotary
        divisors = Vector("rope_freqs.weight", len(rotary.frequencies))  # how GGUF stores some scalings
        self._divisors = [divisors] if divisors.name in model.root and not slides else []
        super().__init__(tensors=self._divisors)

    def load(self, weights: Weights, wires: Wires) -> Loaded:
        frequencies = self._rotary.frequencies
        with _core.DefaultFloatMode():
            for divisors in map(weights.vector, self._divisors):
                if divisors.min() < 0.1:
                    raise self._settings.error(f"rope_freqs.weight cannot hold {divisors.min()}")
                frequencies = frequencies / divisors
            rounded = frequencies.astype(np.float32).tolist()
        return Loaded(_core.RotaryEmbedding(rounded, self._rotary.factor, wires.outputs[0]))


class Turns(Value):
    """The cosines and sines of each token's position, for `rope`."""

    def __init__(self, model: Model, rotary: Rotary, slides: bool = False) -> None:
        super().__init__(1, 2 * len(rotary.frequencies), step := _RotaryEmbedding(model, rotary, slides))
        step.outputs.append(self)
        self.latent_factor = rotary.latent_factor


def read_rotary(
    model: Model, size: int, *, context: int, base: float = 1e4, layer_type: str = "", part: float = 0
) -> Turns:
    """For heads of `size` values. `context` and `base` are defaults.

    `part` is the default share of those values that turn, for a model that has a setting for it.
    `layer_type` is for a model whose kinds of layers differ in their RoPE.
    """
    settings, slides = model.settings, layer_type == SLIDING
    scaling, whole = _scaling(settings, layer_type), size
    scaling.skip("mrope_section", "mrope_interleaved")  # they tell an image's rows from its columns
    if part:
        size = settings.size("rotary_dim", int(whole * part))
        for source in (settings, scaling):
            if "partial_rotary_factor" in source:
                size = int(whole * source.number("partial_rotary_factor"))
    if size % 2 or not 0 < size <= whole:
        raise settings.error(f"RoPE turns pairs of values, so a head of {whole} cannot have {size} that turn")
    base = scaling.number("rope_theta", base if slides else settings.number("rope_theta", base), low=1.001)
    context = settings.size("max_position_embeddings", context, high=1 << 40)
    rotary = _scaled(Rotary(base ** (-np.arange(0, size, 2) / size), context), model, scaling, base)
    model.context = min(max(model.context, rotary.context), _core.MAX_POSITIONS)
    if "dual_chunk_attention_config" in settings:  # within one chunk, such attention is plain
        chunks = settings.group("dual_chunk_attention_config")
        chunks.skip("local_size", "sparse_attention_config")
        for name in ("chunk_size", "original_max_position_embeddings"):
            model.context = min(model.context, chunks.size(name, model.context, high=1 << 40))
    return Turns(model, rotary, slides)
