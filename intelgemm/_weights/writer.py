"""The store that writes a prepared model. It holds about a file's worth of tensors at a time."""

import hashlib
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from intelgemm import _core
from intelgemm._files import checked, manifest
from intelgemm._files.manifest import Manifest, Record
from intelgemm._files.prepared import table_of
from intelgemm._files.writing import NewFolder, write_arrays
from intelgemm._layers.dtypes import Array
from intelgemm._layers.groups import Groups
from intelgemm._layers.linear import matrix_of
from intelgemm._layers.team import Team
from intelgemm._weights import packing, rounding
from intelgemm._weights.parameters import Matrix, Role
from intelgemm._weights.prepared import Table
from intelgemm._weights.recipe import Method
from intelgemm._weights.stores import Store
from intelgemm._weights.unrounded import Unrounded

FILE_BYTES = 1 << 30
_SETTINGS_SUFFIXES = ".json", ".jinja", ".model", ".txt"
_MAY_COME_AGAIN = 3  # of the latest matrices, which may be an MLP's


def _as_int8(unrounded: Unrounded) -> Groups:
    rows = rounding.to_int8(unrounded.weight)
    return Groups("int8", None, rows.integers, rows.scales[:, None])


def _plain_values(matrix: Matrix, unrounded: Unrounded, team: Team) -> Groups | Array:
    """What restoring.py gives a store again, with the same result."""
    weight = unrounded.weight
    holding = unrounded.holding
    if matrix.role is Role.ROUTER:
        return _as_int8(unrounded) if weight.int8 else weight.dense()
    if matrix.role is Role.LATENT:
        return _as_int8(unrounded)
    if matrix.role is Role.EMBEDDING:
        table = rounding.rounded(weight, holding, threads=len(team.cpus))
        assert isinstance(table, Table)
        if table.scales is None:
            return table.values
        return Groups("8-bit", _core.EMBEDDING_GROUP, table.values, table.scales)
    if holding.method in (Method.KEEP_GROUPS, Method.ROUND_TO_GROUPS):
        rounding.require_runnable_groups(weight, holding)
        return rounding.to_groups(weight, holding)
    return Groups.unpacked(matrix_of(packing.layer_of(unrounded, team)), None)  # the whole team rounds it


class _Added(NamedTuple):
    record: Record
    arrays: dict[str, Array]  # its own tensors
    unrounded: Unrounded

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())


