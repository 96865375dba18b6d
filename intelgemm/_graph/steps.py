"""The steps that every model is made of: the embedding, matrices, gated MLPs and the head."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from intelgemm import _core
from intelgemm._files.names import MLP_PARTS
from intelgemm._graph.modules import Module
from intelgemm._graph.settings import Settings
from intelgemm._graph.step import Bound, Folds, Reader, Step, Wires
from intelgemm._graph.values import Value
from intelgemm._layers.dtypes import DTYPE_CODES, Array
from intelgemm._layers.fused import Clamped, GatedMLP, MultiLinear, hidden_rows
from intelgemm._layers.layer import Layer, matrices_of, op_of
from intelgemm._weights.parameters import Aim, Matrix, MlpMatrices, Parameter, Reading
from intelgemm._weights.prepared import Table
from intelgemm._weights.stores import PackedWeights

HIDDEN_STATES = "hidden_states"  # the name of the head's input, as an output of the network
NEXT_HIDDEN_STATES = "next_hidden_states"  # a drafter's estimate of those, from which it guesses further
Block = Callable[[Value, Module], Value]
BlockByLayer = Callable[[Value, Module, int], Value]  # it takes the layer's index too
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
}


def input_name(module: str) -> str:
    """The name of a module's input, as an output of the network."""
    return f"{module}.input"


def _layer_as_step(layer: Layer, wires: Wires, reader: Reader | None = None) -> Bound:
    native = _core.OpStep(op_of(layer), wires.inputs[0], wires.outputs, wires.adds)
    return Bound(native, matrices_of(layer), reader=reader)


class Input(Step):
    """Rows that the caller gives by name. It must, unless a subclass can compute them."""

    kind = "input"
    is_required = True

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def bind(self, weights: PackedWeights, wires: Wires) -> Bound:
        return Bound(_core.Placeholder())


class Embedding(Input):
    kind = "embedding"
    is_required = False

    def __init__(self, matrix: Matrix) -> None:
        super().__init__(matrix.module)
        self.matrix = matrix

    def parameters(self) -> Iterable[Parameter]:
        return [self.matrix]

    def bind(self, weights: PackedWeights, wires: Wires) -> Bound:
        table = weights.unpacked(self.matrix, Table)
        return Bound(_lookup_in(table, wires), other_bytes=table.nbytes)


class TargetsEmbedding(Input):
    """A drafter's use of the table that its target holds."""

    kind = "embedding"
    is_required = False

    def bind(self, weights: PackedWeights, wires: Wires) -> Bound:
        assert weights.targets_embedding
        return Bound(_lookup_in(weights.targets_embedding, wires))


def _lookup_in(table: Table, wires: Wires) -> _core.TokenEmbedding:
    dtype = DTYPE_CODES.get(table.values.dtype, _core.INT8_CODE)
    return _core.TokenEmbedding(table.values, table.scales, dtype, wires.outputs[0])


class Output(Step):
    """A value that the caller may ask for by name."""

    kind = "output"
    folds = Folds.ALL

    def __init__(self, name: str, x: Value) -> None:
        super().__init__(x)
        self.name = name

    def shown_inputs(self) -> Mapping[str, int]:
        return {self.name: 0}

    def bind(self, weights: PackedWeights, wires: Wires) -> Bound:
        return Bound(_core.Placeholder())


class Projection(Step):
    """All the matrices that take one value, in one multiply."""

    folds = Folds.NORM
    can_add = True
    balancing_aim = Aim.MATCH_THE_NORM

    def __init__(self, x: Value) -> None:
        super().__init__(x.in_heads(1))
        self.matrices: list[Matrix] = []

    def add(self, matrix: Matrix) -> Value:
        self.matrices.append(matrix)
        last_names = (each.module.rpartition(".")[2] for each in self.matrices)
        self.kind = ", ".join(name.partition("_proj")[0] for name in last_names)  # such as "q, k, v"
        return self.new_output(1, matrix.oc)

    def parameters(self) -> Iterable[Parameter]:
        return self.matrices

    def norm_readers(self) -> Sequence[Matrix]:
        return self.matrices

    def shown_inputs(self) -> Mapping[str, int]:
        return {input_name(matrix.module): 0 for matrix in self.matrices}

    def bind(self, weights: PackedWeights, wires: Wires) -> Bound:
        def read(inputs: Sequence[Array], is_first: Array) -> Iterator[Reading]:
            yield Reading(matrices=self.matrices, rows=inputs[0], is_first=is_first)

        return _layer_as_step(MultiLinear([weights.layers[matrix] for matrix in self.matrices]), wires, read)


