"""Times a model's whole layers, attention included, as one rank holds them. The weights are random."""

from collections import Counter
from contextlib import suppress
from math import ceil
from typing import Any

from intelgemm._bench import models, projection, timing, token
from intelgemm._bench.probe import Probe, cold_bytes
from intelgemm._bench.random_weights import RandomWeights
from intelgemm._bench.throughput import WholeModel
from intelgemm._engine.decoder import runner_of
from intelgemm._graph.settings import Settings
from intelgemm._layers.options import LayerOptions
from intelgemm._models.registry import declare

_OUTSIDE_THE_LAYERS = "embedding", "head"
_BY_LAYER = "layer_types", "mlp_layer_types", "indexer_types", "no_rope_layers", "attn_type_list"


def _kinds(config: dict[str, Any]) -> Counter[str]:
    return Counter(step.kind for step in declare(Settings("the model", config)).steps)


def _first_layers(config: dict[str, Any], count: int) -> dict[str, Any]:
    total = config["num_hidden_layers"]
    changes: dict[str, Any] = {name: config[name][:count] for name in _BY_LAYER if config.get(name)}
    if layers := config.get("per_layer_config"):
        changes["per_layer_config"] = {name: own for name, own in layers.items() if int(name) < count}
    if shared := config.get("num_kv_shared_layers"):
        changes["num_kv_shared_layers"] = round(shared * count / total)
    if config.get("kv_lora_rank"):
        changes["first_k_dense_replace"] = min(config.get("first_k_dense_replace", 3), 1)
    return config | changes | {"num_hidden_layers": count}


def _fewer_layers(
    config: dict[str, Any], blocks: list[models.Block], options: LayerOptions
) -> dict[str, Any]:
    """Just enough that the weights which every token reads are cold, and that each kind of step is there."""
    fixed = sum(block.ic * sum(block.ocs) for block in blocks if isinstance(block, models.Projection))
    mlps = [block for block in blocks if isinstance(block, models.FeedForward)]
    fixed += min(3 * block.hidden * (block.shared_width if block.experts else block.width) for block in mlps)
    wanted = ceil(cold_bytes(options.team) / timing.weight_bytes(fixed, 1, options.precision))
    kinds = _kinds(config).keys()
    for count in range(max(wanted, 4), config["num_hidden_layers"]):
        with suppress(ValueError):
            if _kinds(fewer := _first_layers(config, count)).keys() == kinds:
                return fewer
    return config


class RandomLayers(WholeModel):
    """Some of the layers are run, and each kind of step's time is scaled to the model's number of them."""

    key = "layers"

    def __init__(self, config: dict[str, Any], tp: int, options: LayerOptions) -> None:
        self._blocks, self._options = models.decoder_blocks(config, tp), options
        self._config = models.rank_config(config, tp)
        self._declared = _kinds(self._config)
        fewer = _fewer_layers(self._config, self._blocks, options)
        self._layers_run = fewer["num_hidden_layers"]
        self.net = RandomWeights(options, share_experts=True).decoder(fewer)
        self._built = Counter(part.kind for part in runner_of(self.net).network.parts)

    def _factor(self, kind: str) -> float:
        if kind in _OUTSIDE_THE_LAYERS:
            return 0
        if kind in self._built:
            return self._declared[kind] / self._built[kind]
        return float(self._config["num_hidden_layers"] / self._layers_run)

    def _token(self, probe: Probe, context: int, mb: int, seconds: float | None) -> dict[str, Any]:
        timed = token.measure(self.net, probe, context, mb, seconds)
        factors = ((part, self._factor(part["part"])) for part in timed["parts"])
        parts = [own | {"us": own["us"] * by, "bytes": round(own["bytes"] * by)} for own, by in factors if by]
        us, size = (sum(part[key] for part in parts) for key in ("us", "bytes"))
        change = size / us / (timed["bytes"] / timed["us"])
        timed |= {key: timed[key] * change for key in ("gbps", "fraction", "overall")}
        timed |= {"us": us, "bytes": size, "tokens_per_second": mb * 1e6 / us, "parts": parts}
        modelled = projection.whole_layers(self._config, self._blocks, self._options, context, mb)
        return timed | {"layers_run": self._layers_run, "modelled": modelled}
