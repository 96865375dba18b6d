"""The base of all steps. A step is a part of a network that takes stages of its own."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from intelgemm import _core
from intelgemm._graph.values import Node, Value
from intelgemm._layers.dtypes import Array
from intelgemm._layers.layer import weight_bytes
from intelgemm._weights.parameters import Aim, Matrix, MlpMatrices, Reading
from intelgemm._weights.stores import PackedWeights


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


# From the rows of each of a step's inputs, and which of them start a sequence, to what its matrices take.
Reader = Callable[[Sequence[Array], Array], Iterable[Reading]]


@dataclass(frozen=True)
class Bound:
    """A step with its weights and its wires, ready to run."""

    native: _core.Step
    matrices: Sequence[_core.Matrix] = ()
    unread_bytes: int = 0  # of those matrices, that one token does not read
    other_bytes: int = 0  # that it holds beside them
    reader: Reader | None = None  # if its matrices can be calibrated

    @property
    def token_bytes(self) -> int:
        return weight_bytes(self.matrices) - self.unread_bytes


class Step(Node):
    """A subclass names its `parameters`, and makes its native step in `bind`. The rest is optional."""

    kind: str  # what reports call it
    folds = Folds.NOTHING
    can_add = False  # its result to what its output holds
    reads_before_writing = False  # so that its output may be one of its inputs
    pass_rows = 256  # with more, the buffers would leave the caches and the multiplies would gain nothing
    balancing_aim = Aim.NO_OUTLIERS  # for a norm that it folds, and `norm_readers`

    def __init__(self, *inputs: Value) -> None:
        super().__init__(*inputs)
        self.inputs = inputs
        self.outputs: list[Value] = []

    def new_output(self, heads: int, size: int) -> Value:
        output = Value(heads, size, self)
        self.outputs.append(output)
        return output

    def bind(self, weights: PackedWeights, wires: Wires) -> Bound:
        raise NotImplementedError

    def problem(self) -> str | None:
        """Why it cannot run, if its settings contradict each other."""
        return None

    def norm_readers(self) -> Sequence[Matrix]:
        """The matrices that multiply its first input, if nothing else in the step reads that."""
        return ()

    def mlps(self) -> Sequence[MlpMatrices]:
        return ()

    def shown_inputs(self) -> Mapping[str, int]:
        """The names under which the network can give out this step's inputs, each with its input's index."""
        return {}
