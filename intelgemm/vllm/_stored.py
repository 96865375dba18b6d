"""The ways to store int8 weights that the plugin takes."""

from typing import Any, NamedTuple

TAKEN = "intelgemm's plugin takes floats, or W8A8 as compressed-tensors. `intelgemm convert` writes that"


class Stored(NamedTuple):
    """How a layer's int8 weights are stored."""

    is_packed: bool  # four to an int32
    by_channel: bool  # otherwise a whole matrix has one scale
    has_input_scale: bool


def stored_by(group: dict[str, Any], format: str | None) -> Stored:
    """Reads one of the `config_groups` of compressed-tensors. `format` is the whole checkpoint's."""
    weights = group.get("weights") or {}
    inputs = group.get("input_activations") or {}
    format = group.get("format") or format
    is_int8 = (weights.get("num_bits"), weights.get("type")) == (8, "int")
    is_symmetric = weights.get("symmetric", True) and (inputs.get("symmetric", True) or inputs.get("dynamic"))
    has_few_scales = weights.get("strategy") in ("channel", "tensor")
    if not (is_int8 and is_symmetric and has_few_scales and format in ("int-quantized", "pack-quantized")):
        raise ValueError(f"intelgemm takes symmetric int8 by channel or by tensor, got {format} {weights}")
    has_input_scale = bool(inputs) and not inputs.get("dynamic")
    return Stored(
        is_packed=format == "pack-quantized",
        by_channel=weights["strategy"] == "channel",
        has_input_scale=has_input_scale,
    )
