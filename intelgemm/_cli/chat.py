"""Talk with a model. Each line, or each pasted text, is a message."""

import io
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from intelgemm._base import checks
from intelgemm._cli import terminal
from intelgemm._cli.speaking import Messages, Speaker
from intelgemm._cli.speaking import add_arguments as add_arguments
from intelgemm._engine.requests import ContextError
from intelgemm._text.prompts import Prepared

_HELP = "/clear starts anew, and /help says this again. Ctrl-C stops an answer, and Ctrl-D ends the chat."
_BYTE_ORDER_MARK = "\ufeff"


class _Chat:
    """The messages so far. A line that fails, or whose answer is interrupted, leaves them as they were."""

    def __init__(self, speaker: Speaker, may_forget: bool) -> None:
        self._speaker = speaker
        self._may_forget = may_forget
        self._messages: Messages = []

    def take(self, line: str) -> None:
        """Answers a message, or obeys a command."""
        line = line.removeprefix(_BYTE_ORDER_MARK)
        if line.strip() == "/help":
            terminal.note(_HELP)
        elif line.strip() == "/clear":
            self._messages = []
            terminal.note("The chat starts anew.")
        elif line.strip():
            self._answer(line)

    def _answer(self, line: str) -> None:
        whole = [*self._messages, {"role": "user", "content": line}]
        if self._may_forget:
            asked, prepared = self._newest_that_fit(whole)
        else:
            asked = whole
            prepared = self._speaker.prepare_chat(whole)
        if len(asked) < len(whole):
            terminal.note("The context is full, so the oldest messages are left out.")
        answer = self._speaker.answer(prepared)
        self._messages = [*asked, {"role": "assistant", "content": answer}]

    def _newest_that_fit(self, messages: Messages) -> tuple[Messages, Prepared]:
        """Leaves out as many of the oldest turns as it takes to make room for an answer."""
        room_wanted = min(self._speaker.most_tokens, self._speaker.context // 4)
        for first in range(0, len(messages) - 1, 2):
            with suppress(ContextError):
                prepared = self._speaker.prepare_chat(messages[first:])
                if prepared.request.max_tokens >= room_wanted:
                    return messages[first:], prepared
        return messages[-1:], self._speaker.prepare_chat(messages[-1:])


def _line_editor() -> Callable[[], str]:
    """A function that reads one message from the terminal. It raises EOFError for Ctrl-D."""
    with checks.importing("text", "chat"):
        from prompt_toolkit import PromptSession
        from prompt_toolkit.output import create_output
    # If the answers are sent to a file, what is typed still belongs on the screen.
    session = PromptSession[str](output=create_output(always_prefer_tty=True))
    return partial(session.prompt, "> ")


def _talk_on_terminal(speaker: Speaker) -> None:
    read_message = _line_editor()
    speaker.load()
    chat = _Chat(speaker, may_forget=True)
    terminal.note(_HELP)
    while True:
        try:
            chat.take(read_message())
        except EOFError:
            return
        except terminal.Terminated:
            raise
        except KeyboardInterrupt:
            terminal.note("That message is dropped: interrupted")
        except ValueError as error:
            terminal.note(f"That message is dropped: {error}")


def _talk_on_pipe(speaker: Speaker) -> None:
    """Nobody would see a message being dropped or forgotten, so either is an error."""
    speaker.load()
    chat = _Chat(speaker, may_forget=False)
    if isinstance(sys.stdin, io.TextIOWrapper):  # so that the lines before a wrong byte are answered
        sys.stdin.reconfigure(encoding="utf-8", errors="surrogateescape", newline=None)
    for line in sys.stdin:
        chat.take(line.removesuffix("\n"))


def run(args: Namespace) -> None:
    speaker = Speaker(args)
    if not speaker.has_template:
        advice = "give --chat-template, or use `intelgemm generate`"
        raise ValueError(f"{args.model} has no chat template: {advice}")
    if sys.stdin.isatty():
        _talk_on_terminal(speaker)
    else:
        _talk_on_pipe(speaker)
