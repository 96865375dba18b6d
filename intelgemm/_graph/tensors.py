"""The tensors that an architecture names, and what gives their values when it is loaded."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from intelgemm._files.weight import Weight
from intelgemm._layers.dtypes import Array
from intelgemm._layers.linear import Linear
from intelgemm._layers.options import LayerOptions

FAST, PRECISE = "int8+", "int8x2"  # values of `activations`; the first is a decoder's default


class Module:
    """A name in a checkpoint, which is extended as in torch: `layer.mlp.experts[3].up_proj`."""

    def __init__(self, name: str, stored: Container[str], renamed: Mapping[str, str]) -> None:
        """`renamed` has the checkpoint's own names for some modules."""
        self._name, self._stored, self._renamed = name, stored, renamed

    def __str__(self) -> str:
        return self._name

    def __getitem__(self, child: str | int) -> "Module":
        name = f"{self._name}.{child}".removeprefix(".")
        return Module(self._renamed.get(name, name), self._stored, self._renamed)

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
    inner: tuple[int, ...] = ()  # further dimensions, as a convolution's weights have

    @property
    def shape(self) -> tuple[int, ...]:
        return self.size, *self.inner


@dataclass(frozen=True)
class Matrix:
    module: str
    oc: int
    ic: int
    bias: bool = False
    use: Literal["linear", "weight", "embedding"] = "linear"  # the method of `Weights` that loads it
    half: int | None = None  # if the module has twice `oc` rows, 0 for the first and 1 for the second half


Tensor = Vector | Matrix


class Weights(Protocol):
    """A checkpoint, or a benchmark's random numbers."""

    options: LayerOptions
    are_made_up: bool

    def vector(self, vector: Vector) -> Array: ...

    def balanced(self, norm: Array, readers: Sequence[Matrix], sizes: Array | None) -> Array:
        """Other weights for a norm, which `linear` makes up for in these matrices. See balance.py."""
        return norm

    def without_outliers(self, norm: Array, readers: Sequence[Matrix]) -> Array:
        """As `balanced`, but it changes only the weights that their columns make up for by far."""
        return norm

    def balance_values(self, values: Matrix, output: Matrix, heads: int) -> None:
        """Before either is loaded, it may move factors from the values' rows to the output's columns."""
        return

    def linear(self, matrix: Matrix) -> Linear: ...

    def mlp(self, matrices: Sequence[Matrix]) -> list[Linear]:
        """The gate, up and down matrices, which may be balanced among themselves."""
        return list(map(self.linear, matrices))

    def weight(self, matrix: Matrix) -> Weight:
        """For a matrix that its step packs in a way of its own."""

    def embedding(self, matrix: Matrix) -> tuple[Array, Array | None]:
        """Floats, or int8 with its groups' scales."""
