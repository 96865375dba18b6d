"""A LoRA adapter that PEFT saved beside its model. Each matrix is merged with it as it is read."""

import re
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from intelgemm import _core
from intelgemm._base import checks
from intelgemm._files import safetensors
from intelgemm._files.places import Place, read_json
from intelgemm._files.tensors import FLOATS, Tensor
from intelgemm._files.weight import Weight
from intelgemm._layers.dtypes import Array

SETTINGS_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
_USED = {"peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "fan_in_fan_out"}
# The tensors show which modules are adapted, and the rest concerns training.
_HARMLESS = {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"}
_HARMLESS |= {"task_type", "base_model_name_or_path", "revision", "auto_mapping", "peft_version"}
_HARMLESS |= {"inference_mode", "lora_dropout", "megatron_core", "qalora_group_size", "eva_config"}
# The other ways to start an adapter change the model's own weights too.
_PLAIN_VALUES: dict[str, list[Any]] = {"bias": ["none"], "init_lora_weights": [True, "gaussian", "eva"]}
_MAX_RANK = 4096
_FRACTION_BITS = 20  # so that a sum of _MAX_RANK products is exact in float64


def _on_a_grid(values: Array, axis: int) -> Array:
    """Rounds them so that their product is exact, and has the same bits under any BLAS."""
    exact = values.astype(np.float64)
    _, exponents = np.frexp(np.abs(exact).max(axis=axis, keepdims=True))
    steps = np.rint(np.ldexp(exact, _FRACTION_BITS - exponents))
    return np.asarray(np.ldexp(steps, exponents - _FRACTION_BITS))


@dataclass(frozen=True)
class Update:
    """A matrix grows by scale * up @ down."""

    down: Tensor
    up: Tensor
    scale: float

    def merged_into(self, weight: Weight) -> Weight:
        if (self.up.shape[0], self.down.shape[1]) != (weight.oc, weight.ic):
            raise self.up.error(f"does not fit its matrix of {weight.oc} x {weight.ic}")
        down = cache(lambda: _on_a_grid(self.down.read(), axis=0))

        def floats(rows: slice) -> Array:
            with _core.DefaultFloatMode(), np.errstate(all="ignore"):
                change = _on_a_grid(self.up.read(rows), axis=1) @ down()
                return np.asarray(weight.floats(rows).astype(np.float64) + self.scale * change, np.float32)

        return replace(weight.with_floats(floats), format=f"{weight.format}, with a LoRA adapter")


def _require_plain_lora(settings: dict[str, Any]) -> None:
    checks.choice("peft_type", settings.get("peft_type"), ["LORA"])
    for name, value in settings.items():
        if value and name not in _USED | _HARMLESS and value not in _PLAIN_VALUES.get(name, ()):
            raise ValueError(f"{name} = {value!r:.40} is not applied")


def _alpha(settings: dict[str, Any], module: str) -> float:
    patterns = checks.of_type("alpha_pattern", settings.get("alpha_pattern") or {}, dict, "an object")
    matching = (alpha for key, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module))
    return checks.real("lora_alpha", next(matching, settings.get("lora_alpha")), -1e9, 1e9)


def _update(settings: dict[str, Any], module: str, halves: dict[str, Tensor]) -> Update:
    if len(halves) < 2:
        raise ValueError(f"{module} needs both lora_A and lora_B")
    down, up = halves["A"], halves["B"]
    are_matrices = all(len(each.shape) == 2 and each.dtype in FLOATS for each in (down, up))
    if not are_matrices or down.shape[0] != up.shape[1]:
        raise ValueError(f"lora_A and lora_B of {module} must be float matrices of one rank")
    rank = checks.integer(f"the rank of {module}", down.shape[0], 1, _MAX_RANK)
    divisor = rank**0.5 if settings.get("use_rslora") else rank
    return Update(down, up, _alpha(settings, module) / divisor)


def _updates(settings: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, Update]:
    _require_plain_lora(settings)
    halves: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        found = _TENSOR.fullmatch(name)
        if not found:
            raise ValueError(f"its tensor {name} is no lora_A or lora_B of a linear layer")
        halves.setdefault(found[1], {})[found[2]] = tensor
    return {module: _update(settings, module, both) for module, both in halves.items()}


def refusal(place: Place, problem: object) -> ValueError:
    advice = "Merge it with PEFT, or move it away to run the model without it"
    return ValueError(f"{place}: the adapter beside the model cannot be merged: {problem}. {advice}")


def read_adapter(place: Place) -> dict[str, Update]:
    """The adapter's updates, by the module that each changes. There may be none."""
    settings_path = place.fetch(SETTINGS_FILE)
    if settings_path is None:
        if place.at_hand(WEIGHTS_FILE):
            raise refusal(place, f"it lacks {SETTINGS_FILE}")
        return {}
    weights_path = place.fetch(WEIGHTS_FILE)
    if weights_path is None:
        raise refusal(place, f"it lacks {WEIGHTS_FILE}")
    try:
        return _updates(read_json(settings_path), safetensors.read_header(weights_path))
    except (TypeError, ValueError, re.error) as error:
        raise refusal(place, error) from None
