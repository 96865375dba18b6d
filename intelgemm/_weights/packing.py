"""Packs weights into layers, on a team's nodes."""

import os

from intelgemm import _core
from intelgemm._files.weight import RawRows, Weight
from intelgemm._layers.dtypes import Array
from intelgemm._layers.groups import Groups
from intelgemm._layers.linear import Linear, empty_matrix, linear_of, linear_on, matrix_of
from intelgemm._layers.team import Team, workers_of
from intelgemm._machine.cpu import candidate_isas
from intelgemm._weights import rounding
from intelgemm._weights.prepared import Int8Rows, PreparedMatrix
from intelgemm._weights.recipe import Holding, Method


def pack(prepared: PreparedMatrix, team: Team) -> Linear:
    values = prepared.values
    if isinstance(values, Groups):
        return linear_of(values, prepared.bias, team, prepared.activations)
    assert isinstance(values, Int8Rows)
    rows = values.integers, values.scales
    return linear_of(rows, prepared.bias, team, prepared.activations, values.is_rotated)


def round_and_pack(weight: Weight, holding: Holding, bias: Array | None, team: Team) -> Linear:
    """The layer that `pack` would make of the rounded weight, if possible with no unpacked copy."""
    if holding.method in (Method.KEEP_GROUPS, Method.ROUND_TO_GROUPS):
        return _pack_groups_in_blocks(weight, holding, bias, team)
    if weight.raw:
        return _pack_from_file(weight, weight.raw, holding, bias, team)
    return pack(PreparedMatrix(rounding.rounded(weight, holding), holding.activations, bias), team)


def with_activations(layer: Linear, activations: str) -> Linear:
    """A layer on the same packed weights."""
    if layer.activations == activations:
        return layer
    return linear_on(matrix_of(layer), layer.team, activations, layer.group_size)


def _pack_groups_in_blocks(weight: Weight, holding: Holding, bias: Array | None, team: Team) -> Linear:
    rounding.require_runnable_groups(weight, holding)
    first_row = rounding.to_groups(weight, holding, slice(1))  # it shows the form that all will have
    matrix = empty_matrix(team, weight.oc, weight.ic, bias, first_row.form, order=first_row.order)

    def pack_block(rows: slice) -> None:
        rounding.to_groups(weight, holding, rows).pack_into(matrix, rows.start, weight.tensor.path)

    weight.map_blocks(pack_block, threads=len(team.cpus))
    return linear_on(matrix, team, holding.activations, first_row.group_size)


def _pack_from_file(weight: Weight, raw: RawRows, holding: Holding, bias: Array | None, team: Team) -> Linear:
    """The team's threads read, round and pack the rows that will lie on their nodes."""
    matrix = empty_matrix(team, weight.oc, weight.ic, bias, is_rotated=holding.is_rotated)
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
            rounder=None,
        )
    if error < 0:
        raise tensor.error("is cut short")
    if error:
        raise OSError(error, os.strerror(error), str(tensor.path))
    rounding.require_finite_scales(weight, matrix.scales())
    return linear_on(matrix, team, holding.activations)
