"""Reads a network's weights from a checkpoint, balances them, and puts them into a store one at a time."""

from pathlib import Path

from intelgemm import _core
from intelgemm._base.progress import Progress
from intelgemm._files import names
from intelgemm._files.checkpoint import Checkpoint
from intelgemm._files.tensors import Tensor, drop_from_page_cache
from intelgemm._files.weight import Weight
from intelgemm._layers.dtypes import Array
from intelgemm._weights import balance
from intelgemm._weights.parameters import (
    Aim,
    Matrix,
    MlpMatrices,
    Needs,
    NormAndReaders,
    Role,
    ValuesAndOutput,
)
from intelgemm._weights.recipe import Recipe
from intelgemm._weights.stores import Store

_SAMPLED_READERS = 4  # of a norm, in the search for outliers; a mixture has hundreds


def stored_module(checkpoint: Checkpoint, matrix: Matrix) -> str:
    """The module whose tensor a matrix has. A tied head and its embedding have one between them."""
    if matrix.role is Role.EMBEDDING and names.is_token_embedding(matrix.module):
        return checkpoint.tied_head() or matrix.module
    if names.is_head(matrix.module):
        return checkpoint.tied_embedding() or matrix.module
    return matrix.module


def prepare(needs: Needs, checkpoint: Checkpoint, recipe: Recipe, store: Store, progress: Progress) -> None:
    """The checkpoint must have all that is needed, in the right shapes."""
    for vector in needs.vectors:
        store.vectors[vector] = checkpoint.vector(vector.name, *vector.shape)
    preparer = _Preparer(checkpoint, recipe, store)
    if recipe.may_transform:
        for attention in needs.attentions:
            preparer.balance_values(attention)
        for norm in needs.norms:
            preparer.balance_norm(norm)

    mlps_by_down = {mlp.down: mlp for mlp in needs.mlps} if recipe.may_transform else {}
    page_cache = _PageCache()
    for matrix in needs.matrices:
        progress(matrix.module)
        if matrix in mlps_by_down:
            preparer.balance_units(mlps_by_down[matrix])
        page_cache.move_on_to(preparer.add(matrix))
    page_cache.drop_files()


class _PageCache:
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


class _Preparer:
    def __init__(self, checkpoint: Checkpoint, recipe: Recipe, store: Store) -> None:
        self._checkpoint = checkpoint
        self._recipe = recipe
        self._store = store
        self._column_factors: dict[Matrix, Array] = {}
        self._row_divisors: dict[Matrix, Array] = {}

    def _module_weight(self, matrix: Matrix) -> Weight:
        """All of the module's weight, of which the matrix may be half."""
        return self._checkpoint.weight(stored_module(self._checkpoint, matrix))

    def _may_balance(self, *matrices: Matrix) -> bool:
        return all(self._recipe.may_balance(each.module, self._module_weight(each)) for each in matrices)

    def balance_values(self, attention: ValuesAndOutput) -> None:
        values, output = attention.values, attention.output
        if not self._may_balance(values, output):
            return
        factors = balance.value_factors(
            self._module_weight(values), self._module_weight(output), attention.heads
        )
        if factors:
            self._row_divisors[values] = factors.row_divisors
            self._column_factors[output] = factors.column_factors

    def balance_norm(self, normed: NormAndReaders) -> None:
        sample = normed.readers[:_SAMPLED_READERS] if normed.aim is Aim.NO_OUTLIERS else normed.readers
        if not self._may_balance(*sample):
            return
        weights = list(map(self._module_weight, sample))
        norm = normed.norm.values(self._store.vectors)
        if normed.aim is Aim.NO_OUTLIERS:
            factors = balance.outlier_factors(weights, norm)
        else:
            factors = balance.column_factors(weights, norm, matches_norm=normed.aim is Aim.MATCH_THE_NORM)
        if factors is not None and self._may_balance(*normed.readers[len(sample) :]):
            self._column_factors |= dict.fromkeys(normed.readers, factors)
            self._store.norm_divisors[normed.readers[0]] = factors

    def balance_units(self, mlp: MlpMatrices) -> None:
        """This needs the scales that rounding gate and up gave, so in the rare case up is added again."""
        has_bias = self._checkpoint.read(f"{mlp.up.module}.bias") is not None
        if has_bias or not self._may_balance(mlp.up, mlp.down):
            return
        gate_scales = self._store.row_scales(mlp.gate)
        up_scales = self._store.row_scales(mlp.up)
        factors = balance.unit_factors(gate_scales, up_scales, self._module_weight(mlp.down))
        if factors is not None:
            self._row_divisors[mlp.up] = factors
            self._column_factors[mlp.down] = factors
            self.add(mlp.up)

    def add(self, matrix: Matrix) -> Tensor:
        """Returns the tensor that it has read."""
        checkpoint = self._checkpoint
        module = stored_module(checkpoint, matrix)
        weight = checkpoint.usable_weight(module) if matrix.role.is_linear else checkpoint.weight(module)
        holding = self._recipe.holding(matrix.module, weight, matrix.role)
        if matrix.half is not None:
            weight = weight.rows(matrix.half * matrix.oc, (matrix.half + 1) * matrix.oc)
        bias = checkpoint.bias(module, weight.oc) if matrix.role.is_linear else None

        if matrix in self._column_factors:
            weight = weight.with_column_factors(self._column_factors[matrix])
        if matrix in self._row_divisors:
            weight = weight.with_row_divisors(self._row_divisors[matrix])
            with _core.DefaultFloatMode():
                bias = None if bias is None else bias / self._row_divisors[matrix]
        self._store.add(matrix, weight, holding, bias)
        return weight.tensor
