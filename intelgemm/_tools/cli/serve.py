"""Serve a model to OpenAI's clients."""

import os
import socket
from argparse import ArgumentParser, Namespace
from pathlib import Path

from intelgemm._base import checks
from intelgemm._layers.team import Team
from intelgemm._text.llm import LLM
from intelgemm._tools.cli import speaking, terminal

_KEY_VARIABLE = "INTELGEMM_API_KEY"


def add_arguments(parser: ArgumentParser) -> None:
    speaking.add_model_arguments(parser)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="to listen on (default: %(default)s, this machine alone)")
    add("--port", type=int, default=8000, metavar="N", help="0 takes a free one (default: %(default)s)")
    add("--api-key", metavar="KEY", help=f"that clients must send (default: ${_KEY_VARIABLE}, or none)")
    add("--name", help="of the model, for clients (default: MODEL)")
    add("--cache-gb", type=float, metavar="X", help="for keys and values (default: half of the free memory)")
    add("--max-requests", type=int, default=256, metavar="N", help="that may run or wait (default: 256)")


def _bound(host: str, port: int) -> socket.socket:
    """It does not listen yet, so a client is refused until the model has loaded."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except OSError as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    return bound


def run(args: Namespace) -> None:
    with checks.importing("serve", "serve"):
        from intelgemm._tools.server.app import Service, serve
    key = os.environ.get(_KEY_VARIABLE) if args.api_key is None else args.api_key
    if key == "":
        raise ValueError(f"the API key is empty; to have none, leave out --api-key and {_KEY_VARIABLE}")
    most = checks.integer("--max-requests", args.max_requests, 1, 1 << 16)
    size = None if args.cache_gb is None else int(checks.real("--cache-gb", args.cache_gb, 1e-6, 1e6) * 1e9)
    with _bound(args.host, checks.integer("--port", args.port, 0, 65535)) as bound:
        loading = {name: getattr(args, name) for name in ("activations", "bits", "group_size", "revision")}
        llm = LLM(args.model, team=Team(args.threads), progress=True, cache_bytes=size, **loading)
        names = [args.name] if args.name else [args.model, Path(args.model).name]
        host, port = bound.getsockname()[:2]
        if not key and not host.startswith(("127.", "::1")):
            terminal.note("Anyone who can reach this machine can use the model, since it has no API key.")
        bound.listen(2048)
        terminal.note(f"Serving {names[0]} at http://{f'[{host}]' if ':' in host else host}:{port}/v1")
        serve(Service(llm, names, key, most), bound)
