"""A network before it is loaded. Declaring one reads no weights, so benchmarks and checks can do it too."""

from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace

from intelgemm import _core
from intelgemm._decoder import trial
from intelgemm._decoder.architectures import ARCHITECTURES
from intelgemm._decoder.model import Architecture, Model
from intelgemm._decoder.settings import Settings
from intelgemm._decoder.steps import Loaded
from intelgemm._decoder.tensors import Tensor, Weights
from intelgemm._decoder.wiring import Wiring, nodes_behind
from intelgemm._decoder.wrappers import WRAPPERS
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


def architecture_of(settings: Settings) -> Architecture:
    if isinstance(kind := settings.values.get("model_type"), str) and kind not in ARCHITECTURES:
        known = ", ".join(sorted({name.removesuffix("_text") for name in [*ARCHITECTURES, *WRAPPERS]}))
        raise settings.error(f"its model_type is {kind!r:.60}, and the decoder runs {known}")
    return ARCHITECTURES[settings.choice("model_type", ARCHITECTURES)]


def _context_of(model: Model) -> int:
    most = model.longest_context
    if model.wanted_context is None:
        return min(most, model.default_context or most)
    if model.wanted_context > most:
        raise ValueError(f"the context must be from 1 to {most} for this model, got {model.wanted_context}")
    return model.wanted_context


def declare(settings: Settings, stored: Container[str] = (), context: int | None = None) -> Declaration:
    """Of a model that the decoder can run. `stored` is the names of its checkpoint's tensors."""
    architecture = architecture_of(settings)
    for name in settings.items("architectures"):
        if not str(name).endswith("ForCausalLM"):
            raise settings.error(f"it is a {name!s:.80}, and the decoder runs language models")
    model = Model(settings, stored, context)
    declaration = Declaration(architecture, model)
    model.longest_context = model.context or settings.size(
        "max_position_embeddings", high=_core.MAX_POSITIONS
    )
    model.context = _context_of(model)
    for step in declaration.steps:
        if problem := step.problem():
            raise settings.error(problem)
    settings.require_all_read()
    return declaration
