"""Text in, text out."""

import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from queue import SimpleQueue
from typing import Any, NoReturn

from intelgemm._base import checks
from intelgemm._base.progress import no_bar
from intelgemm._base.progress import progress as progress_bar
from intelgemm._checkpoints.checkpoint import Options
from intelgemm._checkpoints.load import Source, open_checkpoint
from intelgemm._decoder.decoder import Decoder, decoder_of
from intelgemm._decoder.tensors import FAST
from intelgemm._layers.team import Team
from intelgemm._machine import memory
from intelgemm._text.job import Answer, Job, Listener, Piece
from intelgemm._text.requests import Request, Requests
from intelgemm._text.scheduler import Scheduler

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]


class LLM:
    """A model with its tokenizer and chat template. Calls from several threads run in the same steps.

    It takes the options of `Decoder.load`. `cache_bytes` bounds the memory of its caches, and is half of
    what is free after loading by default.
    """

    def __init__(
        self,
        source: Source,
        *,
        team: Team | None = None,
        activations: str = FAST,
        bits: int | None = None,
        group_size: int | None = None,
        revision: str | None = None,
        gguf_file: str | None = None,
        progress: bool = False,
        cache_bytes: int | None = None,
    ) -> None:
        options = Options.of(team, activations, bits, group_size)
        bar = progress_bar if checks.flag("progress", progress) else no_bar
        if cache_bytes is not None:
            checks.integer("cache_bytes", cache_bytes, 1, 1 << 60)
        checkpoint = open_checkpoint(source, revision, gguf_file)
        self._join(Requests(checkpoint), decoder_of(checkpoint, options, bar), cache_bytes)

    def _join(self, requests: Requests, decoder: Decoder, cache_bytes: int | None) -> None:
        self._requests, self._decoder = requests, decoder
        self._scheduler = Scheduler(decoder, cache_bytes or (memory.room_in_process() or 8 << 30) // 2)

    @property
    def decoder(self) -> Decoder:
        return self._decoder

    def generate(self, prompt: Prompt, **options: Any) -> Answer:
        """Continues a string, or answers messages. The options have OpenAI's names; see docs/text.md."""
        job, pieces = self._run(self._requests.make(prompt, options))
        with closing(pieces):
            for _ in pieces:
                pass
        return job.answer

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[str]:
        """The text of `generate`'s answer, as it comes. Closing the iterator ends the work."""
        _, pieces = self._run(self._requests.make(prompt, options))

        def texts() -> Iterator[str]:
            with closing(pieces):
                yield from (piece.text for piece in pieces if piece.text)

        return texts()

    def _job(self, request: Request, listener: Listener) -> Job:
        return Job(request, self._decoder, self._requests.tokenizer, listener)

    def _run(self, request: Request) -> tuple[Job, Generator[Piece, None, None]]:
        """The job starts when its first piece is asked for."""
        queue = SimpleQueue[Piece | Exception]()
        job = self._job(request, queue.put)

        def pieces() -> Generator[Piece, None, None]:
            try:
                self._scheduler.submit([job])
                process = os.getpid()
                while not isinstance(piece := queue.get(), Exception):
                    yield piece
                    if piece.is_last:
                        return
                    if os.getpid() != process:
                        raise RuntimeError("a stream that began before a fork cannot go on in the child")
                raise piece
            finally:
                job.is_cancelled = True

        return job, pieces()

    def __repr__(self) -> str:
        return f"<intelgemm.LLM around {self._decoder!r}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("an LLM cannot be pickled; load its checkpoint again")


def llm_around(requests: Requests, decoder: Decoder, cache_bytes: int | None = None) -> LLM:
    llm = LLM.__new__(LLM)
    llm._join(requests, decoder, cache_bytes)
    return llm
