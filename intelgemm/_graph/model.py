"""What an architecture is given."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Protocol

from intelgemm._graph.modules import Module
from intelgemm._graph.settings import Settings
from intelgemm._graph.step import Step
from intelgemm._graph.steps import Embedding, Head, Input, Output, TargetsEmbedding
from intelgemm._graph.values import Value
from intelgemm._weights.parameters import Matrix, Role


class Target(Protocol):
    """The declaration of the model that a drafter guesses for."""

    @property
    def model(self) -> "Model": ...

    @property
    def steps(self) -> Sequence[Step]: ...


class Model:
    """A model's settings and the names of its modules. `root` leads to every tensor.

    Args:
        stored: the names of the checkpoint's tensors, if there is one.
        renamed: its names for some modules.
        wanted_context: the most tokens, if the user has said that.
        target: if this is a drafter, the model that it guesses for.
    """

    def __init__(
        self,
        settings: Settings,
        stored: Container[str] = (),
        renamed: Mapping[str, str] | None = None,
        wanted_context: int | None = None,
        target: Target | None = None,
    ) -> None:
        self.settings = settings
        self.target = target
        self.root = Module("", stored, renamed or {})
        self.hidden = settings.size("hidden_size")
        self.vocab_size = settings.size("vocab_size", high=1 << 24)
        self.layer_count = settings.size("num_hidden_layers", high=4096)
        self.skipped: list[Module] = []  # whose tensors are known to change no logit
        self.scope: Module | None = None  # if the checkpoint's other tensors are another network's
        self.outputs: list[Output] = []

        self.wanted_context = wanted_context
        self.longest_context = 0  # that a user may ask for; `read_rotary` raises it
        self.default_context: int | None = None  # where a longer one would change the logits

    @property
    def context(self) -> int:
        """The most tokens that the network will take."""
        if self.wanted_context is not None:
            return self.wanted_context
        if self.target:  # a drafter needs no more, and its RoPE may depend on the context
            return min(self.longest_context, self.target.model.context)
        return min(self.longest_context, self.default_context or self.longest_context)

    @property
    def layers(self) -> list[Module]:
        return [self.root.model.layers[index] for index in range(self.layer_count)]

    def skip_prediction_layers(self, default: int = 1) -> None:
        """Leaves out the layers after the last, which are a drafter's. See prediction.py."""
        if "eh_proj.weight" in self.root.model.layers[self.layer_count]:  # GGUF's settings do not count it
            default = 1
        self.settings.skip("mtp_layer_types", "mtp_mlp_layer_types")
        count = self.settings.size("num_mtp_layers", default, low=0, high=64)
        count = self.settings.size("num_nextn_predict_layers", count, low=0, high=64)
        self.skipped += [self.root.model.layers[self.layer_count + index] for index in range(count)]

    def embed(self, module: Module, width: int = 0) -> Value:
        """Each token's row of the module's table, which by default has the hidden size."""
        matrix = Matrix(str(module), self.vocab_size, width or self.hidden, role=Role.EMBEDDING)
        return Embedding(matrix).new_output(1, matrix.ic)

    def embed_as_target(self) -> Value:
        """Each token's row of the target's table."""
        assert self.target
        return TargetsEmbedding("target_embedding").new_output(1, self.target.model.hidden)

    def output(self, name: str, x: Value) -> None:
        """Lets the caller ask for a value. It must be made before the head."""
        self.outputs.append(Output(name, x))

    def input(self, name: str, width: int) -> Value:
        """A row for each token that the caller must give, such as another network's hidden states."""
        return Input(name).new_output(1, width)

    def head(self, x: Value, module: Module) -> Value:
        """The logits. Where the checkpoint ties the head to the embedding, that is loaded in its place."""
        self.settings.flag("tie_word_embeddings", False)
        matrix = Matrix(
            str(module), self.vocab_size, x.width, role=Role.DRAFT_HEAD if self.target else Role.HEAD
        )
        return Head(x.in_heads(1), matrix).new_output(1, self.vocab_size)


Architecture = Callable[[Model], Value]  # it returns the logits
