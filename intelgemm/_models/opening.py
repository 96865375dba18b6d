"""Opens what a user names as a model, with what its family knows about its files."""

from contextlib import suppress
from functools import partial

from intelgemm._files.checkpoint import Checkpoint
from intelgemm._files.gguf import Gguf
from intelgemm._files.hub import DEFAULT_HUB_OPTIONS, HubOptions
from intelgemm._files.overrides import NO_OVERRIDES, Overrides
from intelgemm._files.prepared import Prepared
from intelgemm._files.shards import Shards
from intelgemm._files.sources import ModelFiles, Preview, Source, find_model
from intelgemm._layers.options import LayerOptions
from intelgemm._layers.team import Team
from intelgemm._models import loading, registry
from intelgemm._weights.layers import Layers


def open_checkpoint(
    source: Source,
    revision: str | None = None,
    gguf_file: str | None = None,
    overrides: Overrides = NO_OVERRIDES,
    hub_options: HubOptions = DEFAULT_HUB_OPTIONS,
    preview: Preview = lambda files: None,
) -> Checkpoint:
    files = find_model(source, revision, gguf_file, hub_options, preview)
    checkpoint: Checkpoint
    if files.is_gguf:
        checkpoint = Gguf(files.place, files.names[0], registry.gguf_layout)
    elif files.is_prepared:
        checkpoint = Prepared(files.place)
    else:
        checkpoint = Shards(files.place, files.names, registry.stacking)
    checkpoint.overrides = overrides
    return checkpoint


def _refuse_early(overrides: Overrides, files: ModelFiles) -> None:
    """Raises what loading would, as far as the settings show it."""
    with suppress(OSError):  # loading will meet it again, and say more
        if files.is_gguf:
            gguf = Gguf(files.place, files.names[0], registry.gguf_layout, is_preview=True)
            gguf.overrides = overrides
            loading.require_tensors(loading.declaration_of(gguf), gguf)
        else:
            shards = Shards(files.place, [], registry.stacking)
            shards.overrides = overrides
            loading.declaration_of(shards)


def open_for_decoder(
    source: Source,
    revision: str | None = None,
    gguf_file: str | None = None,
    overrides: Overrides = NO_OVERRIDES,
) -> Checkpoint:
    """A checkpoint for the decoder. One that it cannot run is refused before its weights are downloaded."""
    return open_checkpoint(source, revision, gguf_file, overrides, preview=partial(_refuse_early, overrides))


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
