"""The values that flow through an architecture, and the small operations on them.

A value stands for a row of floats for each token. Nothing is computed here. A value only notes what it is
made of, and wiring.py later decides where it lies and which stage computes it.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import accumulate, count, pairwise

import numpy as np

from intelgemm import _core
from intelgemm._graph.settings import Settings
from intelgemm._graph.tensors import Module, Tensor, Vector, Weights
from intelgemm._layers.dtypes import Array

Adjust = Callable[[Array], Array]
_serials = count()


class Node:
    """A value or a step. Each is made after its sources, so `serial` is an order in which they can run."""

    def __init__(self, *sources: "Node", tensors: Iterable[Tensor] = ()) -> None:
        self.sources, self.serial, self._tensors = sources, next(_serials), list(tensors)

    def tensors(self) -> Iterable[Tensor]:
        return self._tensors


class Value(Node):
    """A row is `heads` heads of `size` floats each. Norms and RoPE apply to each head."""

    projection: Node | None = None  # the step that multiplies it, which further matrices join

    def __init__(self, heads: int, size: int, *sources: Node) -> None:
        super().__init__(*sources)
        self.heads, self.size, self.width = heads, size, heads * size

    def in_heads(self, heads: int) -> "Value":
        """The same floats, cut into this many heads."""
        if heads == self.heads:
            return self
        if self.width % heads:
            raise ValueError(f"{self.width} values cannot be cut into {heads} heads")
        has_gaps = isinstance(self, Part) and self.heads > 1
        return Recut(join(self) if has_gaps else self, heads)

    def split(self, *sizes: int) -> list["Value"]:
        """Each head in parts of these sizes, and the rest of it."""
        bounds = [0, *accumulate(sizes), self.size]
        return [Part(self, first, end - first) for first, end in pairwise(bounds)]

    def __add__(self, other: "Value") -> "Value":
        if (self.heads, self.size) != (other.heads, other.size):
            raise ValueError(f"{self.heads} x {self.size} and {other.heads} x {other.size} cannot be added")
        # The newer one may still be computed in the same stage as the sum.
        older, newer = sorted((self, other), key=lambda value: value.serial)
        return Operation("add", newer, older)

    def __mul__(self, factor: "float | Module") -> "Value":
        """A module is a tensor with one number."""
        if isinstance(factor, Module):
            return Operation("scale", self, vector=Vector(str(factor), 1))
        return self if factor == 1 else Operation("scale", self, number=factor)


class Recut(Value):
    def __init__(self, whole: Value, heads: int) -> None:
        super().__init__(heads, whole.width // heads, whole)
        self.whole = whole


class Part(Value):
    def __init__(self, whole: Value, first: int, size: int) -> None:
        super().__init__(whole.heads, size, whole)
        self.whole, self.first = whole, first


class Joined(Value):
    def __init__(self, pieces: tuple[Value, ...]) -> None:
        if len({piece.heads for piece in pieces}) != 1:
            raise ValueError("only values with the same number of heads can be joined")
        super().__init__(pieces[0].heads, sum(piece.size for piece in pieces), *pieces)
        self.pieces = pieces


@dataclass(eq=False)
class Operation(Value):
    """cpp/decoder/formula.h says what each kind does."""

    kind: str
    x: Value
    operand: Value | None = None
    first: int = 0
    number: float = 0.0
    vector: Vector | None = None

    def __post_init__(self) -> None:
        super().__init__(self.x.heads, self.x.size, *filter(None, (self.x, self.operand)))
        self._tensors += filter(None, [self.vector])

    def _floats(self, weights: Weights) -> Array:
        return weights.vector(self.vector) if self.vector else np.empty(0, np.float32)

    def load(self, weights: Weights, operand: _core.Place | None, adjust: Adjust) -> _core.Operation:
        kind, floats = _core.OPERATIONS.index(self.kind), adjust(self._floats(weights))
        number = floats.item() if self.kind == "scale" and self.vector else self.number
        return _core.Operation(kind, self.first, number, operand, floats)


class Norm(Operation):
    """It multiplies by factor * (weights + offset). Without a vector, the weights are one."""

    def __init__(self, x: Value, vector: Vector | None, epsilon: float, offset: float = 0, factor: float = 1):
        super().__init__("norm", x, number=epsilon, vector=vector)
        self.count, self._offset, self._factor = (vector or x).size, offset, factor

    def _floats(self, weights: Weights) -> Array:
        own = weights.vector(self.vector) if self.vector else np.ones(self.count, np.float32)
        with _core.DefaultFloatMode():
            return (own + np.float32(self._offset)) * np.float32(self._factor)


def join(*pieces: Value) -> Value:
    """Each head of the result is the pieces' heads, end to end."""
    return Joined(pieces)


def rms_norm(x: Value, module: Module, *, epsilon: float, offset: float = 0.0, size: int = 0) -> Value:
    """It multiplies by the module's weights plus `offset`. With `size`, the rest of a head stays as it is."""
    return Norm(x, Vector(str(module.weight), size or x.size), epsilon, offset)


def layer_norm(x: Value, module: Module, epsilon: float) -> Value:
    normed = rms_norm(Operation("centre", x), module, epsilon=epsilon)
    return Operation("shift", normed, vector=Vector(str(module.bias), x.size))


@dataclass(frozen=True)
class Normer:
    """`rms_norm` with a model's numbers."""

    epsilon: float
    offset: float

    def __call__(self, x: Value, module: Module) -> Value:
        return rms_norm(x, module, epsilon=self.epsilon, offset=self.offset)


def read_norm(settings: Settings, epsilon: float = 1e-6, offset: float = 0.0) -> Normer:
    return Normer(settings.number("rms_norm_eps", epsilon, low=0), offset)


def rope(x: Value, turns: Value, *, first: int = 0, neighbours: bool = False) -> Value:
    """Turns as many of a head's values as `turns` is wide, from `first` on.

    A pair's values lie half their number apart, or with `neighbours` side by side.
    """
    if first + turns.width > x.size:
        raise ValueError(f"a head of {x.size} has no {turns.width} values to turn from {first} on")
    return Operation("rope_neighbours" if neighbours else "rope", x, turns, first=first)


def gate(x: Value, by: Value, activation: str) -> Value:
    """x * activation(by)"""
    return Operation("gate", x, by, first=_core.GATE_ACTIVATIONS.index(activation))


def read_soft_cap(settings: Settings, x: Value) -> Value:
    """cap * tanh(x / cap), if the setting gives a cap."""
    name = "final_logit_softcapping"
    return Operation("soft_cap", x, number=settings.number(name)) if name in settings else x
