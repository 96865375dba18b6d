"""Converts any checkpoint that we read to compressed-tensors, by the recipe that loading it would follow."""

import re
from pathlib import Path

from intelgemm._base.checks import Json
from intelgemm._base.progress import Progress
from intelgemm._files import audit, names
from intelgemm._files.checkpoint import Checkpoint
from intelgemm._files.gguf import Gguf
from intelgemm._files.prepared import Prepared
from intelgemm._files.safetensors import Entry
from intelgemm._files.shards import Shards
from intelgemm._files.tensors import DTYPES, FLOATS
from intelgemm._files.weight import Weight
from intelgemm._files.writing import Item, NewFolder
from intelgemm._layers.dtypes import Array
from intelgemm._planning.precision import AS_STORED, Precision
from intelgemm._weights import compressed_tensors
from intelgemm._weights.recipe import Holding, Recipe
from intelgemm._weights.side_files import files_to_keep


def _is_as_transformers_has_it(prepared: Prepared) -> bool:
    """Preparing takes stacks of experts apart, drops encoders, and keeps a GGUF file's own settings."""
    has_experts = any(map(names.is_routed_expert, prepared.matrices()))
    return not (has_experts or "text_config" in prepared.config or prepared.is_from_gguf)


def _require_convertible(checkpoint: Checkpoint, precision: Precision) -> None:
    if isinstance(checkpoint, Prepared) and not _is_as_transformers_has_it(checkpoint):
        raise ValueError(
            f"{checkpoint.place} was prepared in a form that transformers cannot run; convert its source"
        )
    bits, _ = precision.for_floats
    if bits not in (4, 8):
        raise ValueError(f"convert writes 4 or 8 bits, got {bits}")
    if checkpoint.is_low_bit and precision.bits is None:
        advice = "which intelgemm loads as they are; to quantize them again, give --bits"
        raise ValueError(f"{checkpoint.place} has weights of under 8 bits, {advice}")


def _unquantized_config(checkpoint: Checkpoint) -> Json:
    """The source's config, with the user's changes."""
    config = checkpoint.config_for_transformers() if isinstance(checkpoint, Gguf) else checkpoint.config
    if str(config.get("model_type")).startswith("llama4"):
        raise ValueError(f"{checkpoint.place} is a llama4, whose layout of experts we do not write")
    unknown = checkpoint.overrides.settings.keys() - {*config, *audit.quantization_settings(config)}
    if unknown:
        raise ValueError(f"convert changes only the settings of config.json, which lacks {min(unknown)}")
    return audit.without_quantization(checkpoint.overrides.applied_to(config))


def _staying_in_stacks(checkpoint: Shards, has_groups: bool) -> set[str]:
    """The experts' matrices whose stacks are copied whole."""
    staying = set()
    for module, matrix in checkpoint.stacked.items():
        is_float = checkpoint.tensor(matrix.stack).dtype in FLOATS
        # Float stacks load to the same 8 bits. For fewer, they are taken apart if transformers reads that.
        is_unstacked = has_groups and matrix.stacking.can_be_unstacked
        if not matrix.stacking.is_usual or (is_float and not is_unstacked):
            staying.add(module)
    return staying


