"""Guesses with a network that has no cache of its own, and attends to the model's. Gemma 4 has one."""

from intelgemm._engine.drafts.drafter import Ask
from intelgemm._engine.drafts.networks import NetworkDrafter, Unread, cache_of
from intelgemm._graph.cache import drop_hidden_states_before, hidden_states_of, resumable_length
from intelgemm._graph.steps import HIDDEN_STATES


class Assistant(NetworkDrafter):
    """It starts from the latest token, and from the hidden state that chose it."""

    reads_hidden_states = True

    def _unread(self, ask: Ask) -> Unread:
        cache = cache_of(ask.job)
        length = len(cache)
        drop_hidden_states_before(cache, length - 1)
        if not ask.least_chances or resumable_length(cache, length) < length:
            return Unread(cache, [])
        hidden = hidden_states_of(cache, length - 1, length, self.runner.network.input_widths[HIDDEN_STATES])
        return Unread(cache, ask.job.tokens[-1:], hidden)

    def _note_read(self, ask: Ask, unread: Unread, guesses: list[int]) -> None:
        """It has written nothing."""
