"""A dialect turns a body into the engine's requests, and their pieces into its own replies."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

from intelgemm._server.errors import HttpError
from intelgemm._text.prompts import Prepared, Prompter
from intelgemm._text.replies import Piece


@dataclass(frozen=True)
class Served:
    prompter: Prompter
    names: Sequence[str]  # to which the model answers. Replies show the first

    def require_model(self, name: str | None) -> None:
        if name is not None and name not in self.names:
            problem = f"the model here is {self.names[0]}, not {name!r:.80}"
            raise HttpError(404, problem, "model", "model_not_found")


class Exchange(Protocol):
    """One request, and the form of its reply. `index` is the place of an answer in `answers`."""

    answers: list[Prepared]
    streams: bool

    def event(self, index: int, piece: Piece) -> bytes:
        """For a streamed reply."""

    def last_events(self) -> bytes: ...

    def error_event(self, error: HttpError) -> bytes: ...

    def keep(self, index: int, piece: Piece) -> int:
        """For a whole reply. Returns about how many bytes that takes."""

    def whole(self) -> bytes: ...


Dialect = Callable[[bytes, Served, Hashable], Exchange]  # from a body and the client's identity
