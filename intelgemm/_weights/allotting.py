"""Chooses which matrices get more bits than were asked for.

In the models that were measured, the KL divergence that rounding one matrix adds depends on its kind, and
hardly on its size. So a small matrix is the cheapest to improve. A layer's routed experts count as one MLP,
which leaves a mixture's attention and shared experts far ahead of them.
"""

import heapq
import re
from collections import Counter
from collections.abc import Sequence

from intelgemm._weights.parameters import Matrix, MlpMatrices

_SPARE_BITS = 0.29  # for each weight; the scales take some of them
_MOST_BITS = 6
_SCALE_BITS = 32
_LEFT_BY_A_BIT = 0.26  # of a matrix's error

# What a matrix adds to the divergence, in any one unit.
_MLP_COSTS = 4.5, 6.4, 7.5  # of gate, up and down
_COSTS = {"q_proj": 1.4, "k_proj": 1.5, "v_proj": 2.0, "o_proj": 3.2, "out_proj": 3.2, "qkv_proj": 5.4}
_OTHER_COST = 2.0
_OUTER_MLP = 2.0  # those of the first and the last layer cost this much more
_NEXT_TO_OUTER = 1.3  # and the others about this much, falling to 1 at the middle layer

_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+")
_LAYER_NUMBER = re.compile(r"\.(\d+)\.")


def _kind(matrix: Matrix) -> str:
    """Matrices of one kind get the same bits: both halves of a module, and all of a layer's experts."""
    return _EXPERT_NUMBER.sub("", matrix.module)


def _layer(module: str) -> int:
    found = _LAYER_NUMBER.search(module)
    return int(found[1]) if found else 0


def _costs(matrices: Sequence[Matrix], mlps: Sequence[MlpMatrices]) -> dict[str, float]:
    in_mlps = {
        (_kind(matrix), matrix.half): cost
        for mlp in mlps
        for matrix, cost in zip(mlp, _MLP_COSTS, strict=True)
    }
    parts = dict.fromkeys((_kind(matrix), matrix.half) for matrix in matrices)
    last_layer = max(1, *(_layer(kind) for kind, _ in parts))
    costs: dict[str, float] = {}
    for kind, half in parts:
        layer = _layer(kind)
        if (kind, half) in in_mlps:
            from_the_middle = abs(2 * layer / last_layer - 1)
            for_depth = 1 + (_NEXT_TO_OUTER - 1) * from_the_middle
            cost = in_mlps[kind, half] * (_OUTER_MLP if layer in (0, last_layer) else for_depth)
        else:
            cost = _COSTS.get(kind.rpartition(".")[2], _OTHER_COST)
        costs[kind] = costs.get(kind, 0) + cost
    return costs


def allot_bits(matrices: Sequence[Matrix], mlps: Sequence[MlpMatrices], bits: int) -> dict[str, int]:
    """The bits of each module. Each further bit that fits goes where it removes the most for its size."""
    if not matrices or bits >= _MOST_BITS:
        return {}
    sizes = Counter[str]()
    for matrix in matrices:
        sizes[_kind(matrix)] += matrix.oc * matrix.ic
    spare = _SPARE_BITS * sizes.total() - _SCALE_BITS * sum(matrix.oc for matrix in matrices)

    allotted = dict.fromkeys(sizes, bits)
    queue = sorted((-cost / sizes[kind], kind) for kind, cost in _costs(matrices, mlps).items())
    while queue:
        priority, kind = heapq.heappop(queue)
        if sizes[kind] > spare:
            continue
        spare -= sizes[kind]
        allotted[kind] += 1
        if allotted[kind] < _MOST_BITS:
            heapq.heappush(queue, (priority * _LEFT_BY_A_BIT, kind))
    return {matrix.module: allotted[_kind(matrix)] for matrix in matrices}
