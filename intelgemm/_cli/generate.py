"""Stream a model's answer to one text. What is piped in comes before the text."""

import os
import select
import stat
import sys
from argparse import ArgumentParser, Namespace

from intelgemm._base import typed_files
from intelgemm._cli import speaking, terminal

_DEFAULT_TEXT = "Explain in three sentences why the sky is blue."
_PIPE_SECONDS, _BYTES_A_TOKEN = 5, 256


def add_arguments(parser: ArgumentParser) -> None:
    speaking.add_arguments(parser)
    parser.add_argument("text", nargs="?", metavar="TEXT", help="or - for standard input alone")
    parser.add_argument("--raw", action="store_true", help="continue the text, with no chat template")


def _is_piped() -> bool:
    if stat.S_IFMT(os.fstat(0).st_mode) not in (stat.S_IFIFO, stat.S_IFREG, stat.S_IFSOCK):
        return False
    is_silent = not select.select([0], [], [], _PIPE_SECONDS)[0]
    if is_silent:  # a parent process may hand down a pipe that nobody ever writes to
        terminal.note("Waiting for standard input. To run without it, add < /dev/null.")
    return True


def _read_input(context: int) -> str:
    most = max(context * _BYTES_A_TOKEN, 1 << 20)
    if len(data := sys.stdin.buffer.read(most + 1)) > most:
        raise ValueError(f"the model's context is {context} tokens, and standard input has far more")
    try:
        return typed_files.text_of(data, most)
    except ValueError as error:
        raise ValueError(f"standard input: {error}") from None


def run(args: Namespace) -> None:
    speaker = speaking.Speaker(args)
    piped = _read_input(speaker.context) if args.text == "-" or _is_piped() else ""
    text = piped if args.text in ("-", None) else f"{piped.rstrip()}\n\n" * bool(piped.strip()) + args.text
    if not text and args.text is None:
        terminal.note(f"> {(text := _DEFAULT_TEXT)}")
    if speaker.has_template and not args.raw:
        prepared = speaker.prepare([*speaker.opening, {"role": "user", "content": text}])
    elif speaker.opening:
        raise ValueError("--system needs a model with a chat template, and no --raw")
    else:
        if not args.raw:
            terminal.note("No chat template was found, so the text is continued.")
        prepared = speaker.prepare(text)
    speaker.load()
    speaker.answer(prepared)