class PreparedWriter(Store):
    """`folder` is the hidden one that `new` is filled through."""

    def __init__(self, new: NewFolder, folder: Path, team: Team) -> None:
        super().__init__(team)
        self._new = new
        self._folder = folder
        self._latest: dict[Matrix, _Added] = {}
        self._unwritten: dict[str, Array] = {}
        self._unwritten_bytes = 0
        self._records: list[Record] = []
        self._files: list[str] = []
        self._model_records: list[Record] | None = None  # once a drafter's have begun to follow them
        self._weights_by_bits = Counter[int]()
        self._factor_names: dict[bytes, str] = {}

    def require_room(self, size: int, what: str) -> None:
        self._new.require_space(size)

    def add(self, matrix: Matrix, unrounded: Unrounded) -> None:
        self._latest[matrix] = self._described(matrix, unrounded, _plain_values(matrix, unrounded, self.team))
        self._settle(but=_MAY_COME_AGAIN)
        if self._unwritten_bytes >= FILE_BYTES:
            self._write_file()

    def row_scales(self, matrix: Matrix) -> Array:
        record, arrays, unrounded = self._latest[matrix]
        # Groups have a scale for a row only once they are packed.
        if unrounded.holding.method is Method.KEEP_GROUPS:
            return matrix_of(packing.layer_of(unrounded, self.team)).scales()
        return arrays[str(record.scales)][:, 0]

    @contextmanager
    def adding_drafter(self) -> Iterator[None]:
        """The matrices that come within say nothing about the model's bits. After an error, none stays."""
        self._settle(but=0)
        if self._unwritten:
            self._write_file()
        self._model_records = self._records.copy()
        vectors = self.vectors.copy()
        factor_names = self._factor_names.copy()
        file_count = len(self._files)
        try:
            yield
        except ValueError:
            self._records = self._model_records
            self.vectors = vectors
            self._factor_names = factor_names
            self._latest = {}
            self._unwritten = {}
            while len(self._files) > file_count:
                (self._folder / self._files.pop()).unlink()
            raise

    def finish(self, is_from_gguf: bool) -> None:
        """Writes the last tensors, and the manifest. The side files must be there."""
        self._settle(but=0)
        self._unwritten |= {vector.name: values for vector, values in self.vectors.items()}
        self._write_file()
        formats = sorted({record.format for record in self._records} - {manifest.FLOATS})
        models_formats = {record.format for record in self._model_records or self._records} - {
            manifest.FLOATS
        }
        side_files = sorted(
            path for path in self._folder.iterdir() if path.suffix in _SETTINGS_SUFFIXES and path.is_file()
        )
        written = Manifest(
            bits=max(self._weights_by_bits, key=self._weights_by_bits.__getitem__, default=8),
            is_low_bit=any(_core.FORMATS[format].bits < 8 for format in models_formats),
            is_from_gguf=is_from_gguf,
            tables={format: table_of(format) for format in formats if table_of(format)},
            files=self._files,
            side_files={path.name: zlib.crc32(path.read_bytes()) for path in side_files},
            vectors=[vector.name for vector in self.vectors],
            matrices=self._records,
        )
        (self._folder / manifest.NAME).write_bytes(written.encoded())

    def _shared(self, factors: Array | None) -> str | None:
        """The name of a vector of factors, which is stored once however many matrices have it."""
        if factors is None:
            return None
        digest = hashlib.sha256(factors.tobytes()).digest()
        if digest not in self._factor_names:
            self._factor_names[digest] = f"factors.{len(self._factor_names)}"
            self._unwritten[self._factor_names[digest]] = factors
        return self._factor_names[digest]

    def _described(self, matrix: Matrix, unrounded: Unrounded, values: Groups | Array) -> _Added:
        prefix = matrix.module if matrix.half is None else f"{matrix.module}.{matrix.half}"
        arrays: dict[str, Array] = {}

        def named(part: str, array: Array | None) -> str | None:
            if array is None:
                return None
            arrays[f"{prefix}.held.{part}"] = array
            return f"{prefix}.held.{part}"

        groups = values if isinstance(values, Groups) else None
        stored = (
            manifest.to_bytes(values.integers, _core.FORMATS[values.name].bits)
            if isinstance(values, Groups)
            else values
        )
        record = Record(
            module=matrix.module,
            half=matrix.half,
            oc=matrix.oc,
            ic=matrix.ic,
            format=groups.name if groups else manifest.FLOATS,
            group_size=groups.group_size if groups else None,
            is_rotated=unrounded.holding.is_rotated,
            values=str(named("values", stored)),
            scales=named("scales", groups.scales if groups else None),
            offsets=named("offsets", groups.offsets if groups else None),
            order=named("order", groups.order if groups else None),
            bias=named("bias", unrounded.bias),
            column_factors=self._shared(unrounded.balance.column_factors),
            row_divisors=self._shared(unrounded.balance.row_divisors),
            input_factors=self._shared(unrounded.balance.input_factors),
            norm_divisors=self._shared(self.norm_divisors.get(matrix)),
        )
        return _Added(record, arrays, unrounded)

    def _settle(self, but: int) -> None:
        """Moves all but so many of the latest matrices to those that wait for a file."""
        while len(self._latest) > but:
            matrix = next(iter(self._latest))
            added = self._latest.pop(matrix)
            if matrix.role is Role.LAYER and self._model_records is None:
                self._weights_by_bits[_core.FORMATS[added.record.format].bits] += matrix.oc * matrix.ic
            self._records.append(added.record)
            self._unwritten |= added.arrays
            self._unwritten_bytes += added.nbytes

    def _write_file(self) -> None:
        arrays = {name: np.ascontiguousarray(array) for name, array in self._unwritten.items()}
        sums = {
            name + checked.SUFFIX: checked.checksums(array, array.shape) for name, array in arrays.items()
        }
        self._files.append(manifest.file_name(len(self._files) + 1))
        write_arrays(self._folder / self._files[-1], arrays | sums)
        self._unwritten = {}
        self._unwritten_bytes = 0
