"""How likely guesses are to be right. It is learnt from those that were made."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import exp

_BIAS_RATE = 0.15
_SLOPE_RATE = 0.005
_SLOPES = 0.0, 2.0
_BIASES = -8.0, 8.0


def _clipped(value: float, bounds: tuple[float, float]) -> float:
    return min(max(value, bounds[0]), bounds[1])


@dataclass
class Odds:
    """A logistic curve, from a drafter's evidence for a guess to its chance if those before it are right."""

    slope: float
    bias: float

    def chance(self, evidence: float) -> float:
        return 1 / (1 + exp(-self.slope * evidence - self.bias))

    def learn(self, evidence: float, was_right: bool) -> None:
        error = was_right - self.chance(evidence)
        self.bias = _clipped(self.bias + _BIAS_RATE * error, _BIASES)
        self.slope = _clipped(self.slope + _SLOPE_RATE * error * evidence, _SLOPES)


@dataclass(frozen=True, slots=True)
class Draft:
    """The guesses for one text, from `position` on."""

    position: int
    tokens: list[int]
    evidence: list[float]  # for each
    odds: Odds

    def chances(self) -> list[float]:
        """For each guess, the chance that it and all before it are right."""
        chances = []
        chance = 1.0
        for evidence in self.evidence:
            chance *= self.odds.chance(evidence)
            chances.append(chance)
        return chances

    def outcomes(self, text: list[int]) -> Iterator[tuple[float, bool]]:
        """The evidence for each guess that the text has decided, and whether it was right."""
        for guess, evidence, token in zip(self.tokens, self.evidence, text[self.position :], strict=False):
            yield evidence, guess == token
            if guess != token:
                return
