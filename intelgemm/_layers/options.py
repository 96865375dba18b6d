"""The options that every way of building layers takes."""

from dataclasses import dataclass

from intelgemm._base import checks
from intelgemm._layers.team import Team, team_or_default
from intelgemm._planning.precision import AS_STORED, Precision


@dataclass(frozen=True)
class LayerOptions:
    given_team: Team | None
    activations: str = "int8"
    precision: Precision = AS_STORED

    @classmethod
    def of(
        cls, team: Team | None, activations: str, bits: int | None, group_size: int | None
    ) -> "LayerOptions":
        """Checks a user's arguments."""
        checks.choice("activations", activations, checks.PLANES)
        checked_team = None if team is None else team_or_default(team)
        return cls(checked_team, activations, Precision.of(bits, group_size))

    @property
    def team(self) -> Team:
        """The given team, or the default one, which starts only when it is needed."""
        return team_or_default(self.given_team)
