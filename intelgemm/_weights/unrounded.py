"""A matrix of a network, with all that is needed to round it."""

from dataclasses import dataclass, field

from intelgemm._files.weight import Balance, Weight
from intelgemm._layers.dtypes import Array
from intelgemm._weights.calibration import Calibration
from intelgemm._weights.recipe import Holding


@dataclass(frozen=True, kw_only=True)
class Unrounded:
    weight: Weight  # with its columns' factors, and unless it gets levels with its rows' divisors
    holding: Holding
    bias: Array | None = None  # with the rows' divisors
    balance: Balance = field(default_factory=Balance)
    calibration: Calibration | None = None  # if it gets levels
    leaves_page_cache: bool = False  # once the team has read it
