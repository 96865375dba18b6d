"""Makes the package believe in a Xeon 6980P, and builds decoders whose weights are never touched."""

from functools import cache

import numpy as np

import intelgemm as ig
from intelgemm._bench.random_weights import RandomWeights
from intelgemm._bench.token import made_up_cache
from intelgemm._engine.decoder import runner_of
from intelgemm._graph.attention import Attention
from intelgemm._graph.cache import Cache
from intelgemm._graph.delta_rule import DeltaRule
from intelgemm._graph.settings import Settings
from intelgemm._layers.options import LayerOptions
from intelgemm._machine import host, topology, workers
from intelgemm._models.registry import declare
from intelgemm._planning import costs, planner, plans
from intelgemm._planning.precision import Precision
from intelgemm._weights.parameters import Matrix, Role
from intelgemm._weights.prepared import Int8Rows, Rounded, TwiceRounded
from intelgemm._weights.recipe import FAST, Holding


def team_of(node_of_cpu: list[int], seats: int, rows: int) -> ig.Team:
    def socket_of(node: int) -> int:
        return node // 3

    def cpus_of(node: int) -> tuple[int, ...]:
        return tuple(cpu for cpu, home in enumerate(node_of_cpu) if home == node)

    cores = tuple(topology.Core((cpu,), node, socket_of(node)) for cpu, node in enumerate(node_of_cpu))
    nodes = {node: topology.Node(cpus_of(node), socket_of(node), True, {node: 10}) for node in node_of_cpu}
    host.allowed_topology = lambda: topology.Topology(cores, nodes, True, None, 2 << 20, 1008 << 20)
    plans.this_cpu = lambda: costs.TARGET.cpu
    plans.candidate_isas = lambda: costs.TARGET.isas
    plans.race = lambda isas: None
    workers.Workers.require_room = lambda *_: None
    workers.Workers.make_room = lambda *_: None
    # Planning larger batches would take longer than all the rest.
    planner.MB_BOUNDS = tuple(bound for bound in planner.MB_BOUNDS if bound <= planner.bound_for(rows))
    return ig.Team(cpus=range(seats), runtime="native")


@cache
def _random_int8(oc: int, ic: int) -> Int8Rows:
    integers = np.random.default_rng(0).integers(-127, 128, (oc, ic), np.int8)
    return Int8Rows(integers, np.full(oc, ic**-0.5 / 64, np.float32))


class _HollowWeights(RandomWeights):
    """The model's kernels could not quantize floats, so these are integers from the start."""

    def new_layer(self, oc: int, ic: int, holding: Holding, has_factors: bool) -> ig.Linear:
        return self.empty_layer(oc, ic, holding, has_factors)

    def values(self, matrix: Matrix) -> Rounded:
        if matrix.role is Role.EMBEDDING:
            return super().values(matrix)
        rows = _random_int8(matrix.oc, matrix.ic)
        return TwiceRounded(rows, rows) if matrix.role is Role.ROUTER else rows


class HollowModel:
    def __init__(self, config: dict, team: ig.Team, bits: int) -> None:
        self._steps = declare(Settings("the model", config)).steps
        self.net = _HollowWeights(LayerOptions(team, FAST, Precision(bits))).decoder(config)

    def cache(self, context: int) -> Cache:
        return made_up_cache(self.net, context)

    def bytes_in_layers(self, context: int) -> int:
        """What a token reads: weights, keys and values at a byte each, and the delta rules' matrices."""
        weights = sum(part.weights for part in runner_of(self.net).network.parts if part.kind != "head")
        stored = [value for step in self._steps if isinstance(step, Attention) for value in step.cached]
        rules = [step.sizes for step in self._steps if isinstance(step, DeltaRule)]
        remembered = sum(4 * rule.heads * rule.key_size * rule.size for rule in rules)
        return weights + context * sum(value.width for value in stored) + remembered
