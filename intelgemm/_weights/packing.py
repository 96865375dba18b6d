"""Rounds weights and packs them into layers on a team's nodes, if possible with no unpacked copy."""

import os
from dataclasses import replace

from intelgemm import _core
from intelgemm._files.weight import RawRows, Weight
from intelgemm._layers.dtypes import Array
from intelgemm._layers.groups import FarApartError
from intelgemm._layers.linear import Linear, empty_matrix, linear_of, linear_on, matrix_of
from intelgemm._layers.team import Team, workers_of
from intelgemm._machine.cpu import candidate_isas
from intelgemm._planning.precision import form_of
from intelgemm._weights import rounding
from intelgemm._weights.recipe import Holding, Method
from intelgemm._weights.unrounded import Unrounded


def round_and_pack(
    weight: Weight,
    holding: Holding,
    bias: Array | None,
    team: Team,
    factors: _core.InputFactors | None = None,
) -> Linear:
    """For any holding but levels. Only groups that are kept may have `factors`."""
    if holding.method in (Method.KEEP_GROUPS, Method.ROUND_TO_GROUPS):
        return _pack_groups(weight, holding, bias, team, factors)
    if weight.raw:
        matrix = empty_matrix(team, weight.oc, weight.ic, bias, is_rotated=holding.is_rotated)
        _read_into(matrix, weight.raw, team)
        rounding.require_finite_scales(weight, matrix.scales())
        return linear_on(matrix, team, holding.activations)
    rows = rounding.to_int8(weight, holding.is_rotated)
    return linear_of((rows.integers, rows.scales), bias, team, holding.activations, holding.is_rotated)


def layer_of(unrounded: Unrounded, team: Team, factors: _core.InputFactors | None = None) -> Linear:
    """For any holding. `factors` are those of its balance."""
    weight = unrounded.weight
    holding = unrounded.holding
    if unrounded.calibration is None:
        return round_and_pack(weight, holding, unrounded.bias, team, factors)

    rounder = unrounded.calibration.rounder(holding.form)
    matrix = empty_matrix(
        team, weight.oc, weight.ic, unrounded.bias, holding.form, is_rotated=True, factors=factors
    )

    def pack_block(rows: slice) -> None:
        rounding.to_levels(weight, holding, rounder, rows).pack_into(matrix, rows.start)

    if weight.raw:
        _read_into(matrix, weight.raw, team, rounder)
    else:
        weight.map_blocks(pack_block, threads=len(team.cpus))
    if unrounded.balance.row_divisors is not None:
        matrix.divide_scales(unrounded.balance.row_divisors)
    rounding.require_finite_scales(weight, matrix.scales())
    return linear_on(matrix, team, holding.activations)


def with_activations(layer: Linear, activations: str) -> Linear:
    """A layer on the same packed weights."""
    if layer.activations == activations:
        return layer
    return linear_on(matrix_of(layer), layer.team, activations, layer.group_size)


def _pack_groups(
    weight: Weight, holding: Holding, bias: Array | None, team: Team, factors: _core.InputFactors | None
) -> Linear:
    rounding.require_runnable_groups(weight, holding)
    first = rounding.to_groups(weight, holding, slice(1))  # it shows the form that all rows will have
    form = form_of(first.name, first.group_size, first.offsets is not None, holding.is_exact)
    matrix = empty_matrix(
        team,
        weight.oc,
        weight.ic,
        bias,
        form,
        order=first.order,
        is_rotated=holding.is_rotated,
        factors=factors,
    )

    def pack_block(rows: slice) -> None:
        rounding.to_groups(weight, holding, rows).pack_into(matrix, rows.start, weight.tensor.path)

    try:
        weight.map_blocks(pack_block, threads=len(team.cpus))
    except FarApartError:
        if not holding.is_exact:
            raise
        return _pack_groups(
            weight, replace(holding, is_exact=False), bias, team, factors
        )  # it has finer multipliers
    return linear_on(matrix, team, holding.activations, first.group_size)


def _read_into(matrix: _core.Matrix, raw: RawRows, team: Team, rounder: _core.Rounder | None = None) -> None:
    """The team's threads read, round and pack the rows that will lie on their nodes."""
    tensor = raw.tensor
    with tensor.opened() as file:
        os.posix_fadvise(file.fileno(), tensor.offset, tensor.nbytes, os.POSIX_FADV_WILLNEED)
        error = matrix.read(
            executor=workers_of(team).executor,
            isa=candidate_isas()[0],
            file=file.fileno(),
            offset=tensor.offset,
            type=_core.STORED_TYPES.index(tensor.dtype),
            scales=raw.scales,
            height=raw.block_height,
            width=raw.block_width,
            factors=raw.column_factors,
            rounder=rounder,
        )
    if error < 0:
        raise tensor.error("is cut short")
    if error:
        raise OSError(error, os.strerror(error), str(tensor.path))
