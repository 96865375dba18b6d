"""Decides how each tensor is held."""

from dataclasses import replace

from intelgemm._files import names
from intelgemm._layers.options import LayerOptions
from intelgemm._planning.precision import AS_STORED


def options_in_a_model(options: LayerOptions, module: str) -> LayerOptions:
    """The options for one module of a whole model, in which some matrices never get under 8 bits."""
    is_spared = names.is_spared(module, options.precision.for_floats[0])
    return replace(options, precision=AS_STORED) if is_spared else options
