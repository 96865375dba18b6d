"""Runs a network a layer at a time, so that only one layer's weights need be in memory.

A *section* is the steps up to and including an MLP or a mixture. It runs as a network of its own, for all the
tokens at once. The values that later sections read wait in arrays.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from intelgemm import _core
from intelgemm._graph.attention import Attention
from intelgemm._graph.declaration import Declaration
from intelgemm._graph.step import Bound, Step
from intelgemm._graph.steps import Head, Input
from intelgemm._graph.values import Value
from intelgemm._graph.wiring import Wired
from intelgemm._layers.dtypes import Array
from intelgemm._layers.team import Team, planner_of, workers_of
from intelgemm._planning.planner import choose_light
from intelgemm._weights.parameters import Matrix, Needs, Reading
from intelgemm._weights.stores import PackedWeights


@dataclass(frozen=True)
class Section:
    wired: list[Wired]
    needs: Needs


def _matrices_of(wired: Wired) -> list[Matrix]:
    return [each for each in wired.step.parameters() if isinstance(each, Matrix)]


def sections_of(declaration: Declaration, needs: Needs) -> list[Section]:
    outputs_by_values = {attention.values: attention.output for attention in needs.attentions}
    sections = []
    steps: list[Wired] = []
    matrices: set[Matrix] = set()
    awaited: set[Matrix] = set()  # they are balanced with one that has come
    for wired in declaration.wiring.wired:
        steps.append(wired)
        matrices.update(_matrices_of(wired))
        awaited.update(outputs_by_values[each] for each in _matrices_of(wired) if each in outputs_by_values)
        is_last = wired is declaration.wiring.wired[-1]
        if is_last or (wired.step.mlps() and awaited <= matrices):
            sections.append(Section(steps, needs.among(matrices)))
            steps = []
            matrices = set()
            awaited = set()
    return sections


@dataclass
class _Parts:
    """A section's network, with the arrays that it takes and fills."""

    steps: list[_core.Step] = field(default_factory=list)
    inputs: list[_core.NetworkInput] = field(default_factory=list)
    outputs: list[_core.NetworkOutput] = field(default_factory=list)
    given: list[Array | None] = field(default_factory=list)
    results: list[Array | None] = field(default_factory=list)

    def take(self, rows: Array, place: _core.Place) -> None:
        self.inputs.append(_core.NetworkInput(name="", step=len(self.steps), place=place, is_required=True))
        self.steps.append(_core.Placeholder())
        self.given.append(rows)

    def give(self, formula: _core.Formula, shape: tuple[int, int]) -> Array:
        """The array that gets the formula's value, as that is before the next step."""
        result = np.empty(shape, np.float32)
        self.outputs.append(_core.NetworkOutput(step=len(self.steps), formula=formula))
        self.results.append(result)
        return result


@dataclass(frozen=True)
class Result:
    logits: Array  # of every token in the section that has the head, and of none in the others
    readings: Iterator[Reading]  # in the units of the balanced matrices; each is computed as it is asked for


class SectionRunner:
    """Takes some sequences of tokens through the sections, in their order."""

    def __init__(self, declaration: Declaration, pieces: Sequence[list[int]]) -> None:
        self._wiring = declaration.wiring
        self._pieces = list(pieces)
        self._is_first = np.concatenate([np.arange(len(piece)) == 0 for piece in pieces])
        self._waiting: dict[Value, Array] = {}
        self._by_step: dict[Step, Wired] = {wired.step: wired for wired in self._wiring.wired}
        self._last_readers = {
            value: wired for wired in self._wiring.wired for value in self._all_read_for(wired)
        }

    def _source_of(self, wired: Wired) -> Wired | None:
        """The attention whose cache this step reads. No cache outlives a section, so that runs again."""
        step = wired.step
        return self._by_step[step.kv_source] if isinstance(step, Attention) and step.kv_source else None

    def _all_read_for(self, wired: Wired) -> list[Value]:
        source = self._source_of(wired)
        return wired.reads() + (source.reads() if source else [])

    def _take_waiting(self, parts: _Parts, values: list[Value]) -> None:
        for value in dict.fromkeys(values):
            parts.take(self._waiting[value], self._wiring.place_of(value))

    def _append_sources(self, parts: _Parts, section: Section) -> None:
        """They come first, since they overwrite buffers that have other uses by now."""
        for source in dict.fromkeys(map(self._source_of, section.wired)):
            if source and source not in section.wired:
                assert isinstance(source.step, Attention)
                self._take_waiting(parts, source.reads())
                parts.steps.append(source.step.with_planes(2))

    def run(self, section: Section, weights: PackedWeights) -> Result:
        """`weights` has the section's matrices."""
        wiring = self._wiring
        rows = len(self._is_first)
        parts = _Parts()
        self._append_sources(parts, section)
        made = {value for wired in section.wired for value in wired.outputs}
        self._take_waiting(
            parts, [value for wired in section.wired for value in wired.reads() if value not in made]
        )

        read: list[tuple[Bound, list[Array]]] = []
        for wired in section.wired:
            wires = wiring.wires(wired, weights)
            bound = wired.step.bind(weights, wires)
            if bound.reader:
                inputs = zip(wires.inputs, wired.step.inputs, strict=True)
                read.append((bound, [parts.give(formula, (rows, x.width)) for formula, x in inputs]))
            if isinstance(wired.step, Input) and wired.step.is_required:
                parts.take(np.ones((rows, wired.outputs[0].width), np.float32), wires.outputs[0])
            else:
                parts.steps.append(bound.native)
            for value in wired.outputs:
                last_reader = self._last_readers.get(value)
                if last_reader and last_reader not in section.wired:
                    whole = _core.Formula([wiring.place_of(value)], [])
                    self._waiting[value] = parts.give(whole, (rows, value.width))
        parts.steps.append(_core.Placeholder())

        logits = self._run_parts(parts, section, weights.team)
        self._waiting = {
            value: array
            for value, array in self._waiting.items()
            if self._last_readers[value] not in section.wired
        }
        is_first = self._is_first
        return Result(
            logits,
            (each for bound, inputs in read if bound.reader for each in bound.reader(inputs, is_first)),
        )

    def _run_parts(self, parts: _Parts, section: Section, team: Team) -> Array:
        network = _core.Network(
            executor=workers_of(team).executor,
            steps=parts.steps,
            buffer_widths=self._wiring.buffer_widths,
            knobs=choose_light(planner_of(team).machine()),
            pass_rows=max(wired.step.pass_rows for wired in section.wired),
            inputs=parts.inputs,
            outputs=parts.outputs,
        )
        has_head = any(isinstance(wired.step, Head) for wired in section.wired)
        logits, _ = network.run(
            caches=[network.new_cache() for _ in self._pieces],
            tokens=self._pieces,
            logit_rows=[len(piece) if has_head else 0 for piece in self._pieces],
            require_room=lambda size: workers_of(team).require_room(size, "the rows of a sample of tokens"),
            step_ns=None,
            profile=None,
            exchange=_core.Exchange(inputs=parts.given, outputs=parts.results),
        )
        return logits
