"""Tensor parallelism over torch.distributed, with a rank on each sub-NUMA cluster or machine."""

import contextlib
import os
from dataclasses import replace
from functools import cache
from typing import Any, TypeVar

import torch
from torch import distributed, nn

from intelgemm._base import checks
from intelgemm._files.sources import Source
from intelgemm._files.tensors import ALL
from intelgemm._files.weight import Weight
from intelgemm._layers import arrays, tensors
from intelgemm._layers.groups import Groups
from intelgemm._layers.linear import Linear, linear_of
from intelgemm._layers.options import LayerOptions
from intelgemm._layers.quantize import Quantized
from intelgemm._layers.team import Team
from intelgemm._machine.host import allowed_topology
from intelgemm._machine.seating import cores_of_rank
from intelgemm._models.opening import open_checkpoint
from intelgemm._weights import rounding
from intelgemm._weights.layers import LayerNames
from intelgemm._weights.recipe import Holding, Method, Recipe
from intelgemm.torch._calls import Call

_Module = TypeVar("_Module", bound="_Parallel")


@cache
def rank_team() -> Team:
    """Binds this process to its part of the machine, by LOCAL_RANK, and returns a team on all those cores.

    torch gets as many threads, although torchrun sets OMP_NUM_THREADS=1. Call it before building
    the model, so that its float tensors are on the same node.
    """
    ranks = checks.integer("LOCAL_WORLD_SIZE", int(os.environ.get("LOCAL_WORLD_SIZE", "1")), 1, 1 << 16)
    rank = checks.integer("LOCAL_RANK", int(os.environ.get("LOCAL_RANK", "0")), 0, ranks - 1)
    is_bound = os.environ.get("OMP_PROC_BIND", "false").lower() != "false"
    allowed = allowed_topology().cores
    if is_bound and len(allowed) < ranks:
        # OpenMP has pinned the launcher to one core, and we inherited that. Linux keeps us within the cpuset.
        os.sched_setaffinity(0, {*range(os.cpu_count() or 1), *allowed[0].cpus})
    topology = allowed_topology()
    cores = cores_of_rank(topology, rank, ranks)
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), [cpu for core in cores for cpu in core.cpus])
    threads = topology.within_quota(len(cores), ranks)
    torch.set_num_threads(threads)
    return Team(threads, cpus=[core.cpus[0] for core in cores], runtime="openmp")


