"""From a source to its layers."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from intelgemm._base import checks
from intelgemm._checkpoints import gguf_header, names
from intelgemm._checkpoints.files import locate
from intelgemm._checkpoints.gguf import Gguf, split_files
from intelgemm._checkpoints.shards import Shards
from intelgemm._checkpoints.weight import Checkpoint
from intelgemm._layers.linear import Linear
from intelgemm._layers.team import Team, team_or_default

Source = str | os.PathLike[str]
_USUAL_FILES = ("model.safetensors", "model.safetensors.index.json")


def open_checkpoint(source: Source) -> Checkpoint:
    place, file = locate(source)
    if file and (path := place.fetch(file)):
        with path.open("rb") as stream:
            return Gguf(place, file) if stream.read(4) == gguf_header.MAGIC else Shards(place, [file])
    if usual := next(filter(place.fetch, _USUAL_FILES), None):
        return Shards(place, [usual])
    listed = place.names()
    for suffix in (".safetensors.index.json", ".safetensors"):
        if files := [name for name in listed if name.endswith(suffix)]:
            return Shards(place, files)
    sets = sorted({split_files(name)[0] for name in listed if name.endswith(".gguf")})
    if len(sets := [name for name in sets if "q8_0" in name.lower()] or sets) == 1:
        return Gguf(place, sets[0])
    if sets:
        raise ValueError(f"{place} has several GGUF files, so name one: {', '.join(sets)}")
    if pickles := [name for name in listed if name.endswith((".bin", ".pt", ".pth"))]:
        raise ValueError(
            f"{place} has only pickles such as {pickles[0]}, which are never loaded: use safetensors"
        )
    raise FileNotFoundError(f"{place} has no .safetensors or .gguf file")


class _NoSuchLayerError(KeyError):
    def __init__(self, name: Any, known: Iterable[str] = ()) -> None:
        super().__init__(name)
        self._known = known

    def __str__(self) -> str:  # the search is slow, and `get` never needs it
        (name,) = self.args
        if names.is_embedding(str(name)):
            return f"{name!r} is an embedding, and those are left out"
        close = get_close_matches(str(name), list(self._known), n=1, cutoff=0.5)
        return f"no layer is called {name!r}" + (f"; the closest is {close[0]!r}" if close else "")


class Layers(Mapping[str, Linear]):
    """A checkpoint's matrices by module name. Each is read and packed when it is first asked for."""

    def __init__(self, checkpoint: Checkpoint, team: Team | None, activations: str) -> None:
        self._checkpoint, self._team, self._activations = checkpoint, team, activations
        self._stored_as = {name: name for name in checkpoint.matrices() if not names.is_embedding(name)}
        if embedding := checkpoint.tied_embedding():
            self._stored_as["lm_head"] = embedding
        if stacks := [name for name in checkpoint.others() if name.endswith("experts.down_proj")]:
            message = (
                f"{checkpoint.place} stores experts as stacks, such as {stacks[0]}; only from_pretrained "
                "reads those"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        self._loaded: dict[str, Linear] = {}

    def _module(self, name: Any) -> str:
        if name not in self:
            raise _NoSuchLayerError(name, self._stored_as)
        return self._stored_as[self._checkpoint.canonical(name)]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._checkpoint.canonical(name) in self._stored_as

    def __getitem__(self, name: str) -> Linear:
        if (module := self._module(name)) not in self._loaded:
            self._loaded[module] = self._checkpoint.linear(module, self._team, self._activations)
        return self._loaded[module]

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored_as)

    def __len__(self) -> int:
        return len(self._stored_as)

    def format(self, name: str) -> str:
        """How the file stores this layer, in words."""
        return self._checkpoint.weight(self._module(name)).format

    def requantized(self, name: str) -> bool:
        """False if the layer has the file's own int8 weights and scales, bit for bit."""
        return self._checkpoint.weight(self._module(name)).exact is None

    def __repr__(self) -> str:
        return (
            f"<{len(self)} layers of {self._checkpoint.place}, {len(self._loaded)} loaded; see .format "
            "and .requantized>"
        )


def load(source: Source, *, team: Team | None = None, activations: str = "int8") -> Layers:
    """Opens a file, a folder or a Hub id as a lazy mapping from module names to Linear layers.

    A bad checkpoint raises ValueError, and a missing one OSError. Nothing is ever unpickled.
    """
    checks.choice("activations", activations, checks.PLANES)
    return Layers(open_checkpoint(source), team and team_or_default(team), activations)
