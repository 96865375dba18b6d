"""Talk with a model. Each line, or each pasted text, is a message."""

import atexit
import io
import locale
import signal
import sys
from argparse import Namespace
from contextlib import suppress

from intelgemm._cli import speaking, terminal
from intelgemm._cli.speaking import add_arguments as add_arguments
from intelgemm._engine.requests import ContextError
from intelgemm._text.prompts import Prepared

_HELP = "/clear starts anew, and /help says this again. Ctrl-C stops an answer, and Ctrl-D ends the chat."
Messages = list[dict[str, str]]


def _start_editing() -> None:
    """With readline, `input` edits lines. It can miss a signal as it starts to wait, so a timer wakes it."""
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 1, 1)
    atexit.register(signal.alarm, 0)
    with suppress(locale.Error):
        if sys.flags.utf8_mode:  # as under a locale that is not installed
            locale.setlocale(locale.LC_CTYPE, "C.UTF-8")
    with suppress(ImportError):
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")


def _fitted(speaker: speaking.Speaker, messages: Messages) -> tuple[Messages, Prepared]:
    """Without as many of the oldest turns as it takes to leave room for an answer."""
    for first in range(0, len(messages) - 1, 2):
        with suppress(ContextError):
            prepared = speaker.prepare(speaker.opening + messages[first:])
            if prepared.request.max_tokens >= min(speaker.most_tokens, speaker.context // 4):
                return messages[first:], prepared
    return messages[-1:], speaker.prepare(speaker.opening + messages[-1:])


def _turn(speaker: speaking.Speaker, messages: Messages, line: str, is_terminal: bool) -> Messages:
    """Only a person who sees it happen may lose the oldest messages. A pipe gets an error."""
    if line.strip() in ("/clear", "/help"):
        terminal.note(_HELP if "help" in line else "The chat starts anew.")
        return messages if "help" in line else []
    whole = [*messages, {"role": "user", "content": line}]
    asked, prepared = (
        _fitted(speaker, whole) if is_terminal else (whole, speaker.prepare(speaker.opening + whole))
    )
    if len(asked) < len(whole):
        terminal.note("The context is full, so the oldest messages are left out.")
    return [*asked, {"role": "assistant", "content": speaker.answer(prepared)}]


def run(args: Namespace) -> None:
    speaker, is_terminal = speaking.Speaker(args), sys.stdin.isatty()
    if not speaker.has_template:
        raise ValueError(
            f"{args.model} has no chat template: give --chat-template, or use `intelgemm generate`"
        )
    speaker.load()
    if isinstance(sys.stdin, io.TextIOWrapper):  # so that a wrong byte spoils only its own message
        sys.stdin.reconfigure(
            encoding=None if is_terminal else "utf-8", errors="surrogateescape", newline=None
        )
    if is_terminal:
        _start_editing()
        terminal.note(_HELP)
    messages = Messages()
    with suppress(EOFError):
        while True:
            try:
                if (line := input("> " * is_terminal).removeprefix("\ufeff")).strip():
                    messages = _turn(speaker, messages, line, is_terminal)
            except (KeyboardInterrupt, ValueError) as error:
                if not is_terminal or isinstance(error, terminal.Terminated):
                    raise
                terminal.note(f"\nThat message is dropped: {str(error) or 'interrupted'}")
