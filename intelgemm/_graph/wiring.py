"""From an architecture's values to a list of steps that read and write numbered buffers.

1. Folding: each step takes as many of the small operations before it as it can. The others become steps.
2. Overwriting: a step whose result is only added to an older value adds it there itself.
3. Numbering: a buffer that is no longer read is used again.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from intelgemm import _core
from intelgemm._graph.step import Bound, Folds, Step, Wires
from intelgemm._graph.steps import Head
from intelgemm._graph.values import Joined, Node, Norm, Operation, Reshaped, Slice, Value
from intelgemm._layers.dtypes import Array
from intelgemm._weights.parameters import Vector
from intelgemm._weights.stores import PackedWeights


@dataclass(frozen=True, kw_only=True)
class Region:
    """Some columns of a buffer, which is still named by the value that fills it. It becomes a `Place`."""

    buffer: Value
    first: int
    size: int
    heads: int
    stride: int  # from the start of one head to the next

    @classmethod
    def all_of(cls, value: Value) -> "Region":
        return cls(buffer=value, first=0, size=value.size, heads=value.heads, stride=value.size)


@dataclass(frozen=True)
class Folded:
    """An operation, and where its operand lies if it has one."""

    operation: Operation
    operand: Region | None = None


@dataclass(frozen=True)
class Formula:
    """What a step reads: the pieces, end to end in each head, and then the operations in turn."""

    pieces: list[Region]
    operations: list[Folded]

    def buffers(self) -> list[Value]:
        operands = [folded.operand for folded in self.operations if folded.operand]
        return [region.buffer for region in (*self.pieces, *operands)]


class Elementwise(Step):
    """Small operations that no other step could take."""

    kind = "elementwise"

    def bind(self, weights: PackedWeights, wires: Wires) -> Bound:
        return Bound(_core.Elementwise(wires.inputs[0], wires.outputs[0]))


@dataclass(eq=False)
class Wired:
    """A step, with what it reads and writes."""

    step: Step
    inputs: list[Formula]
    outputs: list[Value]
    overwrites: Value | None = None  # whose buffer its output takes over
    adds: bool = False  # to what that buffer holds

    def reads(self) -> list[Value]:
        added_to = [self.overwrites] if self.adds and self.overwrites else []
        return [buffer for formula in self.inputs for buffer in formula.buffers()] + added_to

    @property
    def balanced_norm(self) -> Norm | None:
        """The norm that the step has folded, if that may be balanced against the step's matrices."""
        if self.step.folds is not Folds.NORM or not self.inputs[0].operations or not self.step.norm_readers():
            return None
        norm = self.inputs[0].operations[0].operation
        assert isinstance(norm, Norm)
        return norm


def nodes_behind(*results: Node) -> list[Node]:
    """The results and all that they depend on, in the order in which it was made."""
    found = set(results)
    unvisited = list(results)
    while unvisited:
        new = set(unvisited.pop().sources) - found
        found |= new
        unvisited += new
    return sorted(found, key=lambda node: node.serial)


class _Folding:
    def __init__(self, nodes: list[Node], logits: Value) -> None:
        self._uses = Counter(source for node in nodes for source in node.sources)
        self._in_buffers: set[Value] = set()
        self.wired: list[Wired] = []
        for node in nodes:
            if isinstance(node, Step):
                self._append(node, [self._formula(x, node.folds) for x in node.inputs], node.outputs)
        self.logits = self._region(logits)

    def _append(self, step: Step, inputs: list[Formula], outputs: list[Value]) -> None:
        self.wired.append(Wired(step, inputs, outputs))
        self._in_buffers.update(outputs)

    def _region(self, value: Value) -> Region:
        """Where a value lies. If no step writes it yet, one is appended that does."""
        if isinstance(value, Slice):
            whole = self._region(value.whole)
            return replace(whole, first=whole.first + value.first, size=value.size)
        if isinstance(value, Reshaped):
            return replace(self._region(value.whole), size=value.size, heads=value.heads, stride=value.size)
        if value not in self._in_buffers:
            self._append(Elementwise(), [self._formula(value, Folds.ALL)], [value])
        return Region.all_of(value)

    def _formula(self, value: Value, folds: Folds) -> Formula:
        if folds is Folds.ALL:
            return self._longest_formula(value)
        if folds is Folds.NORM and isinstance(value, Norm) and value.weights.size == value.width:
            return Formula([self._region(value.x)], [Folded(value)])
        return Formula([self._region(value)], [])

    def _longest_formula(self, result: Value) -> Formula:
        def can_fold(value: Value) -> bool:
            """What others need too gets a buffer, so that it is not computed for each of them."""
            return value not in self._in_buffers and (value is result or self._uses[value] == 1)

        chain: list[Operation] = []
        start = result
        while isinstance(start, Operation) and can_fold(start):
            chain.insert(0, start)
            start = start.x
        pieces = start.pieces if isinstance(start, Joined) and can_fold(start) else [start]
        operations = [Folded(each, self._region(each.operand) if each.operand else None) for each in chain]
        return Formula(list(map(self._region, pieces)), operations)


