"""Times a model's whole layers, attention included, as one rank holds them. The weights are random."""

from collections import Counter
from math import ceil
from typing import Any

from intelgemm._checkpoints.checkpoint import Options
from intelgemm._decoder.declaration import declare
from intelgemm._decoder.settings import Settings
from intelgemm._tools.measure import models, projection, timing, token
from intelgemm._tools.measure.probe import Probe, cold_bytes
from intelgemm._tools.measure.random_weights import RandomWeights

_OUTSIDE_THE_LAYERS = "embedding", "head"


def _fewer_layers(config: dict[str, Any], blocks: list[models.Block], options: Options) -> dict[str, Any]:
    """Just enough that the weights which every token reads are cold."""
    fixed = sum(block.ic * sum(block.ocs) for block in blocks if isinstance(block, models.Projection))
    fixed += min(
        3 * block.hidden * (block.shared_width if block.experts else block.width)
        for block in blocks
        if isinstance(block, models.FeedForward)
    )
    wanted = ceil(cold_bytes(options.team) / timing.weight_bytes(fixed, 1, options.precision))
    layers = min(config["num_hidden_layers"], max(wanted, 4))
    changes: dict[str, Any] = {"num_hidden_layers": layers}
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
    blocks, config = models.decoder_blocks(config, tp), models.rank_config(config, tp)
    declared = Counter(step.kind for step in declare(Settings("the model", config)).steps)
    fewer = _fewer_layers(config, blocks, options)
    net = RandomWeights(options, share_experts=True).decoder(fewer)
    timed = token.measure(net, probe, context, mb, seconds)
    built = Counter(part.kind for part in net._network.parts)
    parts = []
    for part in timed["parts"]:
        kind = part["part"]
        if kind not in _OUTSIDE_THE_LAYERS:
            by_layers = config["num_hidden_layers"] / fewer["num_hidden_layers"]
            factor = declared[kind] / built[kind] if kind in built else by_layers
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
