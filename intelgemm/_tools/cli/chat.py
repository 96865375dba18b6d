"""Talk with a model. Each line, or each pasted text, is a message."""

import atexit
import io
import locale
import signal
import sys
from argparse import Namespace
from contextlib import suppress

from intelgemm._text.requests import Request
from intelgemm._text.tokenizer import ContextError
from intelgemm._tools.cli import speaking, terminal
from intelgemm._tools.cli.speaking import add_arguments as add_arguments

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


def _fitted(speaker: speaking.Speaker, messages: Messages) -> tuple[Messages, Request]:
    """Without as many of the oldest turns as it takes to leave room for an answer."""
    for first in range(0, len(messages) - 1, 2):
        with suppress(ContextError):
            request = speaker.request(speaker.opening + messages[first:])
            if request.max_tokens >= min(speaker.most_tokens, speaker.context // 4):
                return messages[first:], request
    return messages[-1:], speaker.request(speaker.opening + messages[-1:])


def _turn(speaker: speaking.Speaker, messages: Messages, line: str) -> Messages:
    if line.strip() in ("/clear", "/help"):
        terminal.note(_HELP if "help" in line else "The chat starts anew.")
        return messages if "help" in line else []
    asked, request = _fitted(speaker, [*messages, {"role": "user", "content": line}])
    if len(asked) <= len(messages):
        terminal.note("The context is full, so the oldest messages are left out.")
    return [*asked, {"role": "assistant", "content": speaker.answer(request)}]


def run(args: Namespace) -> None:
    speaker, is_terminal = speaking.Speaker(args), sys.stdin.isatty()
    if not speaker.has_template:
        raise ValueError(f"{args.model} has no chat template; `intelgemm generate` continues a text with it")
    speaker.load()
    if isinstance(sys.stdin, io.TextIOWrapper):  # so that a wrong byte spoils only its own message
        sys.stdin.reconfigure(errors="surrogateescape", newline=None)
    if is_terminal:
        _start_editing()
        terminal.note(_HELP)
    messages = Messages()
    with suppress(EOFError):
        while True:
            try:
                if (line := input("> " * is_terminal).removeprefix("\ufeff")).strip():
                    messages = _turn(speaker, messages, line)
            except (KeyboardInterrupt, ValueError) as error:
                if not is_terminal or isinstance(error, terminal.Terminated):
                    raise
                terminal.note(f"\nThat message is dropped: {str(error) or 'interrupted'}")
