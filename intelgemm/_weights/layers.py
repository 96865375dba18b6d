"""A checkpoint's matrices as layers, for users who take them one by one."""

from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches

from intelgemm._base import checks
from intelgemm._base.objects import once
from intelgemm._files import audit, names
from intelgemm._files.checkpoint import Checkpoint
from intelgemm._layers.linear import Linear
from intelgemm._layers.options import LayerOptions
from intelgemm._layers.team import workers_of
from intelgemm._weights.packing import round_and_pack
from intelgemm._weights.recipe import Recipe


class _NoSuchLayerError(KeyError):
    def __init__(self, name: object, known: Iterable[str] = ()) -> None:
        super().__init__(name)
        self._known = known

    def __str__(self) -> str:  # the search is slow, and `get` never needs it
        (name,) = self.args
        if names.is_embedding(str(name)):
            return f"{name!r} is an embedding, and those are left out"
        close = get_close_matches(str(name), list(self._known), n=1, cutoff=0.5)
        return f"no layer is called {name!r}" + (f"; the closest is {close[0]!r}" if close else "")


def _may_hold_matrices(checkpoint: Checkpoint, name: str) -> bool:
    module = name.rpartition(".")[0]
    if audit.is_harmless(name) or not names.may_be_matrix(module) or names.is_embedding(module):
        return False
    shape = checkpoint.shape_at_hand(name)
    return "experts" in name if shape is None else sum(size > 1 for size in shape) > 1


class LayerNames:
    """The names under which users ask for a checkpoint's layers."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.stored_as = {name: name for name in checkpoint.matrices() if not names.is_embedding(name)}
        embedding = checkpoint.tied_embedding()
        if embedding:
            self.stored_as["lm_head"] = embedding

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._checkpoint.canonical(name) in self.stored_as

    def module(self, name: str) -> str:
        """The checkpoint's module for a name. It raises KeyError."""
        if name not in self:
            raise _NoSuchLayerError(name, self.stored_as)
        return self.stored_as[self._checkpoint.canonical(name)]


class Layers(Mapping[str, Linear]):
    """A checkpoint's matrices by module name. Each is read and packed when it is first asked for."""

    def __init__(self, checkpoint: Checkpoint, options: LayerOptions) -> None:
        self._checkpoint = checkpoint
        self._options = options
        self._names = LayerNames(checkpoint)
        self._loaded: dict[str, Linear] = {}
        left_out = [name for name in checkpoint.others() if _may_hold_matrices(checkpoint, name)]
        if left_out:
            named = checks.listed(left_out, 3)
            audit.warn(checkpoint.place, f"no layer is made of {named}; from_pretrained may read them")

    @once
    def _recipe(self) -> Recipe:
        return Recipe.of_layers(self._options, self._checkpoint)

    def _load(self, module: str) -> Linear:
        team = self._options.team
        weight = self._checkpoint.usable_weight(module)
        holding = self._recipe.holding(module, weight)
        workers_of(team).make_room(holding.nbytes(weight), f"the weights of {module}")
        return round_and_pack(weight, holding, self._checkpoint.bias(module, weight.oc), team)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> Linear:
        module = self._names.module(name)
        if module not in self._loaded:
            self._loaded[module] = self._load(module)
        return self._loaded[module]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names.stored_as)

    def __len__(self) -> int:
        return len(self._names.stored_as)

    def format(self, name: str) -> str:
        """How the file stores this layer, in words."""
        return self._checkpoint.weight(self._names.module(name)).format

    def requantized(self, name: str) -> bool:
        """False if the layer has the file's own integers."""
        module = self._names.module(name)
        return not self._recipe.holding(module, self._checkpoint.weight(module)).keeps_integers

    def __repr__(self) -> str:
        counts = f"{len(self)} layers of {self._checkpoint.place}, {len(self._loaded)} loaded"
        return f"<{counts}; see .format and .requantized>"
