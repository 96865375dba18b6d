"""Random weights for any declaration, so that a model can be timed without its checkpoint."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from intelgemm._base.checks import Json
from intelgemm._bench import timing
from intelgemm._engine.decoder import Decoder, decoder_around
from intelgemm._files.tensors import Tensor
from intelgemm._files.weight import Weight
from intelgemm._graph.settings import Settings
from intelgemm._layers.linear import Linear
from intelgemm._layers.options import LayerOptions
from intelgemm._models.generation import TokenRules
from intelgemm._models.registry import declare
from intelgemm._weights.packing import with_activations
from intelgemm._weights.parameters import Matrix, Role
from intelgemm._weights.prepared import PreparedMatrix, Rounded, Table
from intelgemm._weights.recipe import Recipe
from intelgemm._weights.rounding import rounded
from intelgemm._weights.stores import PackedWeights

_LAYERS_AT_ONCE = 32  # of one shape, which are drawn faster together


class RandomWeights:
    """With `share_experts`, all the layers have the same routed experts, of which a token reads few."""

    def __init__(self, options: LayerOptions, share_experts: bool = False) -> None:
        self.options = options
        self.recipe = Recipe.of_decoder(options)
        self._share_experts = share_experts
        self._random = np.random.default_rng(0)
        self._experts: dict[str, Linear] = {}
        self._pools: dict[tuple[int, int], Iterator[Linear]] = {}

    def new_layer(self, oc: int, ic: int) -> Linear:
        layer = next(self._pools[oc, ic], None) if (oc, ic) in self._pools else None
        if layer is not None:
            return layer
        is_rotated = self.recipe.may_transform
        self._pools[oc, ic] = timing.random_layers(ic, oc, _LAYERS_AT_ONCE, self.options, is_rotated)
        return next(self._pools[oc, ic])

    def _layer(self, matrix: Matrix) -> Linear:
        expert = re.search(r"\.experts\..*", matrix.module)
        if not (expert and self._share_experts):
            return self.new_layer(matrix.oc, matrix.ic)
        if expert[0] not in self._experts:
            self._experts[expert[0]] = self.new_layer(matrix.oc, matrix.ic)
        return self._experts[expert[0]]

    def values(self, matrix: Matrix) -> Rounded:
        """For a matrix that is no layer."""
        variance = 1 if matrix.role is Role.EMBEDDING else 1 / matrix.ic
        uniform = self._random.random((matrix.oc, matrix.ic), np.float32) - 0.5
        floats = uniform * np.float32((12 * variance) ** 0.5)
        if matrix.role is Role.EMBEDDING:
            return Table(floats)
        tensor = Tensor(Path(), matrix.module, "F32", floats.shape, offset=0)
        weight = Weight(tensor, matrix.oc, matrix.ic, tensor.dtype, floats.__getitem__)
        return rounded(weight, self.recipe.holding(matrix.module, weight, matrix.role))

    def decoder(self, config: Json) -> Decoder:
        declaration = declare(Settings("the model", config))
        declaration.model.default_context = None  # RoPE's factors change no timing
        needs = declaration.needs()
        weights = PackedWeights(self.options.activations, self.options.team)
        for vector in needs.vectors:
            weights.vectors[vector] = np.full(
                vector.shape, 0 if vector.name.endswith("bias") else 1, np.float32
            )
        for matrix in needs.matrices:
            activations = self.recipe.activations_of(matrix.role)
            if matrix.role.is_linear:
                weights.layers[matrix] = with_activations(self._layer(matrix), activations)
            else:
                weights.add_prepared(matrix, PreparedMatrix(self.values(matrix), activations))
        return decoder_around(declaration.bind(weights, runs_trial=False), self.options, TokenRules())
