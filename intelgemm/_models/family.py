"""How a file in `families` describes its models."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from intelgemm._files import stacks
from intelgemm._files.gguf_layout import GgufLayout
from intelgemm._files.stacks import Stacking
from intelgemm._graph.model import Architecture, Model
from intelgemm._graph.prediction import PredictionModules, after_the_last_layer


@dataclass(frozen=True, kw_only=True)
class Wrapper:
    """A type of checkpoint that holds the text model beside encoders for images or sound."""

    model_type: str
    defaults: Mapping[str, object] = field(default_factory=dict)  # for what its text_config may leave out
    ignored: tuple[str, ...] = ()  # settings of its text_config that transformers' wrapper does not apply


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """A layer in the model's checkpoint that guesses further tokens."""

    architecture: Architecture
    modules: Callable[[Model], PredictionModules] = after_the_last_layer


@dataclass(frozen=True, kw_only=True)
class Assistant:
    """A type of checkpoint that guesses for the model, and reads its caches."""

    model_type: str
    architecture: Architecture
    gguf: GgufLayout


@dataclass(frozen=True, kw_only=True)
class Family:
    """All that is particular to one `model_type`."""

    model_type: str  # as config.json gives it
    architecture: Architecture
    aliases: tuple[str, ...] = ()  # further model types that are the same
    # transformers' defaults for this type, where they differ from those of the functions that read them.
    defaults: Mapping[str, object] = field(default_factory=dict)
    wrapper: Wrapper | None = None
    prediction: Prediction | None = None
    assistant: Assistant | None = None
    gguf: tuple[GgufLayout, ...] = ()
    stacking: Stacking = stacks.USUAL  # how its safetensors files stack a layer's experts, if they do
    layer_lists: tuple[str, ...] = ("layers",)  # the names that its files have for the list of layers
