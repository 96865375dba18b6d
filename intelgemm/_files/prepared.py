"""A model that `intelgemm prepare` wrote.

A decoder takes its matrices as they are *held*: balanced, rotated and rounded. Any other reader gets floats
in the model's own units, as from any checkpoint.
"""

import zlib
from collections import defaultdict
from dataclasses import replace

import numpy as np

from intelgemm import _core
from intelgemm._base.objects import once
from intelgemm._files import audit, checked, lora, manifest, safetensors
from intelgemm._files.checked import CheckedTensor
from intelgemm._files.checkpoint import Checkpoint
from intelgemm._files.manifest import Record
from intelgemm._files.places import Folder, MissingPartError, Place
from intelgemm._files.stored import Extras, Stored
from intelgemm._files.tensors import Tensor
from intelgemm._files.weight import Balance, Weight
from intelgemm._layers.dtypes import Array
from intelgemm._layers.quantize import rotated
from intelgemm._planning.precision import Precision


def table_of(format: str) -> list[int]:
    """The value of each of a format's codes, or nothing if they are evenly spaced."""
    traits = _core.FORMATS[format]
    return [code - traits.centre for code in traits.table]


class Prepared(Checkpoint):
    def __init__(self, place: Place) -> None:
        super().__init__(place)
        path = place.fetch(manifest.NAME)
        assert path
        self.manifest = manifest.read_manifest(path)
        self.is_from_gguf = self.manifest.is_from_gguf
        self._records = defaultdict[str, list[Record]](list)  # by module, which may have two halves
        for record in self.manifest.matrices:
            self._records[record.module].append(record)
        for format in {record.format for record in self.manifest.matrices} - {manifest.FLOATS}:
            if format not in _core.FORMATS or self.manifest.tables.get(format, []) != table_of(format):
                raise ValueError(f"{path} has weights of a kind that this intelgemm lacks, {format!r:.40}")
        self._vectors = set(self.manifest.vectors)
        self._biased = {f"{each.module}.bias": each for each in self.manifest.matrices if each.bias}
        if lora.SETTINGS_FILE in place.names():
            raise ValueError(
                f"{place} has an adapter, which a prepared model cannot take; put it beside the source"
            )
        self._has_its_config = True
        self._warn_of_changed_side_files()

    def _warn_of_changed_side_files(self) -> None:
        """That is no error, since users edit a model's settings and template."""
        for name, checksum in self.manifest.side_files.items():
            path = self.place.at_hand(name)
            if path is None and isinstance(self.place, Folder):
                audit.warn(self.place, f"{name} has gone since the model was prepared")
            elif path and zlib.crc32(path.read_bytes()) != checksum:
                audit.warn(self.place, f"{name} has changed since the model was prepared")
                self._has_its_config &= name != "config.json"

    def trial_result(self, precision: Precision) -> list[int] | None:
        """What the trial found as the model was prepared, if nothing that it depends on has changed."""
        stored = self.manifest.uneven_attentions
        is_valid = self.has(precision) and self._has_its_config and not self.overrides.settings
        return stored if is_valid and isinstance(stored, list) else None

    def has(self, precision: Precision) -> bool:
        """Whether these options want its weights as they are. Others round them again."""
        return precision.bits in (None, self.manifest.bits) and precision.group_size is None

    @once
    def _tensors(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for name in self.manifest.files:
            path = self.place.fetch(name) if "/" not in name else None
            if path is None:
                raise MissingPartError(f"{self.place} lacks {name}, which {manifest.NAME} names")
            tensors |= safetensors.read_header(path)
        return tensors

    def _stored(self, name: str) -> CheckedTensor:
        for wanted in (name, name + checked.SUFFIX):
            if wanted not in self._tensors:
                raise ValueError(f"{self.place} is damaged: it lacks the tensor {wanted}")
        return CheckedTensor(self._tensors[name], self._tensors[name + checked.SUFFIX])

    def array(self, name: str | None) -> Array | None:
        """One of the tensors that a record may name."""
        return None if name is None else self._stored(name).read()

    @property
    def is_low_bit(self) -> bool:
        return self.manifest.is_low_bit

    def matrices(self) -> list[str]:
        return list(self._records)

    def others(self) -> list[str]:
        return [*self.manifest.vectors, *self._biased]

    def tensor(self, name: str) -> Tensor:
        if name in self._vectors:
            return self._stored(name).tensor
        if name in self._biased:
            return self._stored(str(self._biased[name].bias)).tensor
        return self.weight(name.removesuffix(".weight")).tensor

    def read(self, name: str) -> Array | None:
        record = self._biased.get(name)
        if record is None:
            return self.array(name if name in self._vectors else None)
        bias = self.array(record.bias)
        divisors = self.array(record.row_divisors)
        with _core.DefaultFloatMode():
            return bias if bias is None or divisors is None else bias * divisors

    def record(self, module: str, half: int | None) -> Record | None:
        return next((record for record in self._records.get(module, []) if record.half == half), None)

    def balance(self, record: Record) -> Balance:
        return Balance(
            column_factors=self.array(record.column_factors),
            row_divisors=self.array(record.row_divisors),
            input_factors=self.array(record.input_factors),
        )

    def held(self, record: Record) -> Weight:
        values = self._stored(record.values)
        if record.format == manifest.FLOATS:
            return Weight(values.tensor, record.oc, record.ic, values.tensor.dtype, values.read)
        traits = _core.FORMATS[record.format]
        shape = record.oc, manifest.stored_width(record.ic, traits.bits)
        if (values.tensor.dtype, values.tensor.shape) != ("U8", shape):
            raise values.tensor.error(f"is damaged: its shape does not fit {record.oc} x {record.ic} weights")
        groups = record.oc, -(-record.ic // (record.group_size or record.ic))
        stored = Stored(
            layout="planes",
            values=values,
            oc=record.oc,
            ic=record.ic,
            traits=traits,
            scales=self._floats_of_shape(str(record.scales), groups),
            offsets=self._floats_of_shape(record.offsets, groups) if record.offsets else None,
            group_size=record.group_size,
            read_extras=lambda: Extras(order=self._order(record)),
        )
        weight = Weight.of(stored, record.format, is_int8=record.format == "int8")
        return (
            replace(weight, floats=lambda rows: stored.groups(rows).to_float())
            if traits.is_chained
            else weight
        )

    def _floats_of_shape(self, name: str, shape: tuple[int, int]) -> CheckedTensor:
        floats = self._stored(name)
        if (floats.tensor.dtype, floats.tensor.shape) != ("F32", shape):
            raise floats.tensor.error(f"is damaged: it must be F32 of shape {list(shape)}")
        return floats

    def _order(self, record: Record) -> Array | None:
        order = self.array(record.order)
        if order is not None and not np.array_equal(np.sort(order), np.arange(record.ic)):
            raise ValueError(f"{self.place} is damaged: {record.order} must list each column once")
        return None if order is None else order.astype(np.int32)

    def _floats(self, record: Record, rows: slice) -> Array:
        balance = self.balance(record)
        floats = self.held(record).floats(rows)
        with _core.DefaultFloatMode():
            floats = rotated(floats, back=True) if record.is_rotated else floats.astype(np.float32)
            if balance.column_factors is not None:
                floats /= balance.column_factors
            if balance.row_divisors is not None:
                floats *= balance.row_divisors[rows, None]
        return floats

    def weight(self, module: str) -> Weight:
        records = self._records[module]
        first = records[0]
        is_as_in_its_source = not (first.is_rotated or first.column_factors or first.row_divisors)
        if len(records) == 1 and is_as_in_its_source and first.format != manifest.FLOATS:
            held = self.held(first)
            return replace(held, groups=None) if held.int8 else held
        oc = first.oc * len(records)

        def floats(rows: slice) -> Array:
            start, stop, _ = rows.indices(oc)
            skipped = range(0, oc, first.oc)
            parts = [
                slice(min(max(start - at, 0), first.oc), min(max(stop - at, 0), first.oc)) for at in skipped
            ]
            return np.concatenate(list(map(self._floats, records, parts)))

        # Its type says that nobody may copy the tensor as floats.
        tensor = replace(self._stored(first.values).tensor, dtype="U8", shape=(oc, first.ic))
        return Weight(tensor, oc, first.ic, f"prepared {first.format}", floats)
