"""How many tokens of prompts one step reads, so that the others' answers keep coming."""

MOST_PIECE = 1024
_LEAST_PIECE = 16
_STEPS_A_PIECE = 6  # a step with a piece aims to last so many usual steps
_SECONDS_A_PIECE = 0.5  # or so long, if nobody waits for a token


class Pacer:
    def __init__(self) -> None:
        self._step_seconds = 0.0
        self._seconds_a_token = float("inf")
        self._piece = _LEAST_PIECE

    def next_piece(self, others_are_answering: bool) -> int:
        seconds = _STEPS_A_PIECE * self._step_seconds if others_are_answering else _SECONDS_A_PIECE
        wanted = max(seconds / self._seconds_a_token, _LEAST_PIECE)
        self._piece = int(min(wanted, 2 * self._piece, MOST_PIECE))
        return self._piece

    def note_step(self, seconds: float, prompt_tokens: int) -> None:
        if not prompt_tokens:  # it rises slowly, so that one late step does not count
            self._step_seconds = min(seconds, 1.1 * self._step_seconds or seconds)
        elif prompt_tokens >= _LEAST_PIECE:
            self._seconds_a_token = seconds / prompt_tokens