class Head(Step):
    """The matrix that gives the logits. Only the tokens whose logits are wanted go through it."""

    kind = "head"
    folds = Folds.NORM
    balancing_aim = Aim.ROOT_OF_THE_NORM

    def __init__(self, x: Value, matrix: Matrix) -> None:
        super().__init__(x)
        self.matrix = matrix

    def parameters(self) -> Iterable[Parameter]:
        return [self.matrix]

    def norm_readers(self) -> Sequence[Matrix]:
        return [self.matrix]

    def shown_inputs(self) -> Mapping[str, int]:
        return {HIDDEN_STATES: 0}

    def bind(self, weights: PackedWeights, wires: Wires) -> Bound:
        return _layer_as_step(weights.layers[self.matrix], wires)


@dataclass(frozen=True, kw_only=True)
class GatedMlp:
    """down(activation(gate(x)) * up(x)). Call it as `mlp(x, module)`."""

    width: int
    activation: str | Clamped
    bias: bool = False
    # The names of gate, up and down. If the first two are the same, each is half of that matrix.
    parts: tuple[str, str, str] = MLP_PARTS

    def __call__(self, x: Value, module: Module) -> Value:
        return Mlp(x.in_heads(1), module, self).new_output(1, x.width)

    def matrices(self, module: Module, hidden: int) -> MlpMatrices:
        gate, up, down = (str(module[part]) for part in self.parts)
        is_joined = gate == up
        return MlpMatrices(
            gate=Matrix(gate, self.width, hidden, self.bias, half=0 if is_joined else None),
            up=Matrix(up, self.width, hidden, self.bias, half=1 if is_joined else None),
            down=Matrix(down, hidden, self.width, self.bias),
        )

    def layer(self, weights: PackedWeights, matrices: MlpMatrices) -> GatedMLP:
        gate, up, down = (weights.layers[matrix] for matrix in matrices)
        return GatedMLP(gate, up, down, activation=self.activation)

    def reading_of_down(self, layer: GatedMLP, matrices: MlpMatrices, x: Array, is_first: Array) -> Reading:
        maker = None if isinstance(self.activation, Clamped) else matrices.up
        return Reading(matrices=[matrices.down], rows=hidden_rows(layer, x), is_first=is_first, maker=maker)


class Mlp(Step):
    kind = "MLP"
    folds = Folds.NORM
    can_add = True
    reads_before_writing = True
    # In the models that were measured, this norm's weights say little about the size of its results.
    balancing_aim = Aim.EQUAL_COLUMNS

    def __init__(self, x: Value, module: Module, mlp: GatedMlp) -> None:
        super().__init__(x)
        self._module = module
        self._mlp = mlp
        self.matrices = mlp.matrices(module, x.width)

    def parameters(self) -> Iterable[Parameter]:
        return self.matrices

    def norm_readers(self) -> Sequence[Matrix]:
        return [self.matrices.gate, self.matrices.up]

    def mlps(self) -> Sequence[MlpMatrices]:
        return [self.matrices]

    def shown_inputs(self) -> Mapping[str, int]:
        return {input_name(str(self._module)): 0}

    def bind(self, weights: PackedWeights, wires: Wires) -> Bound:
        layer = self._mlp.layer(weights, self.matrices)

        def read(inputs: Sequence[Array], is_first: Array) -> Iterator[Reading]:
            yield Reading(matrices=self.norm_readers(), rows=inputs[0], is_first=is_first)
            yield self._mlp.reading_of_down(layer, self.matrices, inputs[0], is_first)

        return _layer_as_step(layer, wires, read)


def linear(x: Value, module: Module, width: int, bias: bool = False) -> Value:
    """The module's matrix times the whole row, as one head. All the calls on one value run as one step."""
    if not isinstance(x.projection, Projection):
        x.projection = Projection(x)
    return x.projection.add(Matrix(str(module), width, x.width, bias))


def read_activation(settings: Settings, name: str = "hidden_act", default: str = "silu") -> str:
    return _ACTIVATIONS[settings.choice(name, _ACTIVATIONS, default)]


def read_mlp(
    settings: Settings,
    *,
    width: str = "intermediate_size",
    activation: str | None = None,
    bias: bool = False,
    parts: tuple[str, str, str] = MLP_PARTS,
) -> GatedMlp:
    """The model's MLP. `width` names a setting, and the activation is by default that of `hidden_act`."""
    activation = activation or read_activation(settings)
    return GatedMlp(width=settings.size(width), activation=activation, bias=bias, parts=parts)
