"""A network before it is loaded. Declaring one reads no weights, so benchmarks and checks can do it too."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from intelgemm import _core
from intelgemm._graph import trial
from intelgemm._graph.model import Architecture, Model
from intelgemm._graph.steps import Loaded
from intelgemm._graph.tensors import Tensor, Weights
from intelgemm._graph.wiring import Wiring, nodes_behind
from intelgemm._layers.layer import packed_bytes
from intelgemm._layers.team import Team, planner_of, workers_of
from intelgemm._planning.planner import choose_light


@dataclass(frozen=True)
class Part:
    """A step as reports see it: its kind, and the bytes of weights that one token reads in it."""

    kind: str
    weights: int


@dataclass(frozen=True)
class Network:
    native: _core.Network
    parts: list[Part]
    matrices: list[_core.Matrix]
    nbytes: int
    vocab_size: int
    context: int
    widened: int  # the layers in which a trial found that attention needs two planes

    @property
    def token_bytes(self) -> int:
        """The bytes of weights that one token reads."""
        return sum(part.weights for part in self.parts)


class Declaration:
    def __init__(self, architecture: Architecture, model: Model) -> None:
        logits = architecture(model)
        self.model, self._nodes = model, nodes_behind(logits)
        self._wiring = Wiring(self._nodes, logits)
        self.steps = [each.step for each in self._wiring.wired]

    def tensors(self) -> Iterator[Tensor]:
        return (tensor for node in self._nodes for tensor in node.tensors())

    def _network(self, steps: list[_core.Step], team: Team) -> _core.Network:
        knobs = choose_light(planner_of(team).machine())
        pass_rows = max(step.pass_rows for step in self.steps)
        return _core.Network(workers_of(team).executor, steps, self._wiring.buffer_widths, knobs, pass_rows)

    def _run_sampled(self, loaded: list[Loaded], tokens: list[int], team: Team) -> None:
        steps = list[_core.Step]()
        for each in loaded:  # steps that share their keys share a trial, which looks at the first
            samplers = each.fast[1].samplers if each.fast else []
            steps += [*(sampler for sampler in samplers if sampler not in steps), each.native]
        network = self._network(steps, team)
        network.run([network.new_cache()], [tokens], [0], lambda size: None, None, None)

    def _run_trials(self, loaded: list[Loaded], team: Team) -> None:
        spread = [self.model.vocab_size * index // (trial.TOKENS + 1) for index in range(1, trial.TOKENS + 1)]
        self._run_sampled(loaded, spread, team)
        for each in loaded:
            if each.fast:
                each.fast[1].keep_samples_of_tokens()
        on_noise = [replace(each, native=each.noise or each.native) for each in loaded]
        self._run_sampled(on_noise, list(range(trial.TOKENS)), team)

    def load(self, weights: Weights) -> Network:
        uses = Counter(source for node in self._nodes for source in node.sources)
        for step in self.steps:
            step.balance_neighbours(weights, uses)
        loaded = [self._wiring.load(each, weights) for each in self._wiring.wired]
        if trials := {index: each.fast for index, each in enumerate(loaded) if each.fast}:
            self._run_trials(loaded, weights.options.team)
        allowed = {index: fast for index, (fast, tried) in trials.items() if not tried.needs_two_planes()}
        steps = [allowed.get(index, each.native) for index, each in enumerate(loaded)]
        native = self._network(steps, weights.options.team)
        parts = [Part(step.kind, each.token_bytes) for step, each in zip(self.steps, loaded, strict=True)]
        matrices = [matrix for each in loaded for matrix in each.matrices]
        nbytes = packed_bytes(matrices) + sum(each.other_bytes for each in loaded)
        sizes = nbytes, self.model.vocab_size, self.model.context
        return Network(native, parts, matrices, *sizes, widened=len(trials) - len(allowed))
