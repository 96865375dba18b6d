"""Stream a model's answer to one text."""

import sys
from argparse import ArgumentParser, Namespace

from intelgemm._tools.cli import speaking

_DEFAULT_TEXT = "Explain in three sentences why the sky is blue."


def add_arguments(parser: ArgumentParser) -> None:
    speaking.add_arguments(parser)
    parser.add_argument(
        "text", nargs="?", default=_DEFAULT_TEXT, metavar="TEXT", help="or - to read standard input"
    )
    parser.add_argument(
        "--raw", action="store_true", help="continue the text as it is, with no chat template"
    )


def run(args: Namespace) -> None:
    text = sys.stdin.read() if args.text == "-" else args.text
    speaker = speaking.Speaker(args)
    if speaker.has_template and not args.raw:
        request = speaker.request([*speaker.opening, {"role": "user", "content": text}])
    elif speaker.opening:
        raise ValueError("--system needs a model with a chat template, and no --raw")
    else:
        request = speaker.request(text)
    speaker.load()
    if text is _DEFAULT_TEXT:
        print(f"> {text}", file=sys.stderr)
    speaker.answer(request)
