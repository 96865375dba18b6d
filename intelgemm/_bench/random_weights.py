"""Random weights for any declaration, so that a model can be timed without its checkpoint."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from intelgemm._bench import timing
from intelgemm._engine.decoder import Decoder, decoder_around
from intelgemm._files.tensors import Tensor
from intelgemm._files.weight import Weight
from intelgemm._graph.settings import Settings
from intelgemm._graph.tensors import FAST, Matrix, Vector, Weights
from intelgemm._layers.dtypes import Array
from intelgemm._layers.linear import Linear
from intelgemm._layers.options import LayerOptions
from intelgemm._layers.team import workers_of
from intelgemm._models.generation import TokenRules
from intelgemm._models.registry import declare


class RandomWeights(Weights):
    """With `share_experts`, all the layers have the same routed experts, of which a token reads few."""

    are_made_up = True

    def __init__(self, options: LayerOptions, share_experts: bool = False) -> None:
        self.options = replace(options, rotates=options.activations == FAST)
        self._share_experts = share_experts
        self._random, self._experts = np.random.default_rng(0), dict[str, Linear]()
        self._pools: dict[tuple[int, int], Iterator[Linear]] = {}

    def vector(self, vector: Vector) -> Array:
        return np.full(vector.shape, not vector.name.endswith("bias"), np.float32)

    def _next_layer(self, oc: int, ic: int) -> Linear:
        workers_of(self.options.team).require_room(oc * ic, "the model's layers")
        while (layer := next(self._pools.get((oc, ic), iter(())), None)) is None:
            self._pools[oc, ic] = timing.random_layers(ic, oc, 32, self.options)
        return layer

    def linear(self, matrix: Matrix) -> Linear:
        expert = re.search(r"\.experts\..*", matrix.module)
        if not (expert and self._share_experts):
            return self._next_layer(matrix.oc, matrix.ic)
        if expert[0] not in self._experts:
            self._experts[expert[0]] = self._next_layer(matrix.oc, matrix.ic)
        return self._experts[expert[0]]

    def _floats(self, matrix: Matrix, variance: float) -> Array:
        uniform = self._random.random((matrix.oc, matrix.ic), np.float32) - 0.5
        return uniform * np.float32((12 * variance) ** 0.5)

    def weight(self, matrix: Matrix) -> Weight:
        tensor = Tensor(Path(), matrix.module, "F32", (matrix.oc, matrix.ic), 0)
        return Weight(tensor, matrix.oc, matrix.ic, "F32", self._floats(matrix, 1 / matrix.ic).__getitem__)

    def embedding(self, matrix: Matrix) -> tuple[Array, None]:
        return self._floats(matrix, 1), None

    def decoder(self, config: dict[str, Any]) -> Decoder:
        declaration = declare(Settings("the model", config))
        declaration.model.context = declaration.model.longest_context  # RoPE's factors change no timing
        return decoder_around(declaration.load(self), self.options, TokenRules())