class _Parallel(nn.Module):
    """Holds this rank's slice of a matrix, cut along `_axis` into parts that differ by at most one."""

    _axis: int

    def __init__(
        self,
        weight: Any,
        bias: Any = None,
        *,
        group: Any = None,
        team: Team | None = None,
        activations: str = "int8x2",
        bits: int | None = None,
        group_size: int | None = None,
    ) -> None:
        weight = arrays.as_array("weight", weight)
        arrays.check_weight_shape(weight)
        rows, columns = self._place(weight.shape[0], weight.shape[1], group)
        options: dict[str, Any] = {"team": team or rank_team(), "activations": activations, "bits": bits}
        self._hold(Linear(weight[rows, columns], self._local_bias(bias), group_size=group_size, **options))

    @classmethod
    def from_checkpoint(
        cls: type[_Module],
        source: Source,
        name: str,
        *,
        group: Any = None,
        team: Team | None = None,
        activations: str = "int8x2",
        bits: int | None = None,
        group_size: int | None = None,
        revision: str | None = None,
    ) -> _Module:
        """Keeps only this rank's slice of the layer `name`, as `intelgemm.load` calls it."""
        checkpoint = open_checkpoint(source, revision)
        options = LayerOptions.of(team, activations, bits, group_size)
        stored = LayerNames(checkpoint).module(name)
        whole = checkpoint.usable_weight(stored)
        module = cls.__new__(cls)
        rows, columns = module._place(whole.oc, whole.ic, group)
        first_row, end_row, _ = rows.indices(whole.oc)
        holding = Recipe.of_layers(options, checkpoint).holding(stored, whole)
        values = module._rounded_columns(whole.rows(first_row, end_row), holding, columns)
        bias = module._local_bias(checkpoint.bias(stored, module.out_features))
        module._hold(linear_of(values, bias, team or rank_team(), activations))
        return module

    def _rounded_columns(self, weight: Weight, holding: Holding, columns: slice) -> Groups | Quantized:
        if holding.method is Method.KEEP_GROUPS:
            groups = rounding.to_groups(weight, holding)
            if self._axis == 0:
                return groups
            # Every rank makes every cut, so that all of them refuse one inside a group.
            return [groups.columns(part) for part in self._slices][self._slices.index(columns)]
        if holding.method is Method.ROUND_TO_GROUPS:
            part = weight.with_floats(lambda rows: weight.floats(rows)[:, columns])
            return rounding.to_groups(replace(part, ic=len(range(weight.ic)[columns])), holding)
        rounded = rounding.to_int8(weight, columns=columns)
        return rounded.integers, rounded.scales

    def _place(self, oc: int, ic: int, group: Any) -> tuple[slice, slice]:
        super().__init__()
        if not distributed.is_initialized():
            raise ValueError(f"{type(self).__name__} needs torch.distributed.init_process_group first")
        self.out_features = oc
        self.in_features = ic
        self._group = group
        name, size = ("oc", oc) if self._axis == 0 else ("ic", ic)
        ranks = distributed.get_world_size(group)
        if size < ranks:
            raise ValueError(f"weight's {name} must be at least the {ranks} ranks, got {size}")
        self._slices = [slice(size * index // ranks, size * (index + 1) // ranks) for index in range(ranks)]
        self._local = self._slices[distributed.get_rank(group)]
        return (self._local, ALL) if self._axis == 0 else (ALL, self._local)

    def _local_bias(self, bias: Any) -> Any:
        """The part of the bias that the local layer adds."""
        values = None if bias is None else arrays.per_channel("bias", bias, (self.out_features,))
        self._late_bias = torch.from_numpy(values) if values is not None and self._axis == 1 else None
        return values[self._local] if values is not None and self._axis == 0 else None

    def _hold(self, layer: Linear) -> None:
        self.layer = layer
        self._call = Call(layer)


class ColumnParallelLinear(_Parallel):
    """Each rank holds some output channels of `weight` [oc, ic]. The result has one process's bits."""

    _axis = 0

    def forward(self, x: torch.Tensor, *, gather: bool = True) -> torch.Tensor:
        """Without `gather`, gives only this rank's channels, which a RowParallelLinear takes as they are."""
        y = self._call(x)
        if not gather:
            return y
        widths = [part.stop - part.start for part in self._slices]
        local = nn.functional.pad(y.detach(), (0, max(widths) - y.shape[-1]))  # gloo gathers equal sizes only
        parts = [torch.empty_like(local) for _ in widths]
        distributed.all_gather(parts, local, self._group)
        whole = torch.cat([part[..., :width] for part, width in zip(parts, widths, strict=True)], -1)
        return tensors.in_graph(x, [whole])[0]


class RowParallelLinear(_Parallel):
    """Each rank holds some input channels. The ranks' results are summed in float32, and then the bias."""

    _axis = 1

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """x has all the input channels, or only this rank's."""
        if x.shape[-1:] not in ((self.in_features,), (self.layer.ic,)):
            wanted = f"[..., {self.in_features}] or this rank's [..., {self.layer.ic}]"
            raise ValueError(f"x must have shape {wanted}, got {list(x.shape)}")
        local = x[..., self._local] if x.shape[-1] == self.in_features else x
        y = self._call(local.detach().float() if local.dtype in tensors.DTYPE_CODES else local)
        distributed.all_reduce(y, group=self._group)
        return tensors.in_graph(x, [(y if self._late_bias is None else y + self._late_bias).to(x.dtype)])[0]
