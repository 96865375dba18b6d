"""Times a model's whole layers, attention included, as one rank holds them. The weights are random."""

import re
from collections import Counter
from collections.abc import Callable
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np

from intelgemm._checkpoints.checkpoint import Options
from intelgemm._checkpoints.tensors import Tensor
from intelgemm._checkpoints.weight import Weight
from intelgemm._decoder.decoder import Decoder, decoder_around
from intelgemm._decoder.loading import design
from intelgemm._decoder.settings import Settings
from intelgemm._decoder.tensors import Tensors
from intelgemm._layers.dtypes import Array
from intelgemm._layers.linear import Linear
from intelgemm._layers.team import team_or_default, workers_of
from intelgemm._tools.measure import models, projection, timing, token
from intelgemm._tools.measure.probe import Probe, cold_bytes

_VOCABULARY = 1024
_OUTSIDE_THE_LAYERS = "embedding", "head"


class _RandomTensors(Tensors):
    """Gives whatever is asked for. The layers share their routed experts, of which a token reads few."""

    def __init__(self, options: Options, share_experts: bool) -> None:
        self.options, self.team, self._share_experts = options, team_or_default(options.team), share_experts
        self._random, self._experts = np.random.default_rng(0), dict[str, Linear]()
        self._pools: dict[tuple[int, int], Any] = {}

    def __contains__(self, name: str) -> bool:
        return False

    def skip(self, prefix: str) -> None:
        pass

    def want_vector(self, name: str, size: int) -> Callable[[], Array]:
        return lambda: np.full(size, name.endswith("weight"), np.float32)

    def _next_layer(self, oc: int, ic: int) -> Linear:
        workers_of(self.team).require_room(oc * ic, "the model's layers")
        while (layer := next(self._pools.get((oc, ic), iter(())), None)) is None:
            self._pools[oc, ic] = timing.random_layers(
                ic, oc, 32, self.team, self.options.activations, self.options.precision
            )
        return layer  # type: ignore[no-any-return]

    def want_linear(self, module: str, oc: int, ic: int, bias: bool = False) -> Callable[[], Linear]:
        if not (self._share_experts and (expert := re.search(r"\.experts\..*", module))):
            return lambda: self._next_layer(oc, ic)
        return lambda: (
            self._experts.get(expert[0]) or self._experts.setdefault(expert[0], self._next_layer(oc, ic))
        )

    def _floats(self, oc: int, ic: int) -> Array:
        return (self._random.random((oc, ic), np.float32) - 0.5) * np.float32((12 / ic) ** 0.5)

    def want_weight(self, module: str, oc: int, ic: int) -> Callable[[], Weight]:
        return lambda: Weight(
            Tensor(Path(), module, "F32", (oc, ic), 0), oc, ic, "F32", self._floats(oc, ic).__getitem__
        )

    def want_embedding(self, module: str, tokens: int, size: int) -> Callable[[], Array]:
        return lambda: self._floats(tokens, size) * np.float32(size**0.5)


def random_decoder(config: dict[str, Any], options: Options, share_experts: bool = False) -> Decoder:
    return decoder_around(
        design(Settings("the model", config), _RandomTensors(options, share_experts))(), options
    )


def _fewer_layers(config: dict[str, Any], blocks: list[models.Block], options: Options) -> dict[str, Any]:
    """Just enough that the weights which every token reads are cold."""
    fixed = sum(block.ic * sum(block.ocs) for block in blocks if isinstance(block, models.Projection))
    fixed += min(
        3 * block.hidden * (block.shared_width if block.experts else block.width)
        for block in blocks
        if isinstance(block, models.FeedForward)
    )
    wanted = ceil(
        cold_bytes(team_or_default(options.team)) / timing.weight_bytes(fixed, 1, options.precision)
    )
    layers = min(config["num_hidden_layers"], max(wanted, 4))
    changes = {"num_hidden_layers": layers, "vocab_size": _VOCABULARY, "tie_word_embeddings": False}
    if isinstance(kinds := config.get("layer_types"), list):
        changes["layer_types"] = kinds[:layers]
    if config.get("kv_lora_rank"):
        changes["first_k_dense_replace"] = min(config.get("first_k_dense_replace", 3), 1)
    return config | changes


def measure(
    config: dict[str, Any],
    tp: int,
    options: Options,
    probe: Probe,
    context: int | None,
    mb: int,
    seconds: float | None,
) -> dict[str, Any]:
    """As `token.measure`. Some layers are run, and each kind's time is scaled to the model's number."""
    blocks = models.decoder_blocks(config, tp)
    fewer = _fewer_layers(config := models.rank_config(config, tp), blocks, options)
    net = random_decoder(fewer, options, share_experts=True)
    timed, built = (
        token.measure(net, probe, context, mb, seconds),
        Counter(part.kind for part in net._network.parts),
    )
    real = {
        "experts" if block.experts else "MLP": block.layers
        for block in blocks
        if isinstance(block, models.FeedForward)
    }
    parts = []
    for part in timed["parts"]:
        if (kind := part["part"]) not in _OUTSIDE_THE_LAYERS:
            factor = (
                real.get(kind, 0) / built[kind]
                if kind in ("experts", "MLP")
                else config["num_hidden_layers"] / fewer["num_hidden_layers"]
            )
            parts.append({"part": kind, "us": part["us"] * factor, "bytes": round(part["bytes"] * factor)})
    us, size = (sum(part[key] for part in parts) for key in ("us", "bytes"))
    change = size / us / (timed["bytes"] / timed["us"])
    return timed | {
        **{key: timed[key] * change for key in ("gbps", "fraction", "overall")},
        "us": us,
        "bytes": size,
        "tokens_per_second": mb * 1e6 / us,
        "parts": parts,
        "layers_run": fewer["num_hidden_layers"],
        "modelled": projection.whole_layers(config, blocks, options, timed["context"], mb),
    }
