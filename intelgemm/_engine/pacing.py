"""How many tokens of prompts one step prefills, so that the others' answers keep coming."""

MOST_PIECE = 1024
_LEAST_PIECE = 16
_STEPS_A_PIECE = 6  # a step with a piece aims to last so many usual steps
_SECONDS_A_PIECE = 0.5  # or so long, if nobody waits for a token
_MOST_RISE = 1.1  # of the usual step's time, so that one late step does not count


class Pacer:
    """Sizes the pieces of prompts by how long the last steps took."""

    def __init__(self) -> None:
        self._step_seconds = 0.0  # of a step that only decodes, or 0 before the first
        self._seconds_a_token = float("inf")  # of prefill
        self._piece = _LEAST_PIECE

    def next_piece(self, others_are_decoding: bool) -> int:
        seconds = _STEPS_A_PIECE * self._step_seconds if others_are_decoding else _SECONDS_A_PIECE
        wanted = max(seconds / self._seconds_a_token, _LEAST_PIECE)
        self._piece = int(min(wanted, 2 * self._piece, MOST_PIECE))
        return self._piece

    def note_step(self, seconds: float, prompt_tokens: int) -> None:
        if prompt_tokens >= _LEAST_PIECE:
            self._seconds_a_token = seconds / prompt_tokens
        elif not prompt_tokens:
            ceiling = _MOST_RISE * self._step_seconds if self._step_seconds else seconds
            self._step_seconds = min(seconds, ceiling)
