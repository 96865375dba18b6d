"""Run by test_distributed.py under torchrun."""

import os
import sys

import torch
from reference import relative_error
from safetensors.torch import load_file
from torch import distributed

import intelgemm as ig
from intelgemm._machine.host import allowed_topology
from intelgemm.torch import ColumnParallelLinear, RowParallelLinear, rank_team

cores = len(allowed_topology().cores)
distributed.init_process_group("gloo")
team = rank_team()
tensors = load_file(sys.argv[1])
assert set(team.cpus) <= os.sched_getaffinity(0)
places = [None, None]
distributed.all_gather_object(places, team.cpus)
assert cores < 2 or not set(places[0]) & set(places[1])
assert torch.get_num_threads() == len(team.cpus)

weight = tensors["layer.weight"]
bias = tensors["layer.bias"]
whole = ig.Linear(weight, bias, activations="int8x2")
x = torch.randn(2, 3, whole.ic, generator=torch.Generator().manual_seed(0))
for build in (lambda kind: kind(weight, bias), lambda kind: kind.from_checkpoint(sys.argv[1], "layer")):
    columns = build(ColumnParallelLinear)
    rows = build(RowParallelLinear)
    for half in (columns, rows):
        assert 0.45 < half.layer.nbytes / whole.nbytes < 0.55
    for given in (x, x.bfloat16()):
        assert torch.equal(columns(given), whole(given))
        assert rows(given).dtype == given.dtype
        error = relative_error(rows(given).float() - bias, given.float() @ weight.T)
        assert error < 0.02
    assert torch.equal(rows(torch.zeros(whole.ic)), bias)
    assert torch.equal(rows(columns(x, gather=False)), rows(columns(x)))
for kind in (ColumnParallelLinear, RowParallelLinear):  # the cut falls inside a group of the whole matrix
    assert whole.ic // 2 % 96
    read = kind.from_checkpoint(sys.argv[1], "layer", bits=4, group_size=96)
    assert torch.equal(read(x), kind(weight, bias, bits=4, group_size=96)(x))
sys.stdout.write(
    f"rank {distributed.get_rank()} holds {rows.layer.nbytes / whole.nbytes:.3f}, error {error:.4f}\n"
)
distributed.destroy_process_group()
