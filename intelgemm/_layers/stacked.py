"""Packs experts that lie stacked in one array, as SGLang and vLLM hold them."""

import numpy as np

from intelgemm import _core
from intelgemm._layers import arrays, dtypes
from intelgemm._layers.dtypes import Array, ArrayOrTensor
from intelgemm._layers.filling import BATCH_WEIGHTS_FOR_A_THREAD, fill, floats_in, integers_in
from intelgemm._layers.linear import Linear, empty_matrix, linear_on
from intelgemm._layers.team import Team


class Stack:
    """A matrix for each expert, with its scales and biases. `name` is its argument's."""

    def __init__(
        self, name: str, weights: ArrayOrTensor, scales: ArrayOrTensor | None, biases: ArrayOrTensor | None
    ) -> None:
        self._name = name
        self.weights = arrays.as_array(name, weights)
        dtypes.refuse_fp8(name, self.weights.dtype)
        if self.weights.ndim != 3 or not len(self.weights):
            raise ValueError(f"{name} must have shape [experts, oc, ic], got {list(self.weights.shape)}")
        arrays.check_weight_shape(self.weights[0])
        is_int8 = self.weights.dtype == np.int8
        if not (is_int8 or dtypes.is_float(self.weights.dtype)):
            raise TypeError(f"{name} must be int8 or floats, got {self.weights.dtype}")
        if is_int8 != (scales is not None):
            raise TypeError(
                f"{name}_scale must be given for int8 and only for that, and {name} is {self.weights.dtype}"
            )
        self._scales = self._by_channel(f"{name}_scale", scales)
        self._biases = self._by_channel(f"{name}_bias", biases)

    def _by_channel(self, name: str, values: ArrayOrTensor | None) -> Array | None:
        shape = self.weights.shape[:2]
        return None if values is None else arrays.per_channel(name, values, shape, (*shape, 1)).reshape(shape)

    def _start(self, expert: int, rows: slice, team: Team) -> tuple[_core.Matrix, _core.Filling]:
        weights = self.weights[expert, rows]
        bias = None if self._biases is None else self._biases[expert, rows].copy()
        matrix = empty_matrix(team, weights.shape[0], weights.shape[1], bias, is_for_fill=True)
        if self._scales is None:
            return matrix, _core.Filling(matrix, floats_in(weights))
        stored = integers_in("int8", weights, self._scales[expert, rows, None])
        return matrix, _core.Filling(matrix, stored, keeps_integers=True)

    def layers(self, rows: slice, team: Team, activations: str) -> list[Linear]:
        """These rows of each expert's matrix."""
        experts = range(len(self.weights))
        step = len(team.cpus) * BATCH_WEIGHTS_FOR_A_THREAD // self.weights[0, rows].size + 1
        layers: list[Linear] = []
        for first in experts[::step]:
            batch = [self._start(expert, rows, team) for expert in experts[first : first + step]]
            fill(team, [filling for _, filling in batch])
            for matrix, filling in batch:
                self._require_done(filling, expert=len(layers))
                layers.append(linear_on(matrix, team, activations))
        return layers

    def _require_done(self, filling: _core.Filling, expert: int) -> None:
        error, bad_row, _ = filling.outcome()
        if error:
            raise MemoryError(f"there is no memory left for packing {self._name}")
        if bad_row >= 0:
            raise ValueError(
                f"{self._name} must be finite in float32, got NaN or infinity in expert {expert}"
            )
