"""Where a network's weights go as they are prepared: into plain arrays, or straight onto a team."""

from abc import ABC, abstractmethod
from typing import TypeVar

from intelgemm._files.weight import Weight
from intelgemm._layers.dtypes import Array
from intelgemm._layers.groups import Groups
from intelgemm._layers.linear import Linear, matrix_of
from intelgemm._layers.team import Team, workers_of
from intelgemm._weights import packing, rounding
from intelgemm._weights.parameters import Matrix, Vector
from intelgemm._weights.prepared import Int8Rows, PreparedMatrix, Rounded
from intelgemm._weights.recipe import Holding

_Values = TypeVar("_Values", bound=Rounded)


class Store(ABC):
    def __init__(self, activations: str) -> None:
        self.activations = activations
        self.vectors: dict[Vector, Array] = {}
        # For the first reader of each balanced norm, what that norm's weights must be divided by.
        self.norm_divisors: dict[Matrix, Array] = {}

    def require_room(self, size: int, what: str) -> None:  # noqa: B027
        """Raises if so many bytes of weights are known not to fit."""

    @abstractmethod
    def add(self, matrix: Matrix, weight: Weight, holding: Holding, bias: Array | None) -> None:
        """Rounds a balanced weight and keeps it, in place of any that the matrix had."""

    @abstractmethod
    def row_scales(self, matrix: Matrix) -> Array:
        """The scale of each row of a layer that has been added."""


class PlainWeights(Store):
    """A network's weights as plain data, which could be stored."""

    def __init__(self, activations: str) -> None:
        super().__init__(activations)
        self.matrices: dict[Matrix, PreparedMatrix] = {}

    def add(self, matrix: Matrix, weight: Weight, holding: Holding, bias: Array | None) -> None:
        self.matrices[matrix] = PreparedMatrix(rounding.rounded(weight, holding), holding.activations, bias)

    def row_scales(self, matrix: Matrix) -> Array:
        values = self.matrices[matrix].values
        assert isinstance(values, Int8Rows | Groups)
        return values.scales if isinstance(values, Int8Rows) else values.scales[:, 0]

    def packed(self, team: Team) -> "PackedWeights":
        weights = PackedWeights(self.activations, team)
        weights.vectors |= self.vectors
        weights.norm_divisors |= self.norm_divisors
        for matrix, prepared in self.matrices.items():
            weights.add_prepared(matrix, prepared)
        return weights


class PackedWeights(Store):
    """A network's weights on a team, which its steps are bound to."""

    def __init__(self, activations: str, team: Team) -> None:
        super().__init__(activations)
        self.team = team
        self.layers: dict[Matrix, Linear] = {}
        self._unpacked: dict[Matrix, Rounded] = {}  # which their steps lay out in ways of their own

    def require_room(self, size: int, what: str) -> None:
        workers_of(self.team).require_room(size, what)

    def add_prepared(self, matrix: Matrix, prepared: PreparedMatrix) -> None:
        if matrix.role.is_linear:
            self.layers[matrix] = packing.pack(prepared, self.team)
        else:
            self._unpacked[matrix] = prepared.values

    def add(self, matrix: Matrix, weight: Weight, holding: Holding, bias: Array | None) -> None:
        if matrix.role.is_linear:
            self.layers[matrix] = packing.round_and_pack(weight, holding, bias, self.team)
        else:
            self._unpacked[matrix] = rounding.rounded(weight, holding, threads=len(self.team.cpus))

    def row_scales(self, matrix: Matrix) -> Array:
        return matrix_of(self.layers[matrix]).scales()

    def unpacked(self, matrix: Matrix, kind: type[_Values]) -> _Values:
        """The values of a matrix that is no layer."""
        values = self._unpacked[matrix]
        assert isinstance(values, kind)
        return values

    def release(self, matrix: Matrix) -> None:
        """Frees those values once a step has packed them, so that no model holds all of them twice."""
        del self._unpacked[matrix]
