"""From a source to its layers."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from intelgemm._base import checks
from intelgemm._files import audit, choosing, gguf_header, lora, names
from intelgemm._files.checkpoint import Checkpoint
from intelgemm._files.gguf import Gguf
from intelgemm._files.overrides import NO_OVERRIDES, Overrides
from intelgemm._files.places import Folder, locate
from intelgemm._files.shards import Shards
from intelgemm._layers.linear import Linear
from intelgemm._layers.options import LayerOptions
from intelgemm._layers.team import Team, workers_of
from intelgemm._planning.plan import INT8

Source = str | os.PathLike[str]


def _named_file(place: Folder, file: str) -> Checkpoint:
    path = place.fetch(file)
    if path is None:
        raise FileNotFoundError(f"{place} has no file {file}")
    with path.open("rb") as stream:
        is_gguf = stream.read(4) == gguf_header.MAGIC
    return Gguf(place, file) if is_gguf else Shards(place, [file])


def _model_in(place: Folder) -> Checkpoint:
    if files := choosing.safetensors_files(place):
        return Shards(place, files)
    if file := choosing.only_gguf(place):
        if lora.SETTINGS_FILE in place.names():
            problem = f"has an adapter, which cannot be merged into {file}; name that file to run it as it is"
            raise ValueError(f"{place} {problem}")
        return Gguf(place, file)
    raise choosing.why_no_model(place)


def open_checkpoint(
    source: Source,
    revision: str | None = None,
    gguf_file: str | None = None,
    overrides: Overrides = NO_OVERRIDES,
    **hub_options: Any,
) -> Checkpoint:
    kind = re.fullmatch(r"(.+):([\w.-]+)", source) if isinstance(source, str) else None
    kind = None if kind and os.path.exists(kind[0]) else kind
    place, file = locate(kind[1] if kind else source, revision, **hub_options)
    file = choosing.gguf_of_type(place, kind[2]) if kind else file
    if gguf_file is not None and (file or not isinstance(gguf_file, str)):
        raise ValueError(f"gguf_file must name a file in the source, a folder or Hub id; got {gguf_file!r}")
    file = file or gguf_file
    checkpoint = _named_file(place, file) if file else _model_in(place)
    checkpoint.overrides = overrides
    return checkpoint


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


def _may_hold_matrices(checkpoint: Checkpoint, name: str) -> bool:
    module = name.rpartition(".")[0]
    if audit.is_harmless(name) or not names.may_be_matrix(module) or names.is_embedding(module):
        return False
    shape = checkpoint.shape_at_hand(name)
    return "experts" in name if shape is None else sum(size > 1 for size in shape) > 1


class Layers(Mapping[str, Linear]):
    """A checkpoint's matrices by module name. Each is read and packed when it is first asked for."""

    def __init__(self, checkpoint: Checkpoint, options: LayerOptions) -> None:
        self._checkpoint, self._options = checkpoint, options
        self._stored_as = {name: name for name in checkpoint.matrices() if not names.is_embedding(name)}
        if embedding := checkpoint.tied_embedding():
            self._stored_as["lm_head"] = embedding
        if left := [name for name in checkpoint.others() if _may_hold_matrices(checkpoint, name)]:
            named = checks.listed(left, 3)
            audit.warn(checkpoint.place, f"no layer is made of {named}; from_pretrained may read them")
        self._loaded: dict[str, Linear] = {}

    def _module(self, name: Any) -> str:
        if name not in self:
            raise _NoSuchLayerError(name, self._stored_as)
        return self._stored_as[self._checkpoint.canonical(name)]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._checkpoint.canonical(name) in self._stored_as

    def __getitem__(self, name: str) -> Linear:
        if (module := self._module(name)) not in self._loaded:
            checkpoint, options = self._checkpoint, self._options
            size = checkpoint.packed_bytes(weight := checkpoint.usable_weight(module), options.precision)
            workers_of(options.team).require_room(size, f"the weights of {module}")
            self._loaded[module] = checkpoint.linear_of(weight, checkpoint.bias(module, weight.oc), options)
        return self._loaded[module]

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored_as)

    def __len__(self) -> int:
        return len(self._stored_as)

    def format(self, name: str) -> str:
        """How the file stores this layer, in words."""
        return self._checkpoint.weight(self._module(name)).format

    def requantized(self, name: str) -> bool:
        """False if the layer has the file's own integers."""
        weight, precision = self._checkpoint.weight(self._module(name)), self._options.precision
        is_exact = weight.exact and precision.form == INT8
        return not (is_exact or self._checkpoint.keeps_groups(weight, precision))

    def __repr__(self) -> str:
        place, loaded = self._checkpoint.place, len(self._loaded)
        return f"<{len(self)} layers of {place}, {loaded} loaded; see .format and .requantized>"


def load(
    source: Source,
    *,
    team: Team | None = None,
    activations: str = "int8",
    bits: int | None = None,
    group_size: int | None = None,
    revision: str | None = None,
    gguf_file: str | None = None,
) -> Layers:
    """Opens a file, a folder or a Hub id as a lazy mapping from module names to Linear layers.

    A bad checkpoint raises ValueError, and a missing one OSError. Nothing is ever unpickled.
    """
    options = LayerOptions.of(team, activations, bits, group_size)
    return Layers(open_checkpoint(source, revision, gguf_file), options)