def _last_users(wired: list[Wired]) -> dict[Value, Wired]:
    """For each buffer, the last step that reads or writes it."""
    return {buffer: each for each in wired for buffer in each.outputs + each.reads()}


class _Overwriting:
    """Lets Elementwise steps work in place, and moves a lone addition into the step before it."""

    def __init__(self, wired: list[Wired]) -> None:
        self._last_users = _last_users(wired)
        self.wired: list[Wired] = []
        for each in wired:
            if isinstance(each.step, Elementwise):
                self._append_elementwise(each)
            else:
                self.wired.append(each)

    def _is_spent(self, region: Region, reader: Wired) -> bool:
        """Whether it is a whole buffer that nothing needs, once the reader has read it there."""
        is_whole = region.heads * region.size == region.buffer.width
        is_last = self._last_users[region.buffer] is reader
        return is_whole and is_last and reader.reads().count(region.buffer) == 1

    def _append_elementwise(self, wired: Wired) -> None:
        pieces = wired.inputs[0].pieces
        if len(pieces) == 1 and self._is_spent(pieces[0], wired):
            previous = self.wired[-1]
            residual = self._residual_for(previous, wired)
            if residual:
                self.wired[-1] = replace(previous, outputs=wired.outputs, overwrites=residual, adds=True)
                return
            wired.overwrites = pieces[0].buffer
        self.wired.append(wired)

    def _residual_for(self, previous: Wired, elementwise: Wired) -> Value | None:
        """The buffer that `previous` can add its result to, if that is all that `elementwise` would do."""
        formula = elementwise.inputs[0]
        if [folded.operation.kind for folded in formula.operations] != ["add"]:
            return None
        # `+` makes the newer value the piece, and the older one the operand.
        if not previous.step.can_add or previous.outputs != [formula.pieces[0].buffer]:
            return None
        residual = formula.operations[0].operand
        if residual is None or not self._is_spent(residual, elementwise):
            return None
        would_spoil_its_input = residual.buffer in previous.reads() and not previous.step.reads_before_writing
        return None if would_spoil_its_input else residual.buffer


class Wiring:
    def __init__(self, nodes: list[Node], logits: Value) -> None:
        folding = _Folding(nodes, logits)
        self.wired = _Overwriting(folding.wired).wired
        self.buffer_widths = [logits.width]
        self._numbers: dict[Value, int] = {}
        self._number_buffers()
        last = folding.logits.buffer
        if self._numbers[last] != _core.LOGITS_BUFFER or last.width != logits.width:
            raise ValueError("an architecture must return the result of `head`, or operations on all of it")

    def _number_buffers(self) -> None:
        last_users = _last_users(self.wired)
        free_by_width = defaultdict[int, list[int]](list)
        for wired in self.wired:
            for output in wired.outputs:
                if isinstance(wired.step, Head):
                    self._numbers[output] = _core.LOGITS_BUFFER
                elif wired.overwrites:
                    self._numbers[output] = self._numbers[wired.overwrites]
                elif free_by_width[output.width]:
                    self._numbers[output] = free_by_width[output.width].pop()
                else:
                    self._numbers[output] = len(self.buffer_widths)
                    self.buffer_widths.append(output.width)
            for buffer in dict.fromkeys(wired.reads() + wired.outputs):
                if last_users[buffer] is wired and buffer is not wired.overwrites:
                    free_by_width[buffer.width].append(self._numbers[buffer])

    def _place(self, region: Region) -> _core.Place:
        buffer = self._numbers[region.buffer]
        return _core.Place(buffer, region.first, region.size, region.heads, region.stride)

    def place_of(self, output: Value) -> _core.Place:
        return self._place(Region.all_of(output))

    def native(
        self, formula: Formula, vectors: Mapping[Vector, Array], divisors: Array | None = None
    ) -> _core.Formula:
        """`divisors` are for the weights of a formula that is one balanced norm."""
        operations = []
        for folded in formula.operations:
            floats = folded.operation.floats(vectors)
            if divisors is not None:
                with _core.DefaultFloatMode():
                    floats = floats / divisors
            operand = self._place(folded.operand) if folded.operand else None
            operations.append(folded.operation.native(floats, operand))
        return _core.Formula(list(map(self._place, formula.pieces)), operations)

    def wires(self, wired: Wired, weights: PackedWeights) -> Wires:
        divisors = weights.norm_divisors.get(wired.step.norm_readers()[0]) if wired.balanced_norm else None
        inputs = [self.native(formula, weights.vectors, divisors) for formula in wired.inputs]
        return Wires(inputs, list(map(self.place_of, wired.outputs)), wired.adds)
