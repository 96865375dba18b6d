"""Makes the package believe in a Xeon 6980P, and builds decoders whose weights are never touched."""

from functools import cache

import numpy as np

import intelgemm as ig
from intelgemm._checkpoints.checkpoint import Options
from intelgemm._decoder.decoder import decoder_around
from intelgemm._decoder.loading import design
from intelgemm._decoder.settings import Settings
from intelgemm._layers.linear import empty_matrix, linear_of
from intelgemm._machine import host, topology, workers
from intelgemm._planning import costs, planner, plans
from intelgemm._tools.measure.layers import _RandomTensors


def team_of(node_of_cpu: list[int], seats: int) -> ig.Team:
    def socket_of(node: int) -> int:
        return node // 3

    def cpus_of(node: int) -> tuple[int, ...]:
        return tuple(cpu for cpu, own in enumerate(node_of_cpu) if own == node)

    cores = tuple(topology.Core((cpu,), node, socket_of(node)) for cpu, node in enumerate(node_of_cpu))
    nodes = {node: topology.Node(cpus_of(node), socket_of(node), True, {node: 10}) for node in node_of_cpu}
    host.allowed_topology = lambda: topology.Topology(cores, nodes, True, None, 2 << 20, 1008 << 20)
    plans.this_cpu = lambda: costs.TARGET.cpu
    plans.candidate_isas = lambda: costs.TARGET.isas
    workers.Workers.require_room = lambda *_: None
    planner.MB_BOUNDS = (1,)  # planning the other batches would take longer than all the rest
    return ig.Team(cpus=range(seats), runtime="native")


class _Integers:
    """Stands in for a `Weight`. The model's kernels could not quantize floats."""

    def __init__(self, oc: int, ic: int) -> None:
        self._integers = np.random.default_rng(0).integers(-127, 128, (oc, ic), np.int8)
        self._scales = np.full(oc, ic**-0.5 / 64, np.float32)

    def int8(self) -> tuple[np.ndarray, np.ndarray]:
        return self._integers, self._scales

    def dense(self) -> np.ndarray:
        return self._integers * self._scales[:, None]


_integers = cache(_Integers)


class _Hollow(_RandomTensors):
    def want_linear(self, module, oc, ic, bias=False):
        return lambda: linear_of(empty_matrix(self.team, oc, ic), None, self.team, self.options.activations)

    def want_weight(self, module, oc, ic):
        return lambda: _integers(oc, ic)


def decoder_of(config: dict, team: ig.Team) -> ig.Decoder:
    options = Options(team, "int8x2")
    return decoder_around(design(Settings("the model", config), _Hollow(options, False))(), options)


def cache_of(net: ig.Decoder, context: int):
    cache = net.new_cache()
    cache._tokens += [0] * context
    return cache


def bytes_in_layers(net: ig.Decoder, config: dict, context: int) -> int:
    """Of the weights, and of the keys and values as float16, that a token reads."""
    cached = 1152 if config["model_type"] == "deepseek_v3" else 512 * config["num_key_value_heads"]
    weights = sum(part.weights for part in net._network.parts[1:-1])
    return weights + context * cached * config["num_hidden_layers"]
