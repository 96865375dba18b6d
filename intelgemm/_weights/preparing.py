"""Reads a network's weights from a checkpoint, balances them, and puts them into a store one at a time."""

from collections import deque
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from intelgemm import _core
from intelgemm._base.progress import Progress
from intelgemm._base.threads import map_on_threads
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


def gets_levels(checkpoint: Checkpoint, recipe: Recipe, matrix: Matrix) -> bool:
    weight = checkpoint.weight(stored_module(checkpoint, matrix))
    return recipe.holding(matrix.module, weight, matrix.role).method is Method.ROUND_TO_LEVELS


def read_vectors(checkpoint: Checkpoint, needs: Needs) -> dict[Vector, Array]:
    return {vector: checkpoint.vector(vector.name, *vector.shape) for vector in needs.vectors}


def _part_for(matrix: Matrix, weight: Weight) -> Weight:
    if matrix.half is None:
        return weight
    return weight.rows(matrix.half * matrix.oc, (matrix.half + 1) * matrix.oc)


def _sample_of(normed: NormAndReaders) -> Sequence[Matrix]:
    return normed.readers[:_SAMPLED_READERS] if normed.aim is Aim.NO_OUTLIERS else normed.readers


class PageCache:
    """Drops what has been read from the page cache, where it would take the memory that huge pages need."""

    def __init__(self) -> None:
        self._paths: set[Path] = set()

    def note(self, tensor: Tensor, is_read: bool) -> None:
        """The team drops one that it has still to read."""
        self._paths.add(tensor.path)
        if is_read:
            tensor.leave_page_cache()

    def drop_files(self) -> None:
        for path in self._paths:
            drop_from_page_cache(path)


class Preparer:
    """The checkpoint must have all that is needed, in the right shapes.

    Without a `page_cache`, what it has read stays there for another reader. `checked` has weights by
    module that need not be looked up again.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        recipe: Recipe,
        store: Store,
        page_cache: PageCache | None,
        checked: Mapping[str, Weight] | None = None,
    ) -> None:
        self.checkpoint = checkpoint
        self.store = store
        self._recipe = recipe
        self._page_cache = page_cache
        self._checked = checked or {}
        self._threads = len(store.team.cpus)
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
        self._balance_attentions(needs.attentions)
        self._balance_norms(needs.norms)
        for matrix, calibration in self._calibrations.items():
            self._apply_calibration(matrix, calibration)

        mlps_by_down = {mlp.down: mlp for mlp in needs.mlps}
        unbalanced: deque[MlpMatrices] = deque()
        for matrix in needs.matrices:
            progress(matrix.module)
            mlp = mlps_by_down.get(matrix)
            if mlp and self._may_balance_units(mlp):
                unbalanced.append(mlp)
            self._add(matrix)
            while unbalanced and self.store.is_done(unbalanced[0].down):
                self._balance_units(unbalanced.popleft())
        self.store.wait()
        for mlp in unbalanced:
            self._balance_units(mlp)
        self.store.wait()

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
        return gets_levels(self.checkpoint, self._recipe, matrix)

    def weight_of(self, matrix: Matrix) -> Weight:
        """The model's own, before any balancing."""
        return _part_for(matrix, self._sampled_weight(matrix))

    def _module_weight(self, matrix: Matrix) -> Weight:
        """All of the module's weight, of which the matrix may be half."""
        module = stored_module(self.checkpoint, matrix)
        return self._checked.get(module) or self.checkpoint.weight(module)

    def _may_balance(self, *matrices: Matrix) -> bool:
        return self._recipe.may_transform and all(
            self._recipe.may_balance(each.module, self._module_weight(each)) for each in matrices
        )

    def _sampled_weight(self, matrix: Matrix) -> Weight:
        """One that is not kept, since a weight holds on to what it has read."""
        return self.checkpoint.weight(stored_module(self.checkpoint, matrix))

    def _balance_attentions(self, attentions: Sequence[ValuesAndOutput]) -> None:
        def factors_of(attention: ValuesAndOutput) -> balance.ValueFactors | None:
            values, output = map(self._sampled_weight, (attention.values, attention.output))
            return balance.value_factors(values, output, attention.heads)

        allowed = [each for each in attentions if self._may_balance(each.values, each.output)]
        for attention, factors in zip(
            allowed, map_on_threads(factors_of, allowed, self._threads), strict=True
        ):
            if factors:
                self._row_divisors[attention.values] = factors.row_divisors
                self._column_factors[attention.output] = factors.column_factors

    def _balance_norms(self, norms: Sequence[NormAndReaders]) -> None:
        allowed = [normed for normed in norms if self._may_balance(*_sample_of(normed))]
        for normed, factors in zip(
            allowed, map_on_threads(self._norm_factors, allowed, self._threads), strict=True
        ):
            if factors is not None and self._may_balance(*normed.readers):
                self._column_factors |= dict.fromkeys(normed.readers, factors)
                self.store.norm_divisors[normed.readers[0]] = factors

    def _norm_factors(self, normed: NormAndReaders) -> Array | None:
        for reader in normed.readers:
            if reader in self._calibrations:
                return self._calibrations[reader].factors
        weights = list(map(self._sampled_weight, _sample_of(normed)))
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

    def _may_balance_units(self, mlp: MlpMatrices) -> bool:
        if any(matrix in self._calibrations for matrix in mlp) or not self._may_balance(mlp.up, mlp.down):
            return False
        return self.checkpoint.read(f"{mlp.up.module}.bias") is None

    def _balance_units(self, mlp: MlpMatrices) -> None:
        """This needs the scales that rounding gate and up gave, so in the rare case two are added again."""
        gate_scales = self.store.row_scales(mlp.gate)
        up_scales = self.store.row_scales(mlp.up)
        factors = balance.unit_factors(gate_scales, up_scales, partial(self._sampled_weight, mlp.down))
        if factors is not None:
            self._row_divisors[mlp.up] = factors
            self._column_factors[mlp.down] = factors
            self._add(mlp.up)
            self._add(mlp.down)

    def _add(self, matrix: Matrix) -> None:
        checkpoint = self.checkpoint
        module = stored_module(checkpoint, matrix)
        if matrix.role.is_linear:
            checkpoint.require_usable(module)
        weight = self._module_weight(matrix) if matrix.role.is_linear else self._sampled_weight(matrix)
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
        unrounded = Unrounded(
            weight=weight,
            holding=holding,
            bias=bias,
            balance=scaled,
            calibration=calibration,
            leaves_page_cache=self._page_cache is not None,
        )
        self.store.add(matrix, unrounded)
        if self._page_cache:
            self._page_cache.note(weight.tensor, is_read=self.store.is_done(matrix))
