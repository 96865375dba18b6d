"""Finds the network that guesses for a model, which is its *target*, and loads it."""

from dataclasses import dataclass
from enum import Enum, auto

from intelgemm._base.progress import ProgressBar
from intelgemm._files import audit, choosing
from intelgemm._files.checkpoint import Checkpoint
from intelgemm._files.gguf import Gguf
from intelgemm._files.sources import Source
from intelgemm._graph.declaration import Declaration
from intelgemm._graph.network import Network
from intelgemm._layers.options import LayerOptions
from intelgemm._layers.team import workers_of
from intelgemm._models import registry
from intelgemm._models.loading import declaration_of, load_network, require_match
from intelgemm._models.opening import open_checkpoint
from intelgemm._vocabulary import comparing
from intelgemm._weights.recipe import Recipe

_ROOM_NEEDED = 2  # times its size, for one that nobody asked for: it must leave room for the caches
# What can be wrong with such a one. The model then loads without it.
_PROBLEMS = ValueError, OSError, MemoryError


class Kind(Enum):
    SMALLER_MODEL = auto()
    PREDICTION_LAYER = auto()
    ASSISTANT = auto()


@dataclass(frozen=True)
class Found:
    kind: Kind
    checkpoint: Checkpoint
    declaration: Declaration

    def recipe(self, options: LayerOptions) -> Recipe:
        return Recipe.of_decoder(_as_stored(options), self.checkpoint)

    def require_match(self, options: LayerOptions) -> int:
        """Refuses it as loading would, and returns about how many bytes it will take."""
        return require_match(self.declaration, self.checkpoint, self.recipe(options))

    def load(self, target: Network, options: LayerOptions, bar: ProgressBar) -> Network:
        return load_network(self.declaration, self.checkpoint, _as_stored(options), bar, target)


def _as_stored(options: LayerOptions) -> LayerOptions:
    """A drafter is small, so fewer bits would save little, and cost it right guesses."""
    return LayerOptions(options.team, options.activations)


def _helper_in(checkpoint: Checkpoint, target: Declaration) -> Found | None:
    """The checkpoint as an assistant, or else the prediction layer that it has."""
    if isinstance(checkpoint, Gguf) and checkpoint.prediction_layers:
        checkpoint = checkpoint.with_prediction_layers()
    checkpoint.check_settings()
    stored = checkpoint.tensor_names()
    if registry.is_assistant(checkpoint.config):
        declaration = registry.declare_assistant(checkpoint.place, checkpoint.config, stored, target)
        return Found(Kind.ASSISTANT, checkpoint, declaration)
    layer = registry.declare_prediction_layer(checkpoint.place, stored, target)
    return Found(Kind.PREDICTION_LAYER, checkpoint, layer) if layer else None


def named(source: Source, model: Checkpoint, target: Declaration, options: LayerOptions) -> Found:
    """The drafter that a user has asked for. It is checked before any weights load."""
    checkpoint = open_checkpoint(source)
    is_only_a_layer = isinstance(checkpoint, Gguf) and checkpoint.has_only_prediction_layers
    if is_only_a_layer or registry.is_assistant(checkpoint.config):
        found = _helper_in(checkpoint, target)
        if found is None:
            raise ValueError(
                f"the drafter {source} is the prediction layer of another model than {model.place}"
            )
    else:
        found = Found(Kind.SMALLER_MODEL, checkpoint, declaration_of(checkpoint, target))
        sizes = found.declaration.model.vocab_size, target.model.vocab_size
        difference = comparing.difference(checkpoint, model, sizes)
        if difference:
            raise ValueError(f"the drafter {source} has another vocabulary than {model.place}: {difference}")
    found.require_match(options)
    return found


def _beside(model: Gguf, target: Declaration) -> Found | None:
    """From the file whose name is the closest to the model's, among those that are made for its sizes."""
    names = choosing.prediction_files(model.place, model.file)
    # Reading a file's sizes takes its download, so only the closest one is fetched for that.
    for name in names[:1] + [name for name in names[1:] if model.place.at_hand(name)]:
        try:
            helper = Gguf(model.place, name, registry.gguf_layout)
        except ValueError as error:
            audit.warn(model.place, f"{name} is passed over as a prediction layer: {error}")
            continue
        if helper.guesses_for(model):
            return _helper_in(helper, target)
    return None


def _own(model: Checkpoint, target: Declaration) -> Found | None:
    family = registry.family_of(target.model.settings)
    found = _helper_in(model, target) if family.prediction else None
    if found is None and isinstance(model, Gguf) and (family.prediction or family.assistant):
        return _beside(model, target)
    return found


def warn_of_leaving_out(model: Checkpoint, error: Exception) -> None:
    audit.warn(model.place, f"its prediction layer is left out, so it may answer more slowly: {error}")


def own(model: Checkpoint, target: Declaration, options: LayerOptions) -> Found | None:
    """The drafter that comes with a model, if there is one and it is whole."""
    try:
        found = _own(model, target)
        if found:
            found.require_match(options)
    except _PROBLEMS as error:
        warn_of_leaving_out(model, error)
        return None
    return found


def load_if_it_fits(found: Found, target: Network, options: LayerOptions, bar: ProgressBar) -> Network | None:
    try:
        size = found.require_match(options)
        workers_of(options.team).require_room(_ROOM_NEEDED * size, "its weights, and as much for caches")
        return found.load(target, options, bar)
    except _PROBLEMS as error:
        warn_of_leaving_out(found.checkpoint, error)
        return None
