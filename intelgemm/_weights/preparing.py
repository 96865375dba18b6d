"""Reads a network's weights from a checkpoint, balances them, and puts them into a store one at a time."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from intelgemm import _core
from intelgemm._base.progress import Progress
from intelgemm._files import names
from intelgemm._files.checkpoint import Checkpoint
from intelgemm._files.tensors import Tensor, drop_from_page_cache
from intelgemm._files.weight import Balance, Weight
from intelgemm._layers.dtypes import Array
from intelgemm._weights import balance
from intelgemm._weights.calibration import Calibration, calibrate
from intelgemm._weights.parameters import (
    Aim,
    Matrix,
    MlpMatrices,
    Needs,
    NormAndReaders,
    Reading,
    Role,
    ValuesAndOutput,
    Vector,
)
from intelgemm._weights.recipe import Method, Recipe
from intelgemm._weights.stores import Store
from intelgemm._weights.unrounded import Unrounded

_SAMPLED_READERS = 4  # of a norm, in the search for outliers; a mixture has hundreds


def stored_module(checkpoint: Checkpoint, matrix: Matrix) -> str:
    """The module whose tensor a matrix has. A tied head and its embedding have one between them."""
    if matrix.role is Role.EMBEDDING and names.is_token_embedding(matrix.module):
        return checkpoint.tied_head() or matrix.module
    if matrix.module == names.PREDICTION_HEAD:
        heads = list(filter(names.is_head, checkpoint.matrices()))
        return (
            matrix.module
            if matrix.module in heads
            else checkpoint.tied_embedding() or min(heads, default="lm_head")
        )
    if names.is_head(matrix.module):
        return checkpoint.tied_embedding() or matrix.module
    return matrix.module


def read_vectors(checkpoint: Checkpoint, needs: Needs) -> dict[Vector, Array]:
    return {vector: checkpoint.vector(vector.name, *vector.shape) for vector in needs.vectors}


def _part_for(matrix: Matrix, weight: Weight) -> Weight:
    if matrix.half is None:
        return weight
    return weight.rows(matrix.half * matrix.oc, (matrix.half + 1) * matrix.oc)


class PageCache:
    """Drops what has been read from the page cache, where it would take the memory that huge pages need."""

    def __init__(self) -> None:
        self._latest: Tensor | None = None  # it is kept for now, since the next matrix may be its other half
        self._paths: set[Path] = set()

    def move_on_to(self, tensor: Tensor) -> None:
        if self._latest:
            self._latest.leave_page_cache()
        self._latest = tensor
        self._paths.add(tensor.path)

    def drop_files(self) -> None:
        for path in self._paths:
            drop_from_page_cache(path)


class Preparer:
    """The checkpoint must have all that is needed, in the right shapes.

    Without a `page_cache`, what it has read stays there for another reader.
    """

    def __init__(
        self, checkpoint: Checkpoint, recipe: Recipe, store: Store, page_cache: PageCache | None
    ) -> None:
        self.checkpoint = checkpoint
        self.store = store
        self._recipe = recipe
        self._page_cache = page_cache
        # These are for the latest matrices.
        self._column_factors: dict[Matrix, Array] = {}
        self._row_divisors: dict[Matrix, Array] = {}
        self._input_factors: dict[Matrix, Array] = {}
        self._calibrations: Mapping[Matrix, Calibration] = {}

    def add_all(
        self,
        needs: Needs,
        progress: Progress = lambda name: None,
        calibrations: Mapping[Matrix, Calibration] | None = None,
    ) -> None:
        """Adds the matrices, which may be some of a network's. Those that get levels need calibrations."""
        self._column_factors = {}
        self._row_divisors = {}
        self._input_factors = {}
        self._calibrations = calibrations or self._calibrations_of_draft_heads(needs)
        for attention in needs.attentions:
            self._balance_values(attention)
        for norm in needs.norms:
            self._balance_norm(norm)
        for matrix, calibration in self._calibrations.items():
            self._apply_calibration(matrix, calibration)

        mlps_by_down = {mlp.down: mlp for mlp in needs.mlps}
        for matrix in needs.matrices:
            progress(matrix.module)
            if matrix in mlps_by_down:
                self._balance_units(mlps_by_down[matrix])
            tensor = self._add(matrix)
            if self._page_cache:
                self._page_cache.move_on_to(tensor)

    def _calibrations_of_draft_heads(self, needs: Needs) -> dict[Matrix, Calibration]:
        """They take no sample. The weights of the norm before a head stand for the sizes of its inputs."""
        calibrations = {}
        for head in needs.matrices:
            if head.role is not Role.DRAFT_HEAD or not self.gets_levels(head):
                continue
            norms = (each.norm.values(self.store.vectors) for each in needs.norms if head in each.readers)
            sizes = next(norms, np.ones(head.ic, np.float32))
            reading = Reading(matrices=[head], rows=np.stack([sizes, -sizes]), is_first=np.zeros(2, bool))
            calibrations[head] = calibrate(reading, [self.weight_of(head)])
        return calibrations

    def column_factors(self, matrix: Matrix) -> Array | None:
        return self._column_factors.get(matrix)

    def gets_levels(self, matrix: Matrix) -> bool:
        holding = self._recipe.holding(matrix.module, self._module_weight(matrix), matrix.role)
        return holding.method is Method.ROUND_TO_LEVELS

    def weight_of(self, matrix: Matrix) -> Weight:
        """The model's own, before any balancing."""
        return _part_for(matrix, self._module_weight(matrix))

    def _module_weight(self, matrix: Matrix) -> Weight:
        """All of the module's weight, of which the matrix may be half."""
        return self.checkpoint.weight(stored_module(self.checkpoint, matrix))

    def _may_balance(self, *matrices: Matrix) -> bool:
        return self._recipe.may_transform and all(
            self._recipe.may_balance(each.module, self._module_weight(each)) for each in matrices
        )

    def _balance_values(self, attention: ValuesAndOutput) -> None:
        values, output = attention.values, attention.output
        if not self._may_balance(values, output):
            return
        factors = balance.value_factors(
            self._module_weight(values), self._module_weight(output), attention.heads
        )
        if factors:
            self._row_divisors[values] = factors.row_divisors
            self._column_factors[output] = factors.column_factors

    def _balance_norm(self, normed: NormAndReaders) -> None:
        sample = normed.readers[:_SAMPLED_READERS] if normed.aim is Aim.NO_OUTLIERS else normed.readers
        if not self._may_balance(*sample):
            return
        factors = self._norm_factors(normed, sample)
        if factors is not None and self._may_balance(*normed.readers[len(sample) :]):
            self._column_factors |= dict.fromkeys(normed.readers, factors)
            self.store.norm_divisors[normed.readers[0]] = factors

    def _norm_factors(self, normed: NormAndReaders, sample: Sequence[Matrix]) -> Array | None:
        for reader in normed.readers:
            if reader in self._calibrations:
                return self._calibrations[reader].factors
        weights = list(map(self._module_weight, sample))
        norm = normed.norm.values(self.store.vectors)
        if normed.aim is Aim.NO_OUTLIERS:
            return balance.outlier_factors(weights, norm)
        if normed.aim is Aim.ROOT_OF_THE_NORM:
            return balance.head_factors(weights, norm)
        return balance.column_factors(weights, norm, matches_norm=normed.aim is Aim.MATCH_THE_NORM)

    def _apply_calibration(self, matrix: Matrix, calibration: Calibration) -> None:
        """Unless a norm or another matrix divides the inputs by the factors, the multiply itself must."""
        factors = calibration.factors
        divided_by = self._column_factors.get(matrix, np.float32(1))
        self._column_factors[matrix] = factors
        if divided_by is factors:
            return
        if calibration.maker and calibration.maker in self._calibrations:
            self._row_divisors[calibration.maker] = factors
            return
        with _core.DefaultFloatMode():
            self._input_factors[matrix] = divided_by / factors

    def _balance_units(self, mlp: MlpMatrices) -> None:
        """This needs the scales that rounding gate and up gave, so in the rare case up is added again."""
        if any(matrix in self._calibrations for matrix in mlp) or not self._may_balance(mlp.up, mlp.down):
            return
        if self.checkpoint.read(f"{mlp.up.module}.bias") is not None:
            return
        gate_scales = self.store.row_scales(mlp.gate)
        up_scales = self.store.row_scales(mlp.up)
        factors = balance.unit_factors(gate_scales, up_scales, self._module_weight(mlp.down))
        if factors is not None:
            self._row_divisors[mlp.up] = factors
            self._column_factors[mlp.down] = factors
            self._add(mlp.up)

    def _add(self, matrix: Matrix) -> Tensor:
        """Returns the tensor that it has read."""
        checkpoint = self.checkpoint
        module = stored_module(checkpoint, matrix)
        weight = checkpoint.usable_weight(module) if matrix.role.is_linear else checkpoint.weight(module)
        holding = self._recipe.holding(matrix.module, weight, matrix.role)
        weight = _part_for(matrix, weight)
        bias = checkpoint.bias(module, weight.oc) if matrix.role.is_linear else None

        calibration = self._calibrations.get(matrix)
        scaled = Balance(
            column_factors=self._column_factors.get(matrix),
            row_divisors=self._row_divisors.get(matrix),
            input_factors=self._input_factors.get(matrix),
        )
        if scaled.column_factors is not None:
            weight = weight.with_column_factors(scaled.column_factors)
        if scaled.row_divisors is not None:
            if calibration is None:  # levels are divided afterwards, so that the team can read them
                weight = weight.with_row_divisors(scaled.row_divisors)
            with _core.DefaultFloatMode():
                bias = None if bias is None else bias / scaled.row_divisors
        self.store.add(
            matrix,
            Unrounded(weight=weight, holding=holding, bias=bias, balance=scaled, calibration=calibration),
        )
        return weight.tensor
