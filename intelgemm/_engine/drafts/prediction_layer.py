"""Guesses with the layer that a model has for it. Its row i takes hidden state i, and token i + 1."""

from intelgemm._engine.drafts.drafter import Ask
from intelgemm._engine.drafts.networks import NetworkDrafter, Unread, cache_of
from intelgemm._graph.cache import confirm, drop_hidden_states_before, hidden_states_of
from intelgemm._graph.steps import HIDDEN_STATES


class PredictionLayer(NetworkDrafter):
    """The rows of its guesses came from estimates of the hidden states, so it keeps none of them."""

    reads_hidden_states = True

    def _unread(self, ask: Ask) -> Unread:
        job = ask.job
        cache = cache_of(job)
        end = min(len(cache), len(job.tokens) - 1)
        own = self._own_cache(job, shift=1, most=end - 1 if ask.least_chances else end)
        hidden = hidden_states_of(cache, len(own), end, self.runner.network.input_widths[HIDDEN_STATES])
        return Unread(own, job.tokens[len(own) + 1 : end + 1], hidden)

    def _note_read(self, ask: Ask, unread: Unread, guesses: list[int]) -> None:
        confirm(unread.cache, *unread.tokens)
        drop_hidden_states_before(cache_of(ask.job), len(unread.cache) - 1)
