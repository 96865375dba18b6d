"""Times a model without its checkpoint: a few of its layers, with random weights, stand for all of them."""

from collections import Counter
from contextlib import suppress
from math import ceil

from intelgemm._base.checks import Json
from intelgemm._bench import timing
from intelgemm._bench.probe import Probe, cold_bytes
from intelgemm._bench.random_weights import RandomWeights
from intelgemm._bench.records import Token, TokenPart
from intelgemm._bench.throughput import WholeModel
from intelgemm._engine.decoder import runner_of
from intelgemm._graph.settings import Settings
from intelgemm._layers.options import LayerOptions
from intelgemm._models.registry import declare
from intelgemm._weights.parameters import Matrix

_FEWEST_LAYERS = 4
_OUTSIDE_THE_LAYERS = "embedding", "head"
_LISTS_BY_LAYER = "layer_types", "mlp_layer_types", "indexer_types", "no_rope_layers", "attn_type_list"


def _step_counts(config: Json) -> Counter[str]:
    """How many steps of each kind the model has."""
    return Counter(step.kind for step in declare(Settings("the model", config)).steps)


def _weights_of_a_layer(config: Json) -> int:
    """Their mean number, without the routed experts, which a token reads only some of."""
    tensors = declare(Settings("the model", config)).parameters()
    matrices = [each for each in tensors if isinstance(each, Matrix) and ".experts." not in each.module]
    layers: int = config["num_hidden_layers"]
    return ceil(sum(matrix.oc * matrix.ic for matrix in matrices) / layers)


def _first_layers(config: Json, count: int) -> Json:
    """The config of a model that ends after `count` layers."""
    shorter = config | {"num_hidden_layers": count}
    for name in _LISTS_BY_LAYER:
        if config.get(name):
            shorter[name] = config[name][:count]
    if config.get("per_layer_config"):
        layers = config["per_layer_config"].items()
        shorter["per_layer_config"] = {index: layer for index, layer in layers if int(index) < count}
    if config.get("num_kv_shared_layers"):
        sharing = config["num_kv_shared_layers"] / config["num_hidden_layers"]
        shorter["num_kv_shared_layers"] = round(sharing * count)
    if config.get("kv_lora_rank"):
        shorter["first_k_dense_replace"] = min(config.get("first_k_dense_replace", 3), 1)
    return shorter


def _fewer_layers(config: Json, options: LayerOptions) -> Json:
    """Just enough that the weights which every token reads are cold, and that each kind of step is there."""
    layer_bytes = timing.weight_bytes(_weights_of_a_layer(config), 1, options.precision)
    fewest = max(ceil(cold_bytes(options.team) / layer_bytes), _FEWEST_LAYERS)
    kinds = _step_counts(config).keys()
    for count in range(fewest, config["num_hidden_layers"]):
        fewer = _first_layers(config, count)
        with suppress(ValueError):  # a family may refuse to end at this layer
            if _step_counts(fewer).keys() == kinds:
                return fewer
    return config


class RandomLayers(WholeModel):
    """Some of the layers are run, and each kind of step's time is scaled to the model's number of them."""

    def __init__(self, config: Json, options: LayerOptions) -> None:
        fewer = _fewer_layers(config, options)
        super().__init__(RandomWeights(options, share_experts=True).decoder(fewer))
        self.layers: int = config["num_hidden_layers"]
        self.layers_run: int = fewer["num_hidden_layers"]
        self.steps = _step_counts(config)
        self.steps_run = Counter(part.kind for part in runner_of(self.net).network.parts)

    def scale(self, kind: str) -> float:
        if kind in _OUTSIDE_THE_LAYERS:
            return 0
        if kind in self.steps_run:
            return self.steps[kind] / self.steps_run[kind]
        return self.layers / self.layers_run

    def _scaled(self, part: TokenPart) -> TokenPart:
        scale = self.scale(part["part"])
        return {"part": part["part"], "us": part["us"] * scale, "bytes": round(part["bytes"] * scale)}

    def time_token(self, probe: Probe, context: int, mb: int, seconds: float) -> Token:
        timed = super().time_token(probe, context, mb, seconds)
        parts = [self._scaled(part) for part in timed["parts"] if part["part"] not in _OUTSIDE_THE_LAYERS]
        us = sum(part["us"] for part in parts)
        size = round(sum(part["bytes"] for part in parts))
        speedup = (size / us) / (timed["bytes"] / timed["us"])  # since the mix of steps has changed
        return {
            **timed,
            "us": us,
            "bytes": size,
            "gbps": timed["gbps"] * speedup,
            "fraction": timed["fraction"] * speedup,
            "overall": timed["overall"] * speedup,
            "tokens_per_second": mb * 1e6 / us,
            "parts": parts,
            "layers_run": self.layers_run,
        }
