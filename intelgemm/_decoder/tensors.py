"""The tensors that an architecture asks for. They are checked against the checkpoint before any is read."""

import re
from collections.abc import Callable

from intelgemm import _core
from intelgemm._checkpoints.gguf import Gguf
from intelgemm._checkpoints.weight import Checkpoint
from intelgemm._decoder.settings import listed, refusal
from intelgemm._layers.dtypes import Array
from intelgemm._layers.linear import Linear
from intelgemm._layers.team import Team

Progress = Callable[[str], None]

# RoPE's frequencies follow from the settings. The scales are for engines whose cache has 8 bits.
_HARMLESS = re.compile(r".*\.rotary_emb\.inv_freq|.*\.self_attn\.(\w+\.)?(k|v|kv|q|prob)_(scale|zero_point)")


class Tensors:
    """Each `want` method notes a tensor, and returns a function that loads it."""

    def __init__(self, checkpoint: Checkpoint, team: Team, activations: str) -> None:
        self.checkpoint, self.team, self.activations = checkpoint, team, activations
        self._stored = {f"{module}.weight" for module in checkpoint.matrices()} | set(checkpoint.others())
        self._matrices: dict[str, tuple[int, int]] = {}
        self._vectors: dict[str, int] = {}
        self.bytes_needed = self.loads = 0
        self.progress: Progress = lambda name: None

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def _require(self, name: str) -> None:
        if name not in self:
            raise refusal(self.checkpoint.place, f"it lacks {name}, which its settings call for")

    def _note_matrix(self, module: str, oc: int, ic: int, size: int) -> None:
        self._require(f"{module}.weight")
        self._matrices[module] = oc, ic
        self.bytes_needed += size
        self.loads += 1

    def want_vector(self, name: str, size: int) -> Callable[[], Array]:
        self._require(name)
        self._vectors[name] = size
        return lambda: self.checkpoint.vector(name, size)

    def want_norm(self, module: str, size: int, epsilon: float) -> Callable[[], _core.Norm]:
        weights = self.want_vector(f"{module}.weight", size)
        return lambda: _core.Norm(weights(), epsilon)

    def want_linear(self, module: str, oc: int, ic: int, bias: bool = False) -> Callable[[], Linear]:
        self._note_matrix(module, oc, ic, oc * ic)
        # GGUF has no setting for biases: a layer has one if it is there.
        if f"{module}.bias" in self if isinstance(self.checkpoint, Gguf) else bias:
            self.want_vector(f"{module}.bias", oc)

        def load() -> Linear:
            self.progress(module)
            return self.checkpoint.linear(module, self.team, self.activations)

        return load

    def want_embedding(self, module: str, tokens: int, size: int) -> Callable[[], Array]:
        self._note_matrix(module, tokens, size, 2 * tokens * size)

        def load() -> Array:
            self.progress(module)
            return self.checkpoint.embedding(module)

        return load

    def require_all_wanted(self) -> None:
        wanted = {f"{module}.weight" for module in self._matrices} | set(self._vectors)
        if unused := sorted(name for name in self._stored - wanted if not _HARMLESS.fullmatch(name)):
            raise refusal(self.checkpoint.place, f"the decoder has no use for the tensor {listed(unused)}")

    def check_shapes(self) -> None:
        matrices = set(self.checkpoint.matrices())
        for module, (oc, ic) in self._matrices.items():
            if module not in matrices:
                raise self.checkpoint.tensor(f"{module}.weight").error("must be a matrix")
            if ((weight := self.checkpoint.weight(module)).oc, weight.ic) != (oc, ic):
                raise weight.tensor.error(
                    f"is {weight.oc} x {weight.ic}, and the settings call for {oc} x {ic}"
                )
        for name, size in self._vectors.items():
            self.checkpoint.vector(name, size)
