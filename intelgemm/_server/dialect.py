"""A dialect turns a body into the engine's requests, and their pieces into its own replies."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

import msgspec

from intelgemm._base.checks import Json
from intelgemm._engine.requests import Usage
from intelgemm._server.errors import HttpError
from intelgemm._text.prompts import Prepared, Prompter
from intelgemm._text.replies import Piece

OBJECT_BYTES = 64  # that Python takes for a small object, beside its text
COMMENT = b": waiting\n\n"  # which a reader of server-sent events skips


@dataclass(frozen=True)
class Served:
    prompter: Prompter
    names: Sequence[str]  # to which the model answers. Replies show the first
    context: int  # the model's, or as much of it as fits the caches

    def require_model(self, name: str | None) -> None:
        if name is not None and name not in self.names:
            problem = f"the model here is {self.names[0]}, not {name!r:.80}"
            raise HttpError(404, problem, "model", "model_not_found")


class Exchange(Protocol):
    """One request, and the form of its reply. `index` is the place of an answer in `answers`."""

    answers: list[Prepared]
    streams: bool
    keep_alive: bytes  # for a stream that has been silent

    def first_events(self) -> bytes: ...

    def event(self, index: int, piece: Piece) -> bytes:
        """For a streamed reply. It may be empty."""

    def last_events(self) -> bytes: ...

    def error_event(self, error: HttpError) -> bytes: ...

    def keep(self, index: int, piece: Piece) -> int:
        """For a whole reply. Returns about how many bytes that takes."""

    def whole(self) -> bytes: ...


Dialect = Callable[[bytes, Served, Hashable], Exchange]  # from a body and the client's identity
Query = Callable[[bytes, Served], Json]  # from a body to its reply, without the weights


def named_event(data: Json) -> bytes:
    """A server-sent event that is named after its `type`."""
    return b"event: %s\ndata: %s\n\n" % (data["type"].encode(), msgspec.json.encode(data))


def timings(usage: Usage) -> Json:
    """Under the names of llama.cpp's server, which chat pages know. The first token is the prompt's."""
    read = usage.prompt_tokens - usage.cached_tokens
    later_tokens = usage.answer_tokens - 1
    return {
        "queue_ms": 1e3 * usage.queue_seconds,
        "cache_n": usage.cached_tokens,
        "prompt_n": read,
        "prompt_ms": 1e3 * usage.prompt_seconds,
        "prompt_per_second": read / usage.prompt_seconds,
        "predicted_n": usage.answer_tokens,
        "predicted_ms": 1e3 * usage.answer_seconds,
        "predicted_per_second": later_tokens / usage.answer_seconds if later_tokens > 0 else None,
        "draft_n": usage.guesses,
        "draft_n_accepted": usage.kept_guesses,
    }
