"""Writes a prepared model: a decoder's weights after all the slow work, with its settings and tokenizer."""

from pathlib import Path

import msgspec

from intelgemm._base.progress import ProgressBar
from intelgemm._files import audit, manifest
from intelgemm._files.checkpoint import Checkpoint
from intelgemm._files.places import Folder
from intelgemm._files.prepared import Prepared
from intelgemm._files.writing import NewFolder, write_side_files
from intelgemm._layers.options import LayerOptions
from intelgemm._models import drafters, generation
from intelgemm._models.calibrating import Sample
from intelgemm._models.loading import (
    declaration_of,
    load_network,
    overridden_config,
    prepare_into,
    require_match,
)
from intelgemm._weights.preparing import gets_levels
from intelgemm._weights.recipe import FAST, Recipe
from intelgemm._weights.side_files import files_to_keep
from intelgemm._weights.writer import PreparedWriter


class Preparation:
    """Finds what is wrong with the settings or with the folder at once, before the long work."""

    def __init__(self, checkpoint: Checkpoint, out: Path, options: LayerOptions) -> None:
        self._checkpoint = checkpoint
        self._options = options
        self.declaration = declaration_of(checkpoint)
        for_generation = checkpoint.overrides.settings.keys() & generation.setting_names(checkpoint)
        if for_generation:
            raise ValueError(
                f"prepare changes only the model's settings; set {min(for_generation)} as you load it"
            )
        self._recipe = Recipe.of_decoder(options, checkpoint)
        self._folder = NewFolder(out)
        self._side_files = files_to_keep(checkpoint)
        weight_count = self.declaration.needs().weight_count
        self._folder.require_space(int(self._recipe.least_bytes_per_weight * weight_count))
        require_match(self.declaration, checkpoint, self._recipe)
        self._drafter = drafters.own(checkpoint, self.declaration, options)

    def needs_a_sample(self) -> bool:
        """Whether any matrix is still to be rounded to levels."""
        checkpoint = self._checkpoint
        if isinstance(checkpoint, Prepared) and checkpoint.has(self._recipe.precision):
            return False
        return any(gets_levels(checkpoint, self._recipe, each) for each in self.declaration.needs().matrices)

    def write(self, sample: Sample | None, bar: ProgressBar) -> None:
        checkpoint = self._checkpoint
        config = audit.without_quantization(overridden_config(checkpoint))
        with self._folder.filling() as folder:
            writer = PreparedWriter(self._folder, folder, self._options.team)
            prepare_into(writer, self.declaration, checkpoint, self._recipe, bar, sample)
            if self._drafter:
                self._add_drafter(self._drafter, writer, bar)
            write_side_files(folder, self._side_files, config)
            writer.finish(checkpoint.is_from_gguf)
            self._add_trial_result(folder)

    def _add_trial_result(self, folder: Path) -> None:
        """It spares each later load the trial, which takes nearly as long as the rest."""
        prepared = Prepared(Folder(folder))
        try:
            network = load_network(declaration_of(prepared), prepared, LayerOptions(self._options.team, FAST))
        except MemoryError:
            return
        whole = msgspec.structs.replace(prepared.manifest, uneven_attentions=list(network.uneven_attentions))
        (folder / manifest.NAME).write_bytes(whole.encoded())

    def _add_drafter(self, drafter: drafters.Found, writer: PreparedWriter, bar: ProgressBar) -> None:
        if drafter.kind is drafters.Kind.ASSISTANT:
            audit.warn(
                drafter.checkpoint.place, "a prepared model keeps no assistant; name it as the drafter"
            )
            return
        recipe = drafter.recipe(self._options)
        try:
            with writer.adding_drafter():
                prepare_into(writer, drafter.declaration, drafter.checkpoint, recipe, bar)
        except ValueError as error:
            drafters.warn_of_leaving_out(drafter.checkpoint, error)
