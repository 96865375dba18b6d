"""Guesses with the layer that a model has for it. Its row i takes hidden state i, and token i + 1."""

from intelgemm._engine.drafts.drafter import Answering, Ask
from intelgemm._engine.drafts.networks import NetworkDrafter, Unread, cache_of
from intelgemm._engine.pacing import MOST_PIECE
from intelgemm._graph import guessing
from intelgemm._graph.cache import Cache, confirm, drop_hidden_states_before, hidden_states_of
from intelgemm._graph.guessing import Start
from intelgemm._graph.steps import HIDDEN_STATES


class PredictionLayer(NetworkDrafter):
    """The rows of its guesses came from estimates of the hidden states, so it keeps none of them."""

    reads_hidden_states = True

    def _unread(self, ask: Ask) -> Unread:
        job = ask.job
        cache = cache_of(job)
        end = min(len(cache), len(job.tokens) - 1)
        own = self._own_cache(job, shift=1, most=end - 1 if ask.least_chances else end)
        # A prefix that ran without this layer may be long, and all its rows at once would take much memory.
        while end - len(own) > 2 * MOST_PIECE:
            piece = self._rows_before(len(own) + MOST_PIECE, job, own)
            start = Start(own, piece.tokens, sampler=None, position=0, least_chances=())
            guessing.guess(self.runner, [start], slope=0, bias=0, hidden=piece.hidden)
            confirm(own, *piece.tokens)
        return self._rows_before(end, job, own)

    def _rows_before(self, end: int, job: Answering, own: Cache) -> Unread:
        width = self.runner.network.input_widths[HIDDEN_STATES]
        hidden = hidden_states_of(cache_of(job), len(own), end, width)
        return Unread(own, job.tokens[len(own) + 1 : end + 1], hidden)

    def _note_read(self, ask: Ask, unread: Unread, guesses: list[int]) -> None:
        confirm(unread.cache, *unread.tokens)
        drop_hidden_states_before(cache_of(ask.job), len(unread.cache) - 1)