class Conversion:
    """Reads all the headers first, so that a source that cannot be read fails before the long work."""

    def __init__(self, checkpoint: Checkpoint, out: Path, precision: Precision = AS_STORED) -> None:
        _require_convertible(checkpoint, precision)
        self._checkpoint = checkpoint
        self._recipe = Recipe.of_conversion(precision)
        _, self._group_size = precision.for_floats
        self._config = _unquantized_config(checkpoint)
        self._folder = NewFolder(out)

        # What becomes of the modules. transformers adds a head where the file has none.
        self.kept: list[str] = []
        self.requantized: list[str] = []
        self.left_float: list[str] = [] if "lm_head" in checkpoint.matrices() else ["lm_head"]
        self.unshrunk = 0  # tensors that stay float only because transformers needs that

        matrices, others = list(checkpoint.matrices()), list(checkpoint.others())
        if isinstance(checkpoint, Shards):
            staying = _staying_in_stacks(checkpoint, has_groups=bool(self._group_size))
            matrices, others = checkpoint.with_whole_stacks(staying)
        self.items = [*map(self._converted, matrices), *map(self._copied, others)]
        self._side_files = files_to_keep(checkpoint)
        if all(map(names.is_embedding, checkpoint.matrices())):
            raise ValueError(f"{checkpoint.place} has no linear layer to convert")
        self._folder.require_space(sum(item.nbytes for item in self.items))

    def config(self) -> Json:
        quantized = [*self.kept, *self.requantized]
        settings = compressed_tensors.quantization_config(self._recipe.precision, quantized, self.left_float)
        return self._config | {"quantization_config": settings}

    def write(self, progress: Progress) -> None:
        self._folder.write(self.items, self._side_files, self.config(), progress)

    def _copied(self, name: str) -> Item:
        checkpoint = self._checkpoint
        tensor = checkpoint.tensor(name)
        tensor.read(slice(0))  # refuses a type that we cannot read
        if len(tensor.shape) > 2 and re.match("[FIU]8", tensor.dtype) and not audit.is_harmless(name):
            raise tensor.error(f"is a stack of {tensor.dtype} matrices, which convert does not read")
        if len(tensor.shape) == 3 and ".experts." in name:
            self.unshrunk += 1

        def read() -> list[Array]:
            values = checkpoint.read(name)
            assert values is not None
            return [values]

        return Item(
            name, [Entry(name, tensor.dtype if tensor.dtype in DTYPES else "F32", tensor.shape)], read
        )

    def _converted(self, module: str) -> Item:
        checkpoint = self._checkpoint
        weight = checkpoint.usable_weight(module)
        holding = self._recipe.holding(module, weight)
        if self._stays_float(module, weight, holding):
            self.left_float.append(module)
            return self._as_floats(module, weight)
        (self.kept if holding.keeps_integers else self.requantized).append(module)
        return compressed_tensors.quantized_item(
            module, weight.oc, weight.ic, holding, read=lambda: checkpoint.weight(module)
        )

    def _is_conv1d(self, module: str, weight: Weight) -> bool:
        checkpoint = self._checkpoint
        return (
            isinstance(checkpoint, Shards) and weight.tensor.dtype in FLOATS and checkpoint.is_conv1d(module)
        )

    def _stays_float(self, module: str, weight: Weight, holding: Holding) -> bool:
        """Whether the format cannot hold it as the recipe says. Loading then rounds it to the same bits."""
        is_ragged = bool(self._group_size and weight.ic % self._group_size)  # groups must fill a row there
        if is_ragged and names.is_routed_expert(module):
            raise weight.tensor.error(
                f"has {weight.ic} columns, which groups of {self._group_size} do not fill"
            )
        if is_ragged or self._recipe.spares(module):
            return True
        if names.is_embedding(module) or self._is_conv1d(module, weight):  # only nn.Linear is quantized there
            return True
        return names.is_head_or_router(module) and not holding.keeps_integers

    def _as_floats(self, module: str, weight: Weight) -> Item:
        checkpoint = self._checkpoint
        name = f"{module}.weight"
        is_conv1d = self._is_conv1d(module, weight)
        if is_conv1d:
            self.unshrunk += 1
        is_adapted = isinstance(checkpoint, Shards) and module in checkpoint.adapted
        if weight.tensor.dtype in FLOATS and not is_adapted:
            return self._copied(name)

        def read() -> list[Array]:
            values = checkpoint.weight(module).dense()
            return [values.T if is_conv1d else values]

        shape = (weight.ic, weight.oc) if is_conv1d else (weight.oc, weight.ic)
        return Item(module, [Entry(name, "F32", shape)], read)
