"""A model with its tokenizer and its engine. `LLM`, the commands and the server all answer through this."""

import os
from collections.abc import Generator, Sequence
from functools import partial
from queue import SimpleQueue

from intelgemm._engine.decoder import Decoder, engine_of
from intelgemm._engine.job import Job
from intelgemm._engine.worker import Worker
from intelgemm._machine import memory
from intelgemm._text.prompts import Prepared, Prompter
from intelgemm._text.replies import Listener, Piece, Reply

_USUAL_MEMORY = 8 << 30  # where Linux does not say


class Service:
    def __init__(self, prompter: Prompter, decoder: Decoder, cache_bytes: int | None = None) -> None:
        """By default the caches may take half of the free memory."""
        self.prompter = prompter
        self.decoder = decoder
        limit = cache_bytes or (memory.room_in_process() or _USUAL_MEMORY) // 2
        self.worker = Worker(partial(engine_of, decoder, prompter.rules, limit))

    def start(self, answers: Sequence[tuple[Prepared, Listener]]) -> list[Job]:
        """Starts answers that share one place in the queue. Cancel the jobs to end them early."""
        tokenizer = self.prompter.tokenizer
        stops = self.prompter.rules.stops
        group = object()
        replies = [Reply(prepared, tokenizer, stops, listener, group) for prepared, listener in answers]
        jobs = [reply.job for reply in replies]
        try:
            self.worker.submit({reply.job: reply.take for reply in replies})
        except BaseException:
            for job in jobs:
                job.cancel()
            raise
        return jobs

    def pieces(self, prepared: Prepared) -> Generator[Piece, None, None]:
        """Yields an answer. The work starts at the first piece, and ends when the generator is closed."""
        queue = SimpleQueue[Piece | Exception]()
        process = os.getpid()
        (job,) = self.start([(prepared, queue.put)])
        try:
            while True:
                piece = queue.get()
                if isinstance(piece, Exception):
                    raise piece
                yield piece
                if piece.ending:
                    return
                if os.getpid() != process:
                    raise RuntimeError("a stream that began before a fork cannot go on in the child")
        finally:
            job.cancel()
