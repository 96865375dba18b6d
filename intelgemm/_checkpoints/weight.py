"""What every format is read into."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from intelgemm import _core
from intelgemm._checkpoints.files import Folder, read_json
from intelgemm._checkpoints.tensors import ALL, DTYPES, Tensor
from intelgemm._layers.dtypes import Array, is_float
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

    @property
    def settings(self) -> dict[str, Any]:
        """`config`, and whatever else the checkpoint says about its model."""
        return self.config

    def side_file(self, name: str) -> dict[str, Any]:
        """One of the JSON files that go with a model, such as its tokenizer's, or nothing."""
        return read_json(path) if (path := self.place.fetch(name)) else {}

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

    def vector(self, name: str, size: int) -> Array:
        """One of `others`, as float32."""
        if (stored := self.read(name)) is None or not is_float(stored.dtype):
            raise self.tensor(name).error(f"must be floats, got {self.tensor(name).dtype}")
        with _core.DefaultFloatMode(), np.errstate(all="ignore"):
            if stored.shape != (size,) or not np.isfinite(values := stored.astype(np.float32)).all():
                raise self.tensor(name).error(
                    f"must be {size} finite values, and has shape {list(stored.shape)}"
                )
        return values

    def bias(self, module: str, oc: int) -> Array | None:
        return None if self.read(f"{module}.bias") is None else self.vector(f"{module}.bias", oc)

    def embedding(self, module: str) -> Array:
        """In a dtype that the kernels read, which is the file's own if possible."""
        weight = self.weight(module)
        if weight.tensor.dtype in ("F16", "BF16"):
            return weight.dense(DTYPES[weight.tensor.dtype])
        # GGUF's blocks have few bits and a float16 scale, so float16 loses next to nothing of them.
        return weight.dense(np.float32 if weight.tensor.dtype in DTYPES else np.float16)

    def require_room(self, team: Team, size: int) -> None:
        workers_of(team).require_room(size, f"the weights of {self.place}")

    def linear(self, module: str, team: Team | None, activations: str) -> Linear:
        weight = self.weight(module)
        workers_of(team_or_default(team)).require_room(weight.oc * weight.ic, f"the weights of {module}")
        return Linear.from_int8(
            *weight.int8(), self.bias(module, weight.oc), team=team, activations=activations
        )
