"""How a drafter's network has done lately, and how far that makes it worth running."""

from collections.abc import Callable
from typing import NamedTuple

from intelgemm._engine.requests import MAX_GUESSES

# It starts as if so many guesses had been made, and this share of them had been right.
_ASSUMED_GUESSES = 3
_ASSUMED_SHARE = 0.75
_BEST_SHARE = 0.95  # which the assumed one nears while it rests, in case only a very good drafter would pay
_MEMORY = 0.98  # the weight that is left to the earlier guesses at each new one
# A drafter that seems bad or slow is not run, so at each such step its record fades. It is then tried again.
_IDLE_MEMORY = 0.998
_COST_RATE = 0.1
_LARGEST_COST_ERROR = 1.5  # a larger factor is taken to be a disturbance
_LEAST_GAIN = 1.03
_OPTIMISM = 0.9  # a guess that turns out doubtful need not be checked


class Outlook(NamedTuple):
    gain: float  # in speed, that is expected
    least_chances: list[float]  # as an `Ask` has them; empty if guessing would not pay


def _faded(value: float, towards: float, memory: float) -> float:
    return towards + memory * (value - towards)


class Record:
    def __init__(self, share_of_bytes: float) -> None:
        """`share_of_bytes` is what a guess reads, over what a token of the model reads."""
        self._modelled_cost = share_of_bytes
        self.cost = share_of_bytes  # of a round, over that of the model's pass with as many rows
        self._assumed_share = _ASSUMED_SHARE
        self._right = 0.0
        self._made = 0.0

    @property
    def usual_chance(self) -> float:
        """Of a guess, if those before it are right."""
        return (self._right + _ASSUMED_GUESSES * self._assumed_share) / (self._made + _ASSUMED_GUESSES)

    def note_guess(self, was_right: bool) -> None:
        self._right = _MEMORY * self._right + was_right
        self._made = _MEMORY * self._made + 1
        self._assumed_share = _faded(self._assumed_share, towards=_ASSUMED_SHARE, memory=_MEMORY)

    def note_cost(self, cost: float) -> None:
        plausible = min(max(cost, self.cost / _LARGEST_COST_ERROR), self.cost * _LARGEST_COST_ERROR)
        self.cost += _COST_RATE * (plausible - self.cost)

    def note_idle_step(self) -> None:
        self._right *= _IDLE_MEMORY
        self._made *= _IDLE_MEMORY
        self._assumed_share = _faded(self._assumed_share, towards=_BEST_SHARE, memory=_IDLE_MEMORY)
        self.cost = _faded(self.cost, towards=self._modelled_cost, memory=_IDLE_MEMORY)

    def outlook(self, jobs: int, cost_of: Callable[[int], float]) -> Outlook:
        """For so many jobs that all guess alike. `cost_of` takes the rows of the model's pass."""
        usual = self.usual_chance
        plain = cost_of(jobs)

        def step_cost(guesses: int) -> float:
            return guesses * self.cost + cost_of(jobs * (guesses + 1)) / plain

        gain = 1.0
        tokens = 1.0
        for guesses in range(1, MAX_GUESSES + 1):
            tokens += usual**guesses
            if tokens <= gain * step_cost(guesses):
                break
            gain = tokens / step_cost(guesses)
        if gain < _LEAST_GAIN:
            return Outlook(gain=1, least_chances=[])

        # A further guess must promise as many tokens as its time would give in later steps.
        least_chances = [0.0]
        for made in range(1, MAX_GUESSES):
            least = _OPTIMISM * gain * (step_cost(made + 1) - step_cost(made)) / usual
            if least >= 1:
                break
            least_chances.append(least)
        return Outlook(gain, least_chances)
