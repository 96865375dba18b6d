"""Rotary position embedding (RoPE): the table of cosines and sines for each token's position."""

from collections.abc import Iterable
from dataclasses import replace
from math import log

import numpy as np

from intelgemm import _core
from intelgemm._files.names import SLIDING
from intelgemm._graph.model import Model
from intelgemm._graph.rope_scaling import Rope, scaled
from intelgemm._graph.settings import Settings
from intelgemm._graph.step import Bound, Step, Wires
from intelgemm._graph.values import Value
from intelgemm._weights.parameters import Parameter, Vector
from intelgemm._weights.stores import PackedWeights

_DIVISORS = "rope_freqs.weight"  # how GGUF stores some scalings


class _RotaryEmbedding(Step):
    kind = "embedding"

    def __init__(self, settings: Settings, rope: Rope, divisors: Vector | None, ahead: int) -> None:
        super().__init__()
        self._settings = settings
        self._rope = rope
        self._divisors = divisors
        self._ahead = ahead

    def parameters(self) -> Iterable[Parameter]:
        return [self._divisors] if self._divisors else []

    def bind(self, weights: PackedWeights, wires: Wires) -> Bound:
        frequencies = self._rope.frequencies
        with _core.DefaultFloatMode():
            if self._divisors:
                divisors = weights.vectors[self._divisors]
                if divisors.min() < 0.1:
                    raise self._settings.error(f"{_DIVISORS} cannot hold {divisors.min()}")
                frequencies = frequencies / divisors
            rounded = frequencies.astype(np.float32).tolist()
        period = min(self._rope.trained, _core.MAX_POSITIONS)
        periods = -(-min(self._rope.context, _core.MAX_POSITIONS) // period) if self._rope.growth else 1
        factors = [self._rope.factor * (1 + self._rope.growth * log(1 + past)) for past in range(periods)]
        return Bound(_core.RotaryEmbedding(rounded, factors, period, wires.outputs[0], self._ahead))

    def growing(self, growth: float) -> "RopeTable":
        rope = replace(self._rope, growth=growth)
        return RopeTable(_RotaryEmbedding(self._settings, rope, self._divisors, self._ahead), rope)


class RopeTable(Value):
    """The cosines and sines of each token's position, for `rope`."""

    def __init__(self, step: _RotaryEmbedding, rope: Rope) -> None:
        super().__init__(1, 2 * len(rope.frequencies), step)
        step.outputs.append(self)
        self.latent_score_factor = rope.latent_score_factor
        self.step = step


def _scaling_settings(settings: Settings, layer_type: str) -> Settings:
    """Where old and new spellings meet, transformers' choice wins. The old one is not for sliding layers."""
    if "rope_scaling" in settings and layer_type != SLIDING:
        if not layer_type:
            settings.skip("rope_parameters")
        return settings.group("rope_scaling")
    parameters = settings.group("rope_parameters")
    return parameters.group(layer_type) if layer_type else parameters


def read_growing_queries(settings: Settings, table: RopeTable) -> RopeTable:
    """The table for queries that grow with their position, as in Llama 4. All of a head must rotate."""
    growth = _scaling_settings(settings, "").number("llama_4_scaling_beta", 0, low=0)
    return table.step.growing(growth) if growth else table


def _rotated_size(settings: Settings, scaling: Settings, head_size: int, share: float | None) -> int:
    size = head_size
    if share is not None:
        size = settings.size("rotary_dim", int(head_size * share))
        for source in (settings, scaling):
            if "partial_rotary_factor" in source:
                size = int(head_size * source.number("partial_rotary_factor"))
    if size % 2 or not 0 < size <= head_size:
        raise settings.error(
            f"RoPE turns pairs of values, so a head of {head_size} cannot have {size} that turn"
        )
    return size


def _within_one_chunk(settings: Settings, context: int) -> int:
    """Qwen's dual chunk attention is plain attention for as long as the text fits one chunk."""
    if "dual_chunk_attention_config" not in settings:
        return context
    chunks = settings.group("dual_chunk_attention_config")
    chunks.skip("local_size", "sparse_attention_config")
    for name in ("chunk_size", "original_max_position_embeddings"):
        context = min(context, chunks.size(name, context, high=1 << 40))
    return context


def read_rotary(
    model: Model,
    head_size: int,
    *,
    context: int,
    base: float = 1e4,
    share: float | None = None,
    layer_type: str = "",
    context_is_scaled: bool = False,
    ahead: int = 0,
) -> RopeTable:
    """The model's RoPE table. This also finds the model's longest context.

    Args:
        context: the default of `max_position_embeddings`.
        base: the default of `rope_theta`.
        share: the default share of a head that rotates, for a model that has a setting for it.
        layer_type: for a model whose kinds of layers differ in their RoPE.
        context_is_scaled: `max_position_embeddings` already includes the factor of a linear scaling.
        ahead: it is added to each row's position.
    """
    settings = model.settings
    slides = layer_type == SLIDING
    scaling = _scaling_settings(settings, layer_type)
    scaling.skip("mrope_section", "mrope_interleaved")  # they tell an image's rows from its columns
    size = _rotated_size(settings, scaling, head_size, share)
    if not slides:
        base = settings.number("rope_theta", base)
    base = scaling.number("rope_theta", base, low=1.001)
    context = settings.size("max_position_embeddings", context, high=1 << 40)
    plain = Rope(base=base, frequencies=base ** (-np.arange(0, size, 2) / size), context=context)
    rope = scaled(plain, scaling, model, context_is_scaled)

    longest = min(max(model.longest_context, rope.context), _core.MAX_POSITIONS)
    model.longest_context = _within_one_chunk(settings, longest)
    divisors = Vector(_DIVISORS, size // 2) if _DIVISORS in model.root and not slides else None
    return RopeTable(_RotaryEmbedding(settings, rope, divisors, ahead), rope)
