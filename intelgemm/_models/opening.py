"""Opens what a user names as a model, with what its family knows about its files."""

from intelgemm._files.checkpoint import Checkpoint
from intelgemm._files.gguf import Gguf
from intelgemm._files.hub import DEFAULT_HUB_OPTIONS, HubOptions
from intelgemm._files.overrides import NO_OVERRIDES, Overrides
from intelgemm._files.prepared import Prepared
from intelgemm._files.shards import Shards
from intelgemm._files.sources import Source, find_model
from intelgemm._layers.options import LayerOptions
from intelgemm._layers.team import Team
from intelgemm._models import registry
from intelgemm._weights.layers import Layers


def open_checkpoint(
    source: Source,
    revision: str | None = None,
    gguf_file: str | None = None,
    overrides: Overrides = NO_OVERRIDES,
    hub_options: HubOptions = DEFAULT_HUB_OPTIONS,
) -> Checkpoint:
    files = find_model(source, revision, gguf_file, hub_options)
    checkpoint: Checkpoint
    if files.is_gguf:
        checkpoint = Gguf(files.place, files.names[0], registry.gguf_layout)
    elif files.is_prepared:
        checkpoint = Prepared(files.place)
    else:
        checkpoint = Shards(files.place, files.names, registry.stacking)
    checkpoint.overrides = overrides
    return checkpoint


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
