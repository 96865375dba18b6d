"""Where a network's weights go as they are prepared. writer.py has the store that is a folder."""

from abc import ABC, abstractmethod
from typing import TypeVar

from intelgemm import _core
from intelgemm._layers.dtypes import Array
from intelgemm._layers.linear import Linear, matrix_of
from intelgemm._layers.team import Team, workers_of
from intelgemm._weights import packing, rounding
from intelgemm._weights.parameters import Matrix, Vector
from intelgemm._weights.prepared import Rounded, Table
from intelgemm._weights.unrounded import Unrounded

_Values = TypeVar("_Values", bound=Rounded)


class Store(ABC):
    def __init__(self, team: Team) -> None:
        self.team = team
        self.vectors: dict[Vector, Array] = {}
        # For the first reader of each balanced norm, what that norm's weights must be divided by.
        self.norm_divisors: dict[Matrix, Array] = {}

    @abstractmethod
    def require_room(self, size: int, what: str) -> None:
        """Raises if so many bytes of weights are known not to fit."""

    @abstractmethod
    def add(self, matrix: Matrix, unrounded: Unrounded) -> None:
        """Rounds a matrix and keeps it, now or later. An MLP's up and down may come again once it is done."""

    def is_done(self, matrix: Matrix) -> bool:
        """Whether one that was added has been rounded."""
        return True

    def wait(self) -> None:  # noqa: B027
        """Returns when all are done."""

    def close(self) -> None:  # noqa: B027
        """Ends any work that an error has left."""

    @abstractmethod
    def row_scales(self, matrix: Matrix) -> Array:
        """The scale of each row of an MLP's gate or up matrix, as soon as its down matrix is done."""


class PackedWeights(Store):
    """A network's weights on a team, which its steps are bound to."""

    def __init__(self, activations: str, team: Team, targets_embedding: Table | None = None) -> None:
        """A drafter is given the table of the model that it guesses for."""
        super().__init__(team)
        self.targets_embedding = targets_embedding
        self.activations = activations
        self.layers: dict[Matrix, Linear] = {}
        self._unpacked: dict[Matrix, Rounded] = {}  # which their steps lay out in ways of their own
        self._factors: dict[bytes, _core.InputFactors] = {}
        self._packer = packing.Packer(team)
        self._unfinished: dict[packing.Packing, Matrix] = {}

    def require_room(self, size: int, what: str) -> None:
        workers_of(self.team).make_room(size, what)

    def add_unpacked(self, matrix: Matrix, values: Rounded) -> None:
        self._unpacked[matrix] = values

    def add(self, matrix: Matrix, unrounded: Unrounded) -> None:
        if matrix.role.is_linear:
            factors = self._shared_factors(unrounded.balance.input_factors)
            started = packing.Packing(unrounded, self.team, factors)
            self.layers.pop(matrix, None)
            self._unfinished[started] = matrix
            self._keep(self._packer.add(started))
        else:
            self.add_unpacked(
                matrix, rounding.rounded(unrounded.weight, unrounded.holding, threads=len(self.team.cpus))
            )

    def _keep(self, done: list[packing.Packing]) -> None:
        for each in done:
            self.layers[self._unfinished.pop(each)] = each.layer()

    def is_done(self, matrix: Matrix) -> bool:
        return matrix in self.layers or not matrix.role.is_linear

    def wait(self) -> None:
        self._keep(self._packer.finish())

    def close(self) -> None:
        self._packer.close()

    def _shared_factors(self, values: Array | None) -> _core.InputFactors | None:
        """Matrices that have the same object quantize their rows only once."""
        if values is None:
            return None
        key = values.tobytes()
        if key not in self._factors:
            self._factors[key] = _core.InputFactors(values)
        return self._factors[key]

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
