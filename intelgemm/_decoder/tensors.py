"""The tensors that an architecture asks for. They are checked against the checkpoint before any is read."""

from collections.abc import Callable
from math import prod
from typing import TypeVar

from intelgemm import _core
from intelgemm._base.checks import listed
from intelgemm._checkpoints import audit
from intelgemm._checkpoints.checkpoint import Checkpoint, Options
from intelgemm._checkpoints.gguf import Gguf
from intelgemm._checkpoints.weight import Weight
from intelgemm._decoder.settings import refusal
from intelgemm._layers.dtypes import Array
from intelgemm._layers.linear import Linear
from intelgemm._layers.team import team_or_default

_Loaded = TypeVar("_Loaded")
Progress = Callable[[str], None]


class Tensors:
    """Each `want` method notes a tensor, and returns a function that loads it."""

    def __init__(self, checkpoint: Checkpoint, options: Options) -> None:
        self.checkpoint, self.options, self.team = checkpoint, options, team_or_default(options.team)
        self._stored = {f"{module}.weight" for module in checkpoint.matrices()} | set(checkpoint.others())
        self._matrices: dict[str, tuple[int, int]] = {}
        self._vectors: dict[str, int] = {}
        self._packed: list[str] = []
        self._other_bytes = self.loads = 0
        self.progress: Progress = lambda name: None

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def _require(self, name: str) -> None:
        if name not in self:
            raise refusal(self.checkpoint.place, f"it lacks {name}, which its settings call for")

    def skip(self, prefix: str) -> None:
        self._stored = {name for name in self._stored if not name.startswith(prefix)}

    def _note_matrix(self, module: str, oc: int, ic: int) -> None:
        self._require(f"{module}.weight")
        self._matrices[module] = oc, ic
        self.loads += 1

    def want_vector(self, name: str, size: int) -> Callable[[], Array]:
        self._require(name)
        self._vectors[name] = size
        return lambda: self.checkpoint.vector(name, size)

    def want_norm(self, module: str, size: int, epsilon: float) -> Callable[[], _core.Norm]:
        weights = self.want_vector(f"{module}.weight", size)
        return lambda: _core.Norm(weights(), epsilon)

    def _with_progress(self, module: str, read: Callable[[], _Loaded]) -> Callable[[], _Loaded]:
        def load() -> _Loaded:
            self.progress(module)
            return read()

        return load

    def want_linear(self, module: str, oc: int, ic: int, bias: bool = False) -> Callable[[], Linear]:
        self._note_matrix(module, oc, ic)
        self._packed.append(module)
        # GGUF has no setting for biases: a layer has one if it is there.
        if f"{module}.bias" in self if isinstance(self.checkpoint, Gguf) else bias:
            self.want_vector(f"{module}.bias", oc)
        return self._with_progress(module, lambda: self.checkpoint.linear(module, self.options))

    def want_weight(self, module: str, oc: int, ic: int) -> Callable[[], Weight]:
        """For a matrix that is packed in a way of its own."""
        self._note_matrix(module, oc, ic)
        self._other_bytes += 2 * oc * ic
        return self._with_progress(module, lambda: self.checkpoint.weight(module))

    def want_embedding(self, module: str, tokens: int, size: int) -> Callable[[], Array]:
        self._note_matrix(module, tokens, size)
        self._other_bytes += 2 * tokens * size
        return self._with_progress(module, lambda: self.checkpoint.embedding(module))

    def require_all_wanted(self) -> None:
        wanted = {f"{module}.weight" for module in self._matrices} | set(self._vectors)
        if unused := audit.unused(self._stored, wanted):
            raise refusal(self.checkpoint.place, f"the decoder has no use for the tensor {listed(unused)}")

    def least_bytes(self) -> int:
        """What the network needs at the least, as far as is known without downloading it."""
        checkpoint, precision = self.checkpoint, self.options.precision
        each = 0.5 if checkpoint.is_low_bit and not precision.bits else precision.form.native.bytes_per_weight
        return self._other_bytes + int(each * sum(prod(self._matrices[module]) for module in self._packed))

    def check_shapes(self) -> int:
        """Returns the bytes that the network needs."""
        matrices, packed, size = set(self.checkpoint.matrices()), set(self._packed), self._other_bytes
        for module, (oc, ic) in self._matrices.items():
            if module not in matrices:
                raise self.checkpoint.tensor(f"{module}.weight").error("must be a matrix")
            if ((weight := self.checkpoint.weight(module)).oc, weight.ic) != (oc, ic):
                raise weight.tensor.error(
                    f"is {weight.oc} x {weight.ic}, and the settings call for {oc} x {ic}"
                )
            size += self.checkpoint.packed_bytes(weight, self.options.precision) * (module in packed)
        for name, length in self._vectors.items():
            self.checkpoint.vector(name, length)
        return size
