"""The ways to store int8 weights that the plugin takes."""

from typing import Any, NamedTuple


class Stored(NamedTuple):
    """How a layer's int8 weights are stored."""

    is_packed: bool
    by_channel: bool
    has_input_scale: bool


def stored_by(group: dict[str, Any], format: Any) -> Stored:
    """`group` is one of the `config_groups` of compressed-tensors."""
    weights, inputs = group.get("weights") or {}, group.get("input_activations") or {}
    format = group.get("format") or format
    if (
        (weights.get("num_bits"), weights.get("type")) != (8, "int")
        or weights.get("strategy") not in ("channel", "tensor")
        or not (weights.get("symmetric", True) and (inputs.get("symmetric", True) or inputs.get("dynamic")))
        or format not in ("int-quantized", "pack-quantized")
    ):
        raise ValueError(
            f"intelgemm's plugin takes symmetric int8 by channel or by tensor, got {format} with {weights}"
        )
    return Stored(
        format == "pack-quantized",
        weights["strategy"] == "channel",
        bool(inputs) and not inputs.get("dynamic"),
    )
