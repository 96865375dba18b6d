"""Guesses with another model that has the same vocabulary."""

from intelgemm._engine.drafts.drafter import Answering, Ask
from intelgemm._engine.drafts.networks import NetworkDrafter, Unread, cache_of
from intelgemm._engine.requests import MAX_GUESSES
from intelgemm._graph.cache import companion_of, confirm, resumable_length


class SmallerModel(NetworkDrafter):
    """It reads a text only when it is asked, so it costs nothing while no guess is wanted."""

    def lag(self, job: Answering) -> int:
        own = companion_of(cache_of(job))
        return max(len(job.tokens) - (0 if own is None else resumable_length(own, len(own))), 0)

    def _unread(self, ask: Ask) -> Unread:
        text = ask.job.tokens
        network = self.runner.network
        own = self._own_cache(ask.job, shift=0, most=len(text) - 1)
        if len(text) + MAX_GUESSES > network.context:
            return Unread(own, [])
        tokens = text[len(own) : len(own) + ask.most_tokens]
        # The model may have more padding after its last real token.
        return Unread(own, [min(token, network.vocab_size - 1) for token in tokens])

    def _note_read(self, ask: Ask, unread: Unread, guesses: list[int]) -> None:
        confirm(unread.cache, *unread.tokens, *guesses[:-1])
