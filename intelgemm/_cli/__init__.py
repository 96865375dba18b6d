"""The `intelgemm` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import os
import signal
import sys
import threading
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

import intelgemm
from intelgemm._base.checks import printable
from intelgemm._cli import terminal

_NAMES = "generate", "chat", "serve", "score", "info", "bench", "plan", "tune", "roofline", "convert"
_COMMANDS = {name: import_module(f"{__name__}.{name}") for name in _NAMES}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)} (see --help)\n")


def _parse(words: list[str]) -> tuple[str, argparse.Namespace]:
    parser = _Parser(prog="intelgemm", description=intelgemm.__doc__)
    parser.add_argument("--version", action="version", version=intelgemm.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        # Abbreviations would become part of the interface, and break when a flag is added.
        own = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(own)
    name = next((word for word in words if word in _COMMANDS), "")
    if not name or "--" in words or "--version" in words:  # the intermixed parser would drop `--`
        return name, parser.parse_args(words)
    words.remove(name)
    return name, commands.choices[name].parse_intermixed_args(words)


def _terminate(*_: object) -> NoReturn:
    raise terminal.Terminated


def main(argv: Sequence[str] | None = None) -> int:
    for stream in ("stdin", "stdout", "stderr"):  # a parent may have closed one
        setattr(sys, stream, getattr(sys, stream) or open(os.devnull, "r+"))  # noqa: SIM115
    name, args = _parse(list(sys.argv[1:] if argv is None else argv))
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGHUP):  # so that partial files are removed
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, _terminate)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: terminal.note(f"Warning: {message}")
            _COMMANDS[name].run(args)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit complains
        return 141
    except (ValueError, OSError, MemoryError, ImportError) as error:
        terminal.note(f"intelgemm {name}: {error}")
        return 2
    except KeyboardInterrupt:
        terminal.note(f"intelgemm {name}: interrupted")
        return 130
    return 0
