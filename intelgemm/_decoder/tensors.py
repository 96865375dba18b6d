"""The tensors that an architecture names, and what gives their values when it is loaded."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Literal, Protocol

from intelgemm._checkpoints.checkpoint import Options
from intelgemm._checkpoints.weight import Weight
from intelgemm._layers.dtypes import Array
from intelgemm._layers.linear import Linear

FAST, PRECISE = "int8+", "int8x2"  # values of `activations`; the first is a decoder's default


class Module:
    """A name in a checkpoint, which is extended as in torch: `layer.mlp.experts[3].up_proj`."""

    def __init__(self, name: str, stored: Container[str]) -> None:
        self._name, self._stored = name, stored

    def __str__(self) -> str:
        return self._name

    def __getitem__(self, child: str | int) -> "Module":
        return Module(f"{self._name}.{child}".removeprefix("."), self._stored)

    def __getattr__(self, child: str) -> "Module":
        if child.startswith("_"):
            raise AttributeError(child)
        return self[child]

    def __contains__(self, tensor: str) -> bool:
        """Whether the checkpoint has this tensor. It is for models whose files differ in their names."""
        return str(self[tensor]) in self._stored


@dataclass(frozen=True)
class Vector:
    name: str
    size: int


@dataclass(frozen=True)
class Matrix:
    module: str
    oc: int
    ic: int
    bias: bool = False
    use: Literal["linear", "weight", "embedding"] = "linear"  # the method of `Weights` that loads it


Tensor = Vector | Matrix


class Weights(Protocol):
    """A checkpoint, or a benchmark's random numbers."""

    options: Options
    are_made_up: bool

    def vector(self, vector: Vector) -> Array: ...

    def linear(self, matrix: Matrix) -> Linear: ...

    def weight(self, matrix: Matrix) -> Weight:
        """For a matrix that its step packs in a way of its own."""

    def embedding(self, matrix: Matrix) -> Array: ...
