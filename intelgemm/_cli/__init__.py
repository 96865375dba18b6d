"""The `intelgemm` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import os
import signal
import sys
import threading
import warnings
from collections.abc import Sequence
from typing import NoReturn

import intelgemm
from intelgemm._base.checks import printable
from intelgemm._cli import (
    bench,
    chat,
    convert,
    generate,
    info,
    plan,
    prepare,
    roofline,
    score,
    serve,
    terminal,
    tune,
)

_COMMANDS = {
    "generate": generate,
    "chat": chat,
    "serve": serve,
    "score": score,
    "info": info,
    "bench": bench,
    "plan": plan,
    "tune": tune,
    "roofline": roofline,
    "prepare": prepare,
    "convert": convert,
}
_MISTAKE = 2
_INTERRUPTED = 128 + signal.SIGINT  # as shells report it
_BROKEN_PIPE = 128 + signal.SIGPIPE


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_MISTAKE, f"{self.prog}: {printable(message)} (see --help)\n")


def _parse(words: list[str]) -> tuple[str, argparse.Namespace]:
    """The command's name and its arguments. Flags may stand anywhere, even before the name."""
    parser = _Parser(prog="intelgemm", description=intelgemm.__doc__)
    parser.add_argument("--version", action="version", version=intelgemm.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        # Abbreviations would become part of the interface, and break when a flag is added.
        about = module.__doc__
        command = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        module.add_arguments(command)
    name = next((word for word in words if word in _COMMANDS), "")
    if not name or "--" in words or "--version" in words:  # the intermixed parser would drop `--`
        return name, parser.parse_args(words)
    words.remove(name)
    return name, commands.choices[name].parse_intermixed_args(words)


def _terminate(*_: object) -> NoReturn:
    raise terminal.Terminated


def _unwind_when_terminated() -> None:
    """So that partial files are removed. A signal that the parent ignores stays ignored."""
    if threading.current_thread() is not threading.main_thread():
        return
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, _terminate)


def _replace_closed_streams() -> None:
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115


def main(argv: Sequence[str] | None = None) -> int:
    _replace_closed_streams()
    name, args = _parse(list(sys.argv[1:] if argv is None else argv))
    _unwind_when_terminated()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: terminal.note(f"Warning: {message}")
            _COMMANDS[name].run(args)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit complains
        return _BROKEN_PIPE
    except (ValueError, OSError, MemoryError, ImportError) as error:
        terminal.note(f"intelgemm {name}: {error}")
        return _MISTAKE
    except KeyboardInterrupt:
        terminal.note(f"intelgemm {name}: interrupted")
        return _INTERRUPTED
    return 0
