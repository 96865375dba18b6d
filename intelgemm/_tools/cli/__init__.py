"""The `intelgemm` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import os
import signal
import sys
import threading
from collections.abc import Sequence
from typing import NoReturn

import intelgemm
from intelgemm._tools.cli import bench, chat, convert, generate, info, plan, roofline, score, serve, tune

_MODULES = generate, chat, serve, score, info, bench, plan, tune, roofline, convert
_COMMANDS = {module.__name__.rpartition(".")[2]: module for module in _MODULES}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="intelgemm", description=intelgemm.__doc__)
    parser.add_argument("--version", action="version", version=intelgemm.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        # Abbreviations would become part of the interface, and break when a flag is added.
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        )
    args = parser.parse_args(argv)
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGHUP):  # so that partial files are removed
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, signal.default_int_handler)
    try:
        _COMMANDS[args.command].run(args)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit complains
        return 141
    except (ValueError, OSError, MemoryError, ImportError) as error:
        print(f"intelgemm {args.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"intelgemm {args.command}: interrupted", file=sys.stderr)
        return 130
    return 0
