"""What every container is read into."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable

import numpy as np

from intelgemm import _core
from intelgemm._base import checks
from intelgemm._base.checks import Json
from intelgemm._base.objects import once
from intelgemm._files import audit, names
from intelgemm._files.overrides import NO_OVERRIDES
from intelgemm._files.places import Place
from intelgemm._files.tensors import Tensor
from intelgemm._files.weight import Weight
from intelgemm._layers.dtypes import Array, is_float

# The model types whose head transformers ties to the embedding unless the config says otherwise.
_TIED_BY_DEFAULT = "gpt2|openai-gpt|gpt_neo|gpt_bigcode|bloom|opt|falcon|starcoder2|cohere|gemma|t5|mamba"


class Checkpoint(ABC):
    """A model's files: its settings, its matrices by module name, and all other tensors by their own."""

    overrides = NO_OVERRIDES
    is_from_gguf = False  # so its biases, its special tokens and its template follow llama.cpp's rules

    def __init__(self, place: Place) -> None:
        self.place = place

    @abstractmethod
    def matrices(self) -> Iterable[str]:
        """The modules with a two-dimensional weight, embeddings included."""

    @abstractmethod
    def weight(self, module: str) -> Weight:
        """One of `matrices`."""

    @abstractmethod
    def others(self) -> Iterable[str]:
        """The tensors that are neither a matrix nor one of its scales."""

    @abstractmethod
    def read(self, name: str) -> Array | None:
        """One of `others`, or None if there is no such tensor."""

    @abstractmethod
    def tensor(self, name: str) -> Tensor:
        """Where a tensor lies."""

    @property
    def config(self) -> Json:
        """The model's settings, under the names that config.json has."""
        return self.place.json("config.json")

    @property
    def is_low_bit(self) -> bool:
        """Whether some of its weights have under 8 bits."""
        return False

    def check_settings(self) -> None:  # noqa: B027
        """Raises now the error about quantization settings that reading a weight would."""

    def shape_at_hand(self, name: str) -> tuple[int, ...] | None:
        """A tensor's shape, or None if finding it would take a download."""
        return self.tensor(name).shape

    def canonical(self, module: str) -> str:
        """The name under which `matrices` lists a module, given that name or the file's own."""
        return module

    def tensor_names(self) -> set[str]:
        return {f"{module}.weight" for module in self.matrices()} | set(self.others())

    def tied_embedding(self) -> str | None:
        """The embedding that serves as the output head, if the head is not stored."""
        modules = list(self.matrices())
        embeddings = list(filter(names.is_token_embedding, modules))
        if not embeddings or any(map(names.is_head, modules)):
            return None
        return embeddings[0] if self.may_tie_its_head() else None

    def tied_head(self) -> str | None:
        """The head that serves as the embedding. Of two tied tensors, safetensors keeps the first by name."""
        modules = list(self.matrices())
        if any(map(names.is_token_embedding, modules)) or not self.may_tie_its_head():
            return None
        return next(filter(names.is_head, modules), None)

    def may_tie_its_head(self) -> bool:
        """Whether one stored matrix may be both the embedding and the head."""
        for config in (self.config, self.config.get("text_config")):
            if isinstance(config, dict) and "tie_word_embeddings" in config:
                return bool(config["tie_word_embeddings"])
        # Older files leave out a default. Then a language model with no head of its own is tied.
        classes = str(self.config.get("architectures") or "")
        if re.search("CausalLM|LMHead|ConditionalGeneration", classes):
            return True
        return bool(re.match(_TIED_BY_DEFAULT, str(self.config.get("model_type"))))

    def vector(self, name: str, *shape: int) -> Array:
        """One of `others`, as finite float32 of this shape."""
        stored = self.read(name)
        if stored is None or not is_float(stored.dtype):
            raise self.tensor(name).error(f"must be floats, got {self.tensor(name).dtype}")
        with _core.DefaultFloatMode(), np.errstate(all="ignore"):
            values = stored.astype(np.float32)
        if values.shape != shape or not np.isfinite(values).all():
            wanted = f"{' x '.join(map(str, shape))} finite values"
            raise self.tensor(name).error(f"must be {wanted}, and has shape {list(stored.shape)}")
        return values

    def bias(self, module: str, oc: int) -> Array | None:
        name = f"{module}.bias"
        return None if self.read(name) is None else self.vector(name, oc)

    def require_usable(self, module: str) -> None:
        """Refuses a weight whose meaning may depend on an unknown tensor beside it."""
        unknown = self._unknown_parts.get(module)
        if unknown:
            problem = f"comes with {checks.listed(unknown)}, which intelgemm does not apply"
            raise ValueError(f"{self.place}: {module} {problem}")

    def usable_weight(self, module: str) -> Weight:
        self.require_usable(module)
        return self.weight(module)

    @once
    def _unknown_parts(self) -> dict[str, list[str]]:
        return audit.unknown_parts(self.matrices(), self.others())
