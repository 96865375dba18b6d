"""What every container is read into."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import numpy as np

from intelgemm import _core
from intelgemm._base import checks
from intelgemm._base.objects import once
from intelgemm._files import audit, names
from intelgemm._files.overrides import NO_OVERRIDES
from intelgemm._files.places import Folder, read_json
from intelgemm._files.tensors import Tensor
from intelgemm._files.weight import Weight
from intelgemm._layers.dtypes import Array, is_float
from intelgemm._layers.linear import Linear
from intelgemm._layers.options import LayerOptions
from intelgemm._layers.team import Team, workers_of
from intelgemm._planning.precision import Precision

_TIED_BY_DEFAULT = "gpt2|openai-gpt|gpt_neo|gpt_bigcode|bloom|opt|falcon|starcoder2|cohere|gemma|t5|mamba"


class Checkpoint(ABC):
    """Matrices by module name, and all other tensors by their own."""

    holds_layers = False  # which `linear` gives as they are
    lists_its_tokens = False  # every stop and special token, so that none is inferred from a config
    overrides = NO_OVERRIDES
    is_low_bit: bool | once[bool] = False  # some weights have under 8 bits

    def __init__(self, place: Folder) -> None:
        self.place = place

    @property
    def config(self) -> dict[str, Any]:
        return self.place.config

    @property
    def settings(self) -> dict[str, Any]:
        """`config`, and whatever else the checkpoint says about its model."""
        return self.config

    def for_decoder(self) -> "Checkpoint":
        """The same, with all that the decoder's architectures need under their names.

        Users of `load`, `convert` and `from_pretrained` count on fewer tensors being taken apart or renamed.
        """
        return self

    def check_settings(self) -> None:  # noqa: B027
        """Raises now the error about quantization settings that reading a weight would."""

    def shape_at_hand(self, name: str) -> tuple[int, ...] | None:
        """None if finding it would take a download."""
        return self.tensor(name).shape

    def side_file(self, name: str) -> dict[str, Any]:
        """One of the JSON files that go with a model, such as its tokenizer's, or nothing."""
        return read_json(path) if (path := self.place.fetch(name)) else {}

    def tokenizer_config(self) -> dict[str, Any]:
        """Each token that it names is a string, as it is not in older files."""
        config = self.side_file("special_tokens_map.json") | self.side_file("tokenizer_config.json")
        return {key: own.get("content", own) if type(own) is dict else own for key, own in config.items()}

    @abstractmethod
    def matrices(self) -> Iterable[str]:
        """The modules with a two-dimensional weight, embeddings included."""

    @abstractmethod
    def weight(self, module: str) -> Weight: ...

    @abstractmethod
    def others(self) -> Iterable[str]:
        """The tensors that are neither a matrix nor one of its scales."""

    @abstractmethod
    def read(self, name: str) -> Array | None:
        """One of `others`, or None if there is no such tensor."""

    @abstractmethod
    def tensor(self, name: str) -> Tensor: ...

    def tied_embedding(self) -> str | None:
        """The embedding that serves as the output head, if the head is not stored."""
        modules = list(self.matrices())
        embeddings = list(filter(names.is_token_embedding, modules))
        if not embeddings or any(map(names.is_head, modules)):
            return None
        return embeddings[0] if self._is_tied() else None

    def tied_head(self) -> str | None:
        """The head that serves as the embedding. Of two tied tensors, safetensors keeps the first by name."""
        modules = list(self.matrices())
        if any(map(names.is_token_embedding, modules)) or not self._is_tied():
            return None
        return next(filter(names.is_head, modules), None)

    def _is_tied(self) -> bool:
        config = self.config.get("text_config") if "tie_word_embeddings" not in self.config else None
        config = config if isinstance(config, dict) else self.config
        # Older files leave out a default. Then a language model with no head of its own is tied.
        classes = str(self.config.get("architectures") or "")
        is_language_model = bool(re.search("CausalLM|LMHead|ConditionalGeneration", classes))
        by_default = is_language_model or re.match(_TIED_BY_DEFAULT, str(self.config.get("model_type")))
        return bool(config.get("tie_word_embeddings", by_default))

    def canonical(self, module: str) -> str:
        return module

    def vector(self, name: str, *shape: int) -> Array:
        """One of `others`, as float32."""
        if (stored := self.read(name)) is None or not is_float(stored.dtype):
            raise self.tensor(name).error(f"must be floats, got {self.tensor(name).dtype}")
        with _core.DefaultFloatMode(), np.errstate(all="ignore"):
            if stored.shape != shape or not np.isfinite(values := stored.astype(np.float32)).all():
                wanted = f"{' x '.join(map(str, shape))} finite values"
                raise self.tensor(name).error(f"must be {wanted}, and has shape {list(stored.shape)}")
        return values

    def bias(self, module: str, oc: int) -> Array | None:
        return None if self.read(f"{module}.bias") is None else self.vector(f"{module}.bias", oc)

    def embedding(self, module: str, dtype: Any) -> Array:
        return self.weight(module).dense(dtype)

    def require_room(self, team: Team, size: int) -> None:
        workers_of(team).require_room(size, f"the weights of {self.place}")

    def keeps_groups(self, weight: Weight, precision: Precision) -> bool:
        """Whether a layer gets the weight's own groups. docs/checkpoints.md has the rule."""
        if not (own := weight.grouped) or precision.bits not in (None, own.traits.bits):
            return False
        if own.traits.bits < 8:
            return precision.bits is None or precision.group_size in (None, own.group_size)
        if precision.group_size:
            return precision.group_size == own.group_size
        return precision.bits is None and not weight.exact and self.is_low_bit

    def packed_bytes(self, weight: Weight, precision: Precision) -> int:
        """About what its layer takes."""
        own = weight.grouped if self.keeps_groups(weight, precision) else None
        form = own.form if own else precision.form
        return int(weight.oc * weight.ic * form.native.bytes_per_weight)

    def usable_weight(self, module: str) -> Weight:
        """A weight that means the same without the tensors around it, but for its bias."""
        if strangers := checks.listed(self._strangers.get(module, [])):
            raise ValueError(f"{self.place}: {module} comes with {strangers}, which intelgemm does not apply")
        return self.weight(module)

    @once
    def _strangers(self) -> dict[str, list[str]]:
        return audit.strangers(self.matrices(), self.others())

    def linear(self, module: str, options: LayerOptions) -> Linear:
        weight = self.usable_weight(module)
        return self.linear_of(weight, self.bias(module, weight.oc), options)

    def linear_of(self, weight: Weight, bias: Array | None, options: LayerOptions) -> Linear:
        rest = bias, options.team, options.activations
        if self.keeps_groups(weight, options.precision):
            return weight.grouped_linear(None, *rest)
        if options.precision.for_floats[1]:
            return weight.grouped_linear(options.precision, *rest)
        return weight.int8_linear(options.rotates, *rest)
