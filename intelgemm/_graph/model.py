"""What an architecture is given."""

from collections.abc import Callable, Container

from intelgemm._graph.settings import Settings
from intelgemm._graph.steps import Embedding, Head
from intelgemm._graph.tensors import Matrix, Module
from intelgemm._graph.values import Value
from intelgemm._graph.wrappers import renamed_modules


class Model:
    """`root` leads to every tensor. `stored` holds their names, where there is a checkpoint."""

    def __init__(
        self, settings: Settings, stored: Container[str] = (), wanted_context: int | None = None
    ) -> None:
        self.settings, self.root = settings, Module("", stored, renamed_modules(stored))
        self.hidden = settings.size("hidden_size")
        self.vocab_size = settings.size("vocab_size", high=1 << 24)
        self.layer_count = settings.size("num_hidden_layers", high=4096)
        self.context = 0  # the most positions; `read_rotary` raises it
        self.longest_context = 0  # that a user may ask for
        self.wanted_context = wanted_context  # by the user
        self.default_context: int | None = None  # where a longer one would change the logits
        self.states_scaled_context = False  # max_position_embeddings includes the factor of linear RoPE
        self.skipped: list[Module] = []  # whose tensors are known to change no logit

    @property
    def layers(self) -> list[Module]:
        return [self.root.model.layers[index] for index in range(self.layer_count)]

    def skip_prediction_layers(self, default: int = 1) -> None:
        """Some models have layers after the last, which guess tokens further ahead."""
        count = self.settings.size("num_mtp_layers", default, low=0, high=64)
        count = self.settings.size("num_nextn_predict_layers", count, low=0, high=64)
        self.skipped += [self.root.model.layers[self.layer_count + index] for index in range(count)]

    def embed(self, module: Module, width: int = 0) -> Value:
        matrix = Matrix(str(module), self.vocab_size, width or self.hidden, use="embedding")
        return Embedding(matrix).new_output(1, matrix.ic)

    def head(self, x: Value, module: Module) -> Value:
        """Where the checkpoint ties it to the embedding, that is loaded in its place."""
        self.settings.flag("tie_word_embeddings", False)
        matrix = Matrix(str(module), self.vocab_size, x.width)
        return Head(x.in_heads(1), matrix).new_output(1, self.vocab_size)


Architecture = Callable[[Model], Value]  # it returns the logits
