"""Stream a model's answer to one text. What is piped in comes before the text."""

import os
import select
import stat
import sys
from argparse import ArgumentParser, Namespace

from intelgemm._base import typed_files
from intelgemm._cli import speaking, terminal
from intelgemm._text.prompts import Prepared

_DEFAULT_TEXT = "Explain in three sentences why the sky is blue."
_PIPE_SECONDS = 5
_MOST_BYTES_A_TOKEN = 256


def add_arguments(parser: ArgumentParser) -> None:
    speaking.add_arguments(parser)
    parser.add_argument("text", nargs="?", metavar="TEXT", help="or - for standard input alone")
    parser.add_argument("--raw", action="store_true", help="continue the text, with no chat template")


def _is_piped() -> bool:
    return stat.S_IFMT(os.fstat(0).st_mode) in (stat.S_IFIFO, stat.S_IFREG, stat.S_IFSOCK)


def _note_if_silent() -> None:
    """A parent process may hand down a pipe that nobody ever writes to."""
    readable, _, _ = select.select([0], [], [], _PIPE_SECONDS)
    if not readable:
        terminal.note("Waiting for standard input. To run without it, add < /dev/null.")


def _read_input(context: int) -> str:
    most = max(context * _MOST_BYTES_A_TOKEN, 1 << 20)
    data = sys.stdin.buffer.read(most + 1)
    if len(data) > most:
        raise ValueError(f"the model's context is {context} tokens, and standard input has far more")
    try:
        return typed_files.text_of(data, most)
    except ValueError as error:
        raise ValueError(f"standard input: {error}") from None


def _whole_text(argument: str | None, context: int) -> str:
    """What is piped in, and then the argument."""
    if argument == "-":
        return _read_input(context)
    piped = ""
    if _is_piped():
        _note_if_silent()
        piped = _read_input(context)
    if argument is not None:
        return f"{piped.rstrip()}\n\n{argument}" if piped.strip() else argument
    if piped:
        return piped
    terminal.note(f"> {_DEFAULT_TEXT}")
    return _DEFAULT_TEXT


def _prepare(args: Namespace, speaker: speaking.Speaker, text: str) -> Prepared:
    if speaker.has_template and not args.raw:
        return speaker.prepare_chat([{"role": "user", "content": text}])
    if args.system is not None:
        raise ValueError("--system needs a model with a chat template, and no --raw")
    if not args.raw:
        terminal.note("No chat template was found, so the text is continued.")
    return speaker.prepare_text(text)


def run(args: Namespace) -> None:
    speaker = speaking.Speaker(args)
    prepared = _prepare(args, speaker, _whole_text(args.text, speaker.context))
    speaker.load()
    speaker.answer(prepared)
