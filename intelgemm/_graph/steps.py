"""A step is what takes stages of its own. This has their base, and the steps that every model is made of."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any

from intelgemm import _core
from intelgemm._files.names import MLP_PARTS
from intelgemm._graph.settings import Settings
from intelgemm._graph.tensors import FAST, PRECISE, Matrix, Module, Tensor, Weights
from intelgemm._graph.trial import Trial, noise
from intelgemm._graph.values import Node, Value
from intelgemm._layers.dtypes import DTYPE_CODES, Array
from intelgemm._layers.fused import Clamped, GatedMLP, MultiLinear
from intelgemm._layers.layer import weight_bytes
from intelgemm._layers.linear import linear_on

Mlps = Callable[[Value, Module], Value]
ByLayer = Callable[[Value, Module, int], Value]  # it takes the layer's index too
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu", "gelu_python": "gelu"}
_ACTIVATIONS |= dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), "gelu_tanh")


class Folds(Enum):
    """The small operations that a step can apply to its inputs as it reads them."""

    NOTHING = auto()
    NORM = auto()  # one, of a whole row
    ALL = auto()


@dataclass(frozen=True)
class Wires:
    """Where a step reads and writes. With `adds`, it adds its result to what its output holds."""

    inputs: list[_core.Formula]
    outputs: list[_core.Place]
    adds: bool


@dataclass(frozen=True)
class Loaded:
    native: _core.Step
    matrices: Sequence[_core.Matrix] = ()
    unread_bytes: int = 0  # of those matrices, that one token does not read
    other_bytes: int = 0  # that it holds beside them
    fast: tuple[_core.Step, Trial] | None = None  # which takes the place of `native` if the trial allows it
    noise: _core.Step | None = None  # which takes the place of `native` while a trial runs on noise

    @property
    def token_bytes(self) -> int:
        return weight_bytes(self.matrices) - self.unread_bytes


class Step(Node):
    kind: str  # what reports call it
    folds = Folds.NOTHING
    can_add = False
    reads_before_writing = False  # so that its output may be one of its inputs
    pass_rows = 256  # with more, the buffers would leave the caches and the multiplies would gain nothing

    def __init__(self, *inputs: Value, tensors: Iterable[Tensor] = ()) -> None:
        super().__init__(*inputs, tensors=tensors)
        self.inputs, self.outputs = inputs, list[Value]()

    def new_output(self, heads: int, size: int) -> Value:
        self.outputs.append(Value(heads, size, self))
        return self.outputs[-1]

    def problem(self) -> str | None:
        """Why it cannot run, if its settings contradict each other."""
        return None

    def adjusted(self, weights: Weights, norm: Array) -> Array:
        """The weights of a norm that it folds. This comes before `load`."""
        return norm

    def balance_neighbours(self, weights: Weights, uses: Mapping[Node, int]) -> None:
        """This comes before any step is loaded. `uses` counts the nodes that read each."""

    def load(self, weights: Weights, wires: Wires) -> Loaded:
        raise NotImplementedError


class Embedding(Step):
    kind = "embedding"

    def __init__(self, matrix: Matrix) -> None:
        super().__init__(tensors=[matrix])
        self.matrix = matrix

    def load(self, weights: Weights, wires: Wires) -> Loaded:
        table, scales = weights.embedding(self.matrix)
        dtype = DTYPE_CODES.get(table.dtype, _core.INT8_CODE)
        size = table.nbytes + (0 if scales is None else scales.nbytes)
        native = _core.TokenEmbedding(table, scales, dtype, wires.outputs[0])
        rows = noise(self.matrix.ic)
        stand_in = _core.TokenEmbedding(rows, None, DTYPE_CODES[rows.dtype], wires.outputs[0])
        return Loaded(native, other_bytes=size, noise=stand_in)


class Projection(Step):
    """All the matrices that take one value, in one multiply."""

    folds, can_add = Folds.NORM, True

    def __init__(self, x: Value) -> None:
        super().__init__(x.in_heads(1))
        self.matrices: list[Matrix] = []

    def add(self, matrix: Matrix) -> Value:
        self.matrices.append(matrix)
        self.kind = ", ".join(each.module.rpartition(".")[2].partition("_proj")[0] for each in self.matrices)
        return self.new_output(1, matrix.oc)

    def tensors(self) -> Iterable[Tensor]:
        return self.matrices

    def adjusted(self, weights: Weights, norm: Array) -> Array:
        return weights.balanced(norm, self.matrices, sizes=norm)

    def load(self, weights: Weights, wires: Wires) -> Loaded:
        layer = MultiLinear(map(weights.linear, self.matrices))
        return Loaded(_core.OpStep(layer._op, wires.inputs[0], wires.outputs, wires.adds), layer._matrices)


class Head(Step):
    """Only the tokens whose logits are wanted go through it, and through what follows."""

    kind, folds = "head", Folds.NORM

    def __init__(self, x: Value, matrix: Matrix) -> None:
        super().__init__(x, tensors=[matrix])
        self.matrix = matrix

    def adjusted(self, weights: Weights, norm: Array) -> Array:
        return weights.without_outliers(norm, [self.matrix])

    def load(self, weights: Weights, wires: Wires) -> Loaded:
        layer = weights.linear(self.matrix)
        if layer.activations == FAST:  # its error goes straight into the logits, and most rows skip it
            layer = linear_on(layer._matrix, layer.team, PRECISE)
        return Loaded(_core.OpStep(layer._op, wires.inputs[0], wires.outputs, False), layer._matrices)


@dataclass(frozen=True)
class MlpSizes:
    hidden: int
    width: int
    activation: str | Clamped
    bias: bool = False

    def matrices(self, module: Module, parts: Sequence[str] = MLP_PARTS) -> list[Matrix]:
        """`parts` names the gate, up and down. If the first two are the same, each is half of that matrix."""
        halves = (0, 1, None) if parts[0] == parts[1] else (None,) * 3
        shapes = (self.width, self.hidden), (self.width, self.hidden), (self.hidden, self.width)
        return [Matrix(str(module[parts[at]]), *shapes[at], self.bias, half=halves[at]) for at in range(3)]

    def load(self, weights: Weights, matrices: Sequence[Matrix]) -> GatedMLP:
        return GatedMLP(*weights.mlp(matrices), activation=self.activation)


class Mlp(Step):
    kind, folds, can_add, reads_before_writing = "MLP", Folds.NORM, True, True

    def __init__(self, x: Value, module: Module, sizes: MlpSizes, parts: Sequence[str]) -> None:
        self.sizes, self._matrices = sizes, sizes.matrices(module, parts)
        super().__init__(x, tensors=self._matrices)

    def adjusted(self, weights: Weights, norm: Array) -> Array:
        # In the models that were measured, this norm's weights say little about the size of its results.
        return weights.balanced(norm, self._matrices[:2], sizes=None)

    def load(self, weights: Weights, wires: Wires) -> Loaded:
        layer = self.sizes.load(weights, self._matrices)
        return Loaded(_core.OpStep(layer._op, wires.inputs[0], wires.outputs, wires.adds), layer._matrices)


def linear(x: Value, module: Module, width: int, bias: bool = False) -> Value:
    """The module's matrix times the whole row, as one head."""
    if not isinstance(x.projection, Projection):
        x.projection = Projection(x)
    return x.projection.add(Matrix(str(module), width, x.width, bias))


def gated_mlp(x: Value, module: Module, parts: Sequence[str] = MLP_PARTS, **sizes: Any) -> Value:
    """down_proj(activation(gate_proj(x)) * up_proj(x)). `sizes` are those of `MlpSizes`."""
    return Mlp(x.in_heads(1), module, MlpSizes(x.width, **sizes), parts).new_output(1, x.width)


def read_activation(settings: Settings, name: str = "hidden_act", default: str = "silu") -> str:
    return _ACTIVATIONS[settings.choice(name, _ACTIVATIONS, default)]


def read_mlp(settings: Settings, activation: str = "", width: str = "intermediate_size", **rest: Any) -> Mlps:
    """`gated_mlp` with the model's activation, and the width that this setting gives."""
    activation = activation or read_activation(settings)
    return partial(gated_mlp, width=settings.size(width), activation=activation, **rest)
