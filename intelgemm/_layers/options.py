"""The options that every way of building layers takes."""

from dataclasses import dataclass
from typing import Any

from intelgemm._base import checks
from intelgemm._layers.team import Team, team_or_default
from intelgemm._planning.precision import AS_STORED, Precision


@dataclass(frozen=True)
class LayerOptions:
    """How a checkpoint's layers are built."""

    given_team: Team | None
    activations: str = "int8"
    precision: Precision = AS_STORED
    rotates: bool = False  # float weights, before they become int8

    @classmethod
    def of(cls, team: Any, activations: Any, bits: Any, group_size: Any) -> "LayerOptions":
        checks.choice("activations", activations, checks.PLANES)
        return cls(team and team_or_default(team), activations, Precision.of(bits, group_size))

    @property
    def team(self) -> Team:
        """The default one starts only when it is needed."""
        return team_or_default(self.given_team)
