"""What every format is read into."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from intelgemm import _core
from intelgemm._checkpoints.files import Folder
from intelgemm._checkpoints.tensors import ALL, Tensor
from intelgemm._layers.dtypes import Array
from intelgemm._layers.linear import Linear
from intelgemm._layers.quantize import Quantized, quantize_weight
from intelgemm._layers.team import Team, team_or_default, workers_of

_BLOCK_VALUES = 1 << 20


@dataclass(frozen=True)
class Weight:
    """A matrix [oc, ic] on disk. Nothing is read until some of its rows are asked for."""

    tensor: Tensor
    oc: int
    ic: int
    format: str
    floats: Callable[[slice], Array]
    # Set where the file has int8 with a scale for each row, which is then taken as it is.
    exact: Callable[[slice], Quantized] | None = None

    def __post_init__(self) -> None:
        if not (1 <= self.ic <= _core.MAX_IC and 1 <= self.oc <= _core.MAX_OC):
            raise self.tensor.error(
                f"is {self.oc} x {self.ic}; ic must be from 1 to {_core.MAX_IC}, and oc at least 1"
            )

    def _blocks(self, rows: slice) -> Iterable[tuple[slice, slice]]:
        """A few rows at a time: where they are in the file, and in the result."""
        (start, stop, _), step = rows.indices(self.oc), max(_BLOCK_VALUES // self.ic, 1)
        for at in range(start, stop, step):
            end = min(at + step, stop)
            yield slice(at, end), slice(at - start, end - start)

    def int8(self, rows: slice = ALL, columns: slice = ALL) -> Quantized:
        q = np.empty((len(range(self.oc)[rows]), len(range(self.ic)[columns])), np.int8)
        scale = np.empty(len(q), np.float32)
        for there, here in self._blocks(rows):
            with _core.DefaultFloatMode(), np.errstate(all="ignore"):
                block, scale[here] = (
                    self.exact(there) if self.exact else quantize_weight(self.floats(there), checked=False)
                )
            q[here] = block[:, columns]
        if not (finite := np.isfinite(scale)).all():
            raise self.tensor.error(
                f"has NaN or infinity in row {range(self.oc)[rows][np.argmin(finite)]} or its scale"
            )
        return q, scale

    def dense(self, dtype: Any = np.float32) -> Array:
        values = np.empty((self.oc, self.ic), dtype)
        for rows, _ in self._blocks(ALL):
            with _core.DefaultFloatMode():
                values[rows] = self.floats(rows)
        return values


class Checkpoint(ABC):
    """Matrices by module name, and all other tensors by their own."""

    def __init__(self, place: Folder) -> None:
        self.place = place

    @property
    def config(self) -> dict[str, Any]:
        return self.place.config

    @abstractmethod
    def matrices(self) -> Iterable[str]:
        """The modules with a two-dimensional weight, embeddings included."""

    @abstractmethod
    def weight(self, module: str) -> Weight: ...

    @abstractmethod
    def others(self) -> Iterable[str]:
        """The tensors that are neither a matrix nor one of its scales."""

    @abstractmethod
    def read(self, name: str) -> Array | None:
        """One of `others`, or None if there is no such tensor."""

    @abstractmethod
    def tensor(self, name: str) -> Tensor: ...

    @abstractmethod
    def tied_embedding(self) -> str | None:
        """The embedding that serves as the output head, if the head is not stored."""

    def canonical(self, module: str) -> str:
        return module

    def bias(self, module: str, oc: int) -> Array | None:
        if (bias := self.read(f"{module}.bias")) is None:
            return None
        with _core.DefaultFloatMode(), np.errstate(all="ignore"):
            if bias.shape != (oc,) or not np.isfinite(values := bias.astype(np.float32)).all():
                raise self.tensor(f"{module}.bias").error(
                    f"must be {oc} finite values, and has shape {list(bias.shape)}"
                )
        return values

    def linear(self, module: str, team: Team | None, activations: str) -> Linear:
        weight = self.weight(module)
        workers_of(team_or_default(team)).require_room(weight.oc * weight.ic, f"the weights of {module}")
        return Linear.from_int8(
            *weight.int8(), self.bias(module, weight.oc), team=team, activations=activations
        )
