"""The values that flow through an architecture, and the small operations on them.

A value stands for a row of floats for each token. Nothing is computed here. A value only notes what it is
made of, and wiring.py later decides where it lies and which stage computes it.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate, count, pairwise

import numpy as np

from intelgemm import _core
from intelgemm._graph.modules import Module
from intelgemm._graph.settings import Settings
from intelgemm._layers.dtypes import Array
from intelgemm._weights.parameters import NormWeights, Parameter, Vector

NO_FLOATS = np.empty(0, np.float32)
_serials = count()


class Node:
    """A value or a step. Each is made after its sources, so `serial` is an order in which they can run."""

    def __init__(self, *sources: "Node") -> None:
        self.sources = sources
        self.serial = next(_serials)

    def parameters(self) -> Iterable[Parameter]:
        """The checkpoint's tensors that it needs."""
        return ()


class Value(Node):
    """A row is `heads` heads of `size` floats each. Norms and RoPE apply to each head."""

    def __init__(self, heads: int, size: int, *sources: Node) -> None:
        super().__init__(*sources)
        self.heads = heads
        self.size = size
        self.width = heads * size
        self.projection: Node | None = None  # the step that multiplies it, which further matrices join

    def in_heads(self, heads: int) -> "Value":
        """The same floats, cut into this many heads."""
        if heads == self.heads:
            return self
        if self.width % heads:
            raise ValueError(f"{self.width} values cannot be cut into {heads} heads")
        has_gaps = isinstance(self, Slice) and self.heads > 1
        return Reshaped(join(self) if has_gaps else self, heads)

    def split(self, *sizes: int) -> list["Value"]:
        """Cuts each head into parts of these sizes, and the rest of it."""
        bounds = [0, *accumulate(sizes), self.size]
        return [Slice(self, first, end - first) for first, end in pairwise(bounds)]

    def __add__(self, other: "Value") -> "Value":
        if (self.heads, self.size) != (other.heads, other.size):
            raise ValueError(f"{self.heads} x {self.size} and {other.heads} x {other.size} cannot be added")
        # The newer one may still be computed in the same stage as the sum.
        older, newer = sorted((self, other), key=lambda value: value.serial)
        return Operation("add", newer, operand=older)

    def __mul__(self, factor: float | Module) -> "Value":
        """Scales it by a number, or by a tensor that holds one."""
        if isinstance(factor, Module):
            return Operation("scale", self, vector=Vector(str(factor), 1))
        return self if factor == 1 else Operation("scale", self, number=factor)


class Reshaped(Value):
    def __init__(self, whole: Value, heads: int) -> None:
        super().__init__(heads, whole.width // heads, whole)
        self.whole = whole


class Slice(Value):
    """The same range of each head."""

    def __init__(self, whole: Value, first: int, size: int) -> None:
        super().__init__(whole.heads, size, whole)
        self.whole = whole
        self.first = first


class Joined(Value):
    def __init__(self, pieces: tuple[Value, ...]) -> None:
        if len({piece.heads for piece in pieces}) != 1:
            raise ValueError("only values with the same number of heads can be joined")
        super().__init__(pieces[0].heads, sum(piece.size for piece in pieces), *pieces)
        self.pieces = pieces


class Operation(Value):
    """A small operation on `x`. cpp/decoder/formula.h says what each kind does with the other arguments."""

    def __init__(
        self,
        kind: str,
        x: Value,
        *,
        operand: Value | None = None,
        first: int = 0,
        number: float = 0.0,
        vector: Vector | None = None,
    ) -> None:
        sources = [x] if operand is None else [x, operand]
        super().__init__(x.heads, x.size, *sources)
        self.kind = kind
        self.x = x
        self.operand = operand
        self._first = first
        self._number = number
        self._vector = vector

    def parameters(self) -> Iterable[Parameter]:
        return [self._vector] if self._vector else []

    def floats(self, vectors: Mapping[Vector, Array]) -> Array:
        """Its weights."""
        return vectors[self._vector] if self._vector else NO_FLOATS

    def native(self, floats: Array, operand: _core.Place | None) -> _core.Operation:
        number = floats.item() if self.kind == "scale" and self._vector else self._number
        return _core.Operation(_core.OPERATIONS.index(self.kind), self._first, number, operand, floats)


class Norm(Operation):
    """An RMS norm of the first `weights.size` floats of each head."""

    def __init__(self, x: Value, weights: NormWeights, epsilon: float) -> None:
        super().__init__("norm", x, number=epsilon, vector=weights.vector)
        self.weights = weights

    def floats(self, vectors: Mapping[Vector, Array]) -> Array:
        return self.weights.values(vectors)


def join(*pieces: Value) -> Value:
    """Each head of the result is the pieces' heads, end to end."""
    return Joined(pieces)


def rms_norm(x: Value, module: Module, *, epsilon: float, offset: float = 0.0, size: int = 0) -> Value:
    """Norms each head, and multiplies it by the module's weights plus `offset`.

    With `size`, only so many floats are normed, and the rest of a head stays as it is.
    """
    size = size or x.size
    return Norm(x, NormWeights(size, Vector(str(module.weight), size), offset=offset), epsilon)


def layer_norm(x: Value, module: Module, epsilon: float) -> Value:
    normed = rms_norm(Operation("centre", x), module, epsilon=epsilon)
    return Operation("shift", normed, vector=Vector(str(module.bias), x.size))


@dataclass(frozen=True)
class ModelNorm:
    """`rms_norm` with a model's numbers. Call it as `norm(x, module)`."""

    epsilon: float
    offset: float

    def __call__(self, x: Value, module: Module) -> Value:
        return rms_norm(x, module, epsilon=self.epsilon, offset=self.offset)


def read_norm(settings: Settings, epsilon: float = 1e-6, offset: float = 0.0) -> ModelNorm:
    """`epsilon` is the default. `offset` is added to the stored weights."""
    return ModelNorm(settings.number("rms_norm_eps", epsilon, low=0), offset)


def rope(x: Value, table: Value, *, first: int = 0, interleaved: bool = False) -> Value:
    """Rotates as many of each head's floats as the RoPE table is wide, from `first` on.

    The two floats of a pair lie half that width apart, or with `interleaved` side by side.
    """
    if first + table.width > x.size:
        raise ValueError(f"a head of {x.size} has no {table.width} values to rotate from {first} on")
    return Operation("rope_neighbours" if interleaved else "rope", x, operand=table, first=first)


def gate(x: Value, by: Value, activation: str) -> Value:
    """x * activation(by)"""
    return Operation("gate", x, operand=by, first=_core.GATE_ACTIVATIONS.index(activation))


def read_soft_cap(settings: Settings, x: Value) -> Value:
    """cap * tanh(x / cap), if `final_logit_softcapping` gives a cap."""
    name = "final_logit_softcapping"
    return Operation("soft_cap", x, number=settings.number(name)) if name in settings else x
