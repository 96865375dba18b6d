"""Rounds weights and packs them into layers on a team's nodes, with no unpacked copy."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from intelgemm import _core
from intelgemm._base.checks import starting_threads
from intelgemm._files.stored import Reader, require_unchanged
from intelgemm._files.weight import Weight
from intelgemm._layers.dtypes import Array
from intelgemm._layers.filling import BATCH_WEIGHTS_FOR_A_THREAD, fill, floats_in
from intelgemm._layers.groups import FarApartError
from intelgemm._layers.linear import Linear, empty_matrix, linear_on, matrix_of
from intelgemm._layers.team import Team
from intelgemm._machine.cpu import candidate_isas
from intelgemm._planning.precision import form_of
from intelgemm._weights import rounding
from intelgemm._weights.recipe import Holding, Method
from intelgemm._weights.unrounded import Unrounded

_MOST_IN_A_BATCH = 512
# The caller waits once so many matrices are queued, and then until one batch is left. So it seldom wakes.
_MOST_QUEUED = 128


class Packing:
    """One matrix on its way into a layer. `factors` are those of its balance."""

    def __init__(self, unrounded: Unrounded, team: Team, factors: _core.InputFactors | None = None) -> None:
        self._unrounded = unrounded
        self._team = team
        self._factors = factors
        weight = unrounded.weight
        holding = unrounded.holding
        source = weight.source
        self.weight_count = weight.oc * weight.ic
        self.reader = Reader(source.stored) if source else None

        form = holding.form
        order = None
        self._group_size = (
            holding.precision.for_floats[1] if holding.method is Method.ROUND_TO_GROUPS else None
        )
        if holding.method is Method.KEEP_GROUPS:
            assert weight.groups
            assert self.reader
            rounding.require_runnable_groups(weight, holding)
            self._group_size = weight.groups.group_size
            form = form_of(
                weight.groups.traits.name, self._group_size, self.reader.has_offsets, holding.is_exact
            )
            order = self.reader.order()
        self._rounder = unrounded.calibration.rounder(form) if unrounded.calibration else None
        self._matrix = empty_matrix(
            team,
            weight.oc,
            weight.ic,
            unrounded.bias,
            form,
            order,
            is_rotated=holding.is_rotated,
            factors=factors,
            is_for_fill=source is not None,
        )

        self.filling = None  # what the team must do, if the extension can read the weight
        if source and self.reader:
            self.filling = _core.Filling(
                self._matrix,
                self.reader.native,
                source.first_channel,
                holding.keeps_integers,
                self._group_size or 0,
                self._rounder,
                source.column_factors,
                source.row_divisors,
                unrounded.leaves_page_cache,
            )

    def _fill_block(self, rows: slice) -> tuple[int, bool]:
        """For a weight that Python computes. Returns the last two parts of a filling's outcome."""
        with _core.DefaultFloatMode():
            floats = floats_in(self._unrounded.weight.floats(rows))
        filling = _core.Filling(
            self._matrix,
            floats,
            first_channel=-rows.start,
            group_size=self._group_size or 0,
            rounder=self._rounder,
        )
        filling.fill_here(candidate_isas()[0], rows.start, rows.stop)
        return filling.outcome()[1:]

    def _outcomes(self) -> list[tuple[int, bool]]:
        if not (self.filling and self.reader):
            return self._unrounded.weight.map_blocks(self._fill_block, threads=len(self._team.cpus))
        error, bad_row, is_far_apart = self.filling.outcome()
        if error:
            self.reader.raise_error(error)
        return [(bad_row, is_far_apart)]

    def layer(self) -> Linear:
        """The team must have done `filling`."""
        unrounded = self._unrounded
        holding = unrounded.holding
        outcomes = self._outcomes()
        for bad_row, _ in outcomes:
            if bad_row >= 0:
                raise rounding.not_finite(unrounded.weight, bad_row)
        if any(is_far_apart for _, is_far_apart in outcomes):
            if not holding.is_exact:
                raise FarApartError(unrounded.weight.tensor.path)
            finer = replace(holding, is_exact=False)  # its multipliers have more bits
            return layer_of(replace(unrounded, holding=finer), self._team, self._factors)
        if self._rounder and unrounded.balance.row_divisors is not None:
            self._matrix.divide_scales(unrounded.balance.row_divisors)
            rounding.require_finite_scales(unrounded.weight, self._matrix.scales())
        return linear_on(self._matrix, self._team, holding.activations, self._group_size)


def _fill_all(team: Team, batch: list[Packing]) -> None:
    fillings = [packing.filling for packing in batch if packing.filling]
    if fillings:
        fill(team, fillings)
    require_unchanged(packing.reader for packing in batch if packing.reader)


class Packer:
    """Has the team fill matrices in batches, while the caller gets the next ones ready.

    A thread of its own stands in for the caller. A lone thread, or the host's OpenMP, serves only the caller.
    """

    def __init__(self, team: Team) -> None:
        self._team = team
        self._batch_weights = len(team.cpus) * BATCH_WEIGHTS_FOR_A_THREAD
        self._may_overlap = len(team.cpus) > 1 and team.runtime == "native"
        self._batch: list[Packing] = []
        self._weights = 0
        self._stand_in: ThreadPoolExecutor | None = None
        self._started: deque[tuple[list[Packing], Future[None]]] = deque()

    def add(self, packing: Packing) -> list[Packing]:
        """Returns those that the team has done since the last call, in their order."""
        self._batch.append(packing)
        self._weights += packing.weight_count
        if self._weights < self._batch_weights and len(self._batch) < _MOST_IN_A_BATCH:
            return []
        done = self._start_batch()
        is_full = sum(len(batch) for batch, _ in self._started) > _MOST_QUEUED and len(self._started) > 2
        return done + self._wait(but=1 if is_full else len(self._started))

    def finish(self) -> list[Packing]:
        """Waits for all the rest, and returns them."""
        done = self._start_batch() + self._wait(but=0)
        self.close()
        return done

    def close(self) -> None:
        if self._stand_in:
            self._stand_in.shutdown(cancel_futures=True)
            self._stand_in = None

    def _start_batch(self) -> list[Packing]:
        """Returns it, if the caller has done it."""
        batch = self._batch
        self._batch = []
        self._weights = 0
        if not self._may_overlap:
            _fill_all(self._team, batch)
            return batch
        if batch:
            self._stand_in = self._stand_in or ThreadPoolExecutor(1)
            with starting_threads():
                self._started.append((batch, self._stand_in.submit(_fill_all, self._team, batch)))
        return []

    def _wait(self, but: int) -> list[Packing]:
        """For all but so many batches. Returns those, and any others that are done."""
        done = []
        while self._started and (len(self._started) > but or self._started[0][1].done()):
            batch, future = self._started.popleft()
            future.result()
            done += batch
        return done


def layer_of(unrounded: Unrounded, team: Team, factors: _core.InputFactors | None = None) -> Linear:
    """One matrix at once."""
    packing = Packing(unrounded, team, factors)
    _fill_all(team, [packing])
    return packing.layer()


def round_and_pack(weight: Weight, holding: Holding, bias: Array | None, team: Team) -> Linear:
    """For a weight that is neither balanced nor calibrated."""
    return layer_of(Unrounded(weight=weight, holding=holding, bias=bias), team)


def with_activations(layer: Linear, activations: str) -> Linear:
    """A layer on the same packed weights."""
    if layer.activations == activations:
        return layer
    return linear_on(matrix_of(layer), layer.team, activations, layer.group_size)
