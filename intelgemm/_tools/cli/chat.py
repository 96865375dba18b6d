"""Talk with a model. Each line is a message; Ctrl-C stops an answer, and Ctrl-D ends the chat."""

import sys
from argparse import Namespace
from contextlib import suppress

from intelgemm._tools.cli import speaking
from intelgemm._tools.cli.speaking import add_arguments as add_arguments


def run(args: Namespace) -> None:
    speaker, is_terminal = speaking.Speaker(args), sys.stdin.isatty()
    if not speaker.has_template:
        raise ValueError(f"{args.model} has no chat template; `intelgemm generate` continues a text with it")
    speaker.load()
    if is_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401  (it gives `input` line editing)
        print("Ctrl-C stops an answer, and Ctrl-D ends the chat.", file=sys.stderr)
    messages = speaker.opening
    with suppress(EOFError):
        while True:
            if not (line := input("> " if is_terminal else "")).strip():
                continue
            asked = [*messages, {"role": "user", "content": line}]
            try:
                answer = speaker.answer(speaker.request(asked))
                messages = [*asked, {"role": "assistant", "content": answer}]
            except (KeyboardInterrupt, ValueError) as error:
                if not is_terminal:
                    raise
                print(f"That message is dropped: {str(error) or 'interrupted'}", file=sys.stderr)
