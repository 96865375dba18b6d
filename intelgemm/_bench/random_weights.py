"""Random weights for any declaration, so that a model can be timed without its checkpoint."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from intelgemm import _core
from intelgemm._base.checks import Json
from intelgemm._bench import timing
from intelgemm._engine.decoder import Decoder, decoder_around
from intelgemm._files.tensors import Tensor
from intelgemm._files.weight import Weight
from intelgemm._graph.settings import Settings
from intelgemm._layers.linear import Linear, empty_matrix, linear_on, matrix_of
from intelgemm._layers.options import LayerOptions
from intelgemm._layers.team import workers_of
from intelgemm._models.generation import TokenRules
from intelgemm._models.registry import declare
from intelgemm._weights.parameters import Matrix, Role
from intelgemm._weights.prepared import Rounded, Table
from intelgemm._weights.recipe import Holding, Recipe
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
        self._experts: dict[tuple[str, Holding], Linear] = {}
        self._factors: dict[int, _core.InputFactors] = {}  # by their number
        self._pools: dict[tuple[int, int, Holding, bool], Iterator[Linear]] = {}

    def new_layer(self, oc: int, ic: int, holding: Holding, has_factors: bool) -> Linear:
        kind = oc, ic, holding, has_factors
        layer = next(self._pools[kind], None) if kind in self._pools else None
        if layer is not None:
            return layer
        self._pools[kind] = self._layers(oc, ic, holding, has_factors)
        return next(self._pools[kind])

    def empty_layer(self, oc: int, ic: int, holding: Holding, has_factors: bool) -> Linear:
        """Its weights are undefined."""
        team = self.options.team
        workers_of(team).make_room(int(oc * ic * holding.form.native.bytes_per_weight), "random weights")
        if has_factors and ic not in self._factors:
            self._factors[ic] = _core.InputFactors(np.ones(ic, np.float32))
        factors = self._factors[ic] if has_factors else None
        matrix = empty_matrix(team, oc, ic, form=holding.form, is_rotated=holding.is_rotated, factors=factors)
        return linear_on(matrix, team, holding.activations)

    def _layers(self, oc: int, ic: int, holding: Holding, has_factors: bool) -> Iterator[Linear]:
        for integers, scales in timing.random_weights(ic, oc, _LAYERS_AT_ONCE):
            layer = self.empty_layer(oc, ic, holding, has_factors)
            timing.in_form(integers, scales, holding.form).pack_into(matrix_of(layer))
            yield layer

    def _layer(self, matrix: Matrix, holding: Holding, has_factors: bool) -> Linear:
        expert = re.search(r"\.experts\..*", matrix.module)
        if not (expert and self._share_experts):
            return self.new_layer(matrix.oc, matrix.ic, holding, has_factors)
        if (expert[0], holding) not in self._experts:
            self._experts[expert[0], holding] = self.new_layer(matrix.oc, matrix.ic, holding, has_factors)
        return self._experts[expert[0], holding]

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
        recipe = self.recipe.for_network(needs)
        # A norm or an up matrix scales the inputs of these. Other matrices with levels do it themselves.
        scaled = {reader for norm in needs.norms for reader in norm.readers} | {
            mlp.down for mlp in needs.mlps
        }
        for matrix in needs.matrices:
            if matrix.role.is_linear:
                holding = recipe.holding_of_floats(matrix.module, matrix.role)
                has_factors = holding.form.has_levels and matrix not in scaled
                weights.layers[matrix] = self._layer(matrix, holding, has_factors)
            else:
                weights.add_unpacked(matrix, self.values(matrix))
        return decoder_around(declaration.bind(weights, trial_result=()), self.options, TokenRules())
