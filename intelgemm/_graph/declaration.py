"""A network before it has weights. Declaring one reads none, so benchmarks and checks can do it too."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

from intelgemm import _core
from intelgemm._graph import trial
from intelgemm._graph.attention import Attention
from intelgemm._graph.model import Architecture, Model
from intelgemm._graph.network import Network, Part
from intelgemm._graph.step import Bound
from intelgemm._graph.steps import Embedding, Input
from intelgemm._graph.wiring import Wiring, nodes_behind
from intelgemm._layers.layer import packed_bytes
from intelgemm._layers.team import planner_of, workers_of
from intelgemm._planning.planner import choose_light
from intelgemm._weights.parameters import Matrix, Needs, NormAndReaders, Parameter, Vector
from intelgemm._weights.prepared import Table
from intelgemm._weights.recipe import FAST
from intelgemm._weights.stores import PackedWeights

_OPERAND_NAMES = ("queries", "keys", "values")


class _Shown(NamedTuple):
    """An output of the network, which is an input of one of its steps."""

    step: int
    input: int


class Declaration:
    def __init__(self, architecture: Architecture, model: Model) -> None:
        logits = architecture(model)
        self.model = model
        self._nodes = nodes_behind(logits, *model.outputs)
        self.wiring = Wiring(self._nodes, logits)
        self.steps = [wired.step for wired in self.wiring.wired]
        self._attentions = [step for step in self.steps if isinstance(step, Attention)]
        self._operand_names = {
            step: [f"attention.{index}.{name}" for name in _OPERAND_NAMES[: len(step.operands)]]
            for index, step in enumerate(self._attentions)
        }

    def parameters(self) -> Iterator[Parameter]:
        return (parameter for node in self._nodes for parameter in node.parameters())

    def needs(self) -> Needs:
        parameters = list(self.parameters())
        matrices = [parameter for parameter in parameters if isinstance(parameter, Matrix)]
        repeated = [matrix.module for matrix, count in Counter(matrices).items() if count > 1]
        if repeated:  # balancing would suit only one of its uses
            raise ValueError(f"an architecture must use each matrix once, and uses {repeated[0]} again")
        norms = []
        for wired in self.wiring.wired:
            if wired.balanced_norm:
                readers = tuple(wired.step.norm_readers())
                norms.append(NormAndReaders(wired.balanced_norm.weights, readers, wired.step.balancing_aim))
        uses = Counter(source for node in self._nodes for source in node.sources)
        return Needs(
            vectors=[parameter for parameter in parameters if isinstance(parameter, Vector)],
            matrices=matrices,
            norms=norms,
            attentions=list(filter(None, (step.matrices_around(uses) for step in self._attentions))),
            mlps=[mlp for step in self.steps for mlp in step.mlps()],
        )

    def bind(self, weights: PackedWeights, trial_result: Collection[int] | None = None) -> Network:
        """The network on these weights. It runs the trial, unless its `uneven_attentions` are given."""
        bound = [wired.step.bind(weights, self.wiring.wires(wired, weights)) for wired in self.wiring.wired]
        if weights.activations != FAST or not self._attentions:
            return self._network(bound, weights)

        with_a_cache = {step: names for step, names in self._operand_names.items() if not step.kv_source}
        uneven = {step for index, step in enumerate(with_a_cache) if index in (trial_result or ())}
        if trial_result is None and with_a_cache:
            uneven = trial.steps_that_need_two_planes(self._network(bound, weights), with_a_cache)
        for step in with_a_cache.keys() - uneven:
            step.planes = 1
        for index, each in enumerate(self.steps):
            if isinstance(each, Attention):
                bound[index] = Bound(each.native)
        widened = sum((step.kv_source or step) in uneven for step in self._attentions)
        found = [index for index, step in enumerate(with_a_cache) if step in uneven]
        return replace(self._network(bound, weights), widened=widened, uneven_attentions=found)

    def _outputs(self) -> dict[str, _Shown]:
        outputs: dict[str, _Shown] = {}
        for step_index, step in enumerate(self.steps):
            shown = dict(step.shown_inputs())
            if isinstance(step, Attention):
                shown |= {name: index for index, name in enumerate(self._operand_names[step])}
            outputs |= {name: _Shown(step_index, index) for name, index in shown.items()}
        return outputs

    def _native_input(self, index: int, step: Input) -> _core.NetworkInput:
        place = self.wiring.place_of(step.outputs[0])
        return _core.NetworkInput(name=step.name, step=index, place=place, is_required=step.is_required)

    def _native_output(self, shown: _Shown, weights: PackedWeights) -> _core.NetworkOutput:
        """Its formula leaves balancing out, so that it gives the model's own values."""
        formula = self.wiring.wired[shown.step].inputs[shown.input]
        return _core.NetworkOutput(step=shown.step, formula=self.wiring.native(formula, weights.vectors))

    def _network(self, bound: list[Bound], weights: PackedWeights) -> Network:
        inputs = {index: step for index, step in enumerate(self.steps) if isinstance(step, Input)}
        outputs = self._outputs()
        shown_values = {name: self.steps[shown.step].inputs[shown.input] for name, shown in outputs.items()}
        native = _core.Network(
            executor=workers_of(weights.team).executor,
            steps=[each.native for each in bound],
            buffer_widths=self.wiring.buffer_widths,
            knobs=choose_light(planner_of(weights.team).machine()),
            pass_rows=max(step.pass_rows for step in self.steps),
            inputs=[self._native_input(index, step) for index, step in inputs.items()],
            outputs=[self._native_output(shown, weights) for shown in outputs.values()],
            only_reads_caches=any(step.foreign_index is not None for step in self._attentions),
        )
        matrices = [matrix for each in bound for matrix in each.matrices]
        tables = (weights.unpacked(step.matrix, Table) for step in self.steps if isinstance(step, Embedding))
        return Network(
            native=native,
            parts=[
                Part(step.kind, each.token_bytes, each.unread_bytes)
                for step, each in zip(self.steps, bound, strict=True)
            ],
            matrices=matrices,
            embedding=next(tables, None),
            nbytes=packed_bytes(matrices) + sum(each.other_bytes for each in bound),
            vocab_size=self.model.vocab_size,
            context=self.model.context,
            input_widths={step.name: step.outputs[0].width for step in inputs.values()},
            required_inputs=frozenset(step.name for step in inputs.values() if step.is_required),
            output_shapes={name: (value.heads, value.size) for name, value in shown_values.items()},
        )
