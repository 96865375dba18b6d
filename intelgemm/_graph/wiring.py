"""From an architecture's values to a list of steps that read and write numbered buffers.

1. Each step takes as many of the small operations before it as it can. The others become Elementwise steps.
2. A step whose result is only added to an older value adds it there itself.
3. Buffers are numbered, so that one which is no longer read is used again.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from intelgemm import _core
from intelgemm._graph.steps import Folds, Head, Loaded, Step, Wires
from intelgemm._graph.tensors import Weights
from intelgemm._graph.values import Joined, Node, Norm, Operation, Part, Recut, Value


class Spot(NamedTuple):
    """A `Place` in cpp/decoder/step.h, whose buffer is still named by the value that fills it."""

    buffer: Value
    first: int
    size: int
    heads: int
    stride: int


def _all_of(value: Value) -> Spot:
    return Spot(value, 0, value.size, value.heads, value.size)


class Formula(NamedTuple):
    """As in cpp/decoder/formula.h. Each operation comes with its operand, if it has one."""

    pieces: list[Spot]
    operations: list[tuple[Operation, Spot | None]]

    def buffers(self) -> list[Value]:
        return [spot.buffer for spot in self.pieces] + [spot.buffer for _, spot in self.operations if spot]


class Elementwise(Step):
    kind = "elementwise"

    def load(self, weights: Weights, wires: Wires) -> Loaded:
        return Loaded(_core.Elementwise(wires.inputs[0], wires.outputs[0]))


@dataclass
class Wired:
    step: Step
    inputs: list[Formula]
    outputs: list[Value]
    overwrites: Value | None = None  # whose buffer its output takes over
    adds: bool = False

    def reads(self) -> list[Value]:
        added_to = [self.overwrites] if self.adds and self.overwrites else []
        return [buffer for formula in self.inputs for buffer in formula.buffers()] + added_to


def nodes_behind(logits: Value) -> list[Node]:
    """All that the logits depend on, in the order in which it was made."""
    found: set[Node] = {logits}
    unvisited: list[Node] = [logits]
    while unvisited:
        new = set(unvisited.pop().sources) - found
        found |= new
        unvisited += new
    return sorted(found, key=lambda node: node.serial)


class _Folder:
    """It does the first task."""

    def __init__(self, nodes: list[Node], logits: Value) -> None:
        self._uses = Counter(source for node in nodes for source in node.sources)
        self._computed: set[Value] = set()
        self.wired: list[Wired] = []
        for node in nodes:
            if isinstance(node, Step):
                self._append(node, [self._formula(x, node.folds) for x in node.inputs], node.outputs)
        self.logits = self._spot(logits)

    def _append(self, step: Step, inputs: list[Formula], outputs: list[Value]) -> None:
        self.wired.append(Wired(step, inputs, outputs))
        self._computed.update(outputs)

    def _spot(self, value: Value) -> Spot:
        """Where it lies, after the step that computes it has been appended if need be."""
        if isinstance(value, Part):
            whole = self._spot(value.whole)
            return whole._replace(first=whole.first + value.first, size=value.size)
        if isinstance(value, Recut):
            return self._spot(value.whole)._replace(size=value.size, heads=value.heads, stride=value.size)
        if value not in self._computed:
            self._append(Elementwise(), [self._formula(value, Folds.ALL)], [value])
        return _all_of(value)

    def _formula(self, value: Value, folds: Folds) -> Formula:
        if folds is Folds.NORM and isinstance(value, Norm) and value.count == value.width:
            return Formula([self._spot(value.x)], [(value, None)])
        if folds is not Folds.ALL:
            return Formula([self._spot(value)], [])
        chain: list[Operation] = []

        def is_free(value: Value) -> bool:
            """What others need too gets a buffer, and is not computed for each of them."""
            return value not in self._computed and (not chain or self._uses[value] == 1)

        while isinstance(value, Operation) and is_free(value):
            chain.insert(0, value)
            value = value.x
        pieces = value.pieces if isinstance(value, Joined) and is_free(value) else [value]
        operations = [(each, self._spot(each.operand) if each.operand else None) for each in chain]
        return Formula(list(map(self._spot, pieces)), operations)


def _last_reads(wired: list[Wired]) -> dict[Value, Wired]:
    return {buffer: each for each in wired for buffer in each.outputs + each.reads()}


def _overwrite_where_possible(wired: list[Wired]) -> list[Wired]:
    """The second task. Also, an Elementwise step works in place if nothing else needs its input."""
    last_reads, kept = _last_reads(wired), list[Wired]()

    def is_spent(spot: Spot, reader: Wired) -> bool:
        is_whole = spot.heads * spot.size == spot.buffer.width
        return is_whole and last_reads[spot.buffer] is reader and reader.reads().count(spot.buffer) == 1

    for each in wired:
        kept.append(each)
        if not isinstance(each.step, Elementwise):
            continue
        (piece, *more), operations = each.inputs[0]
        if more or not is_spent(piece, each):
            continue
        each.overwrites = piece.buffer
        if [operation.kind for operation, _ in operations] != ["add"]:
            continue
        maker, older = kept[-2], operations[0][1]
        if not (maker.step.can_add and maker.outputs == [piece.buffer] and older and is_spent(older, each)):
            continue
        if maker.step.reads_before_writing or older.buffer not in maker.reads():
            kept[-2:] = [Wired(maker.step, maker.inputs, each.outputs, older.buffer, adds=True)]
    return kept


class Wiring:
    def __init__(self, nodes: list[Node], logits: Value) -> None:
        folder = _Folder(nodes, logits)
        self.wired = _overwrite_where_possible(folder.wired)
        self.buffer_widths = [logits.width]
        self._numbers: dict[Value, int] = {}
        self._number_buffers()
        last = folder.logits.buffer
        if self._numbers[last] != _core.LOGITS_BUFFER or last.width != logits.width:
            raise ValueError("an architecture must return the result of `head`, or operations on all of it")

    def _number_buffers(self) -> None:
        """The third task."""
        last_reads, free = _last_reads(self.wired), defaultdict[int, list[int]](list)
        for each in self.wired:
            for output in each.outputs:
                if isinstance(each.step, Head):
                    self._numbers[output] = _core.LOGITS_BUFFER
                elif each.overwrites:
                    self._numbers[output] = self._numbers[each.overwrites]
                elif free[output.width]:
                    self._numbers[output] = free[output.width].pop()
                else:
                    self._numbers[output] = len(self.buffer_widths)
                    self.buffer_widths.append(output.width)
            for buffer in dict.fromkeys(each.reads() + each.outputs):
                if last_reads[buffer] is each and buffer is not each.overwrites:
                    free[buffer.width].append(self._numbers[buffer])

    def _place(self, spot: Spot) -> _core.Place:
        return _core.Place(self._numbers[spot.buffer], spot.first, spot.size, spot.heads, spot.stride)

    def load(self, wired: Wired, weights: Weights) -> Loaded:
        adjust = partial(wired.step.adjusted, weights)

        def formula(pieces: list[Spot], operations: list[tuple[Operation, Spot | None]]) -> _core.Formula:
            loaded = [each.load(weights, spot and self._place(spot), adjust) for each, spot in operations]
            return _core.Formula(list(map(self._place, pieces)), loaded)

        inputs = [formula(*each) for each in wired.inputs]
        outputs = [self._place(_all_of(output)) for output in wired.outputs]
        return wired.step.load(weights, Wires(inputs, outputs, wired.adds))
