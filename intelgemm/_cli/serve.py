"""Serve a model to OpenAI's and Anthropic's clients."""

import os
import socket
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path

from intelgemm._base import checks
from intelgemm._cli import speaking, terminal
from intelgemm._files.hub import Hub

_KEY_VARIABLE = "INTELGEMM_API_KEY"


def add_arguments(parser: ArgumentParser) -> None:
    speaking.add_model_arguments(parser)
    speaking.add_sampling_arguments(
        parser.add_argument_group("for requests that do not say"), most_tokens=None
    )
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="to listen on (default: %(default)s, this machine alone)")
    add("--port", type=int, default=8000, metavar="N", help="0 takes a free one (default: %(default)s)")
    keys = parser.add_mutually_exclusive_group()
    about = f"that clients must send; repeat it for several (default: ${_KEY_VARIABLE}, or none)"
    keys.add_argument("--api-key", action="append", metavar="KEY", help=about)
    about = "let anyone who can reach --host use the model"
    keys.add_argument("--no-api-key", action="store_true", help=about)
    about = "a further name of this server, or *"
    add("--allow-host", action="append", default=[], metavar="NAME", help=about)
    about = "a web site that may call it, or *"
    add("--allow-origin", action="append", default=[], metavar="URL", help=about)
    add("--name", help="of the model, for clients (default: a Hub id, or the last part of a path)")
    add("--cache-gb", type=float, metavar="X", help="for keys and values (default: half of the free memory)")
    add("--max-requests", type=int, default=256, metavar="N", help="that may run or wait (default: 256)")
    about = "that open answers get after SIGTERM (default: %(default)s)"
    add("--grace-seconds", type=float, default=25, metavar="S", help=about)


def _bound(host: str, port: int) -> socket.socket:
    """A socket that does not listen yet, since its address may need a key."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except OSError as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    return bound


def _keys(args: Namespace) -> tuple[str, ...]:
    if args.no_api_key:
        return ()
    from_environment = [os.environ[_KEY_VARIABLE]] if _KEY_VARIABLE in os.environ else []
    keys = args.api_key or from_environment
    if "" in keys:
        raise ValueError(f"the API key is empty; to have none, leave out --api-key and {_KEY_VARIABLE}")
    return tuple(keys)


def _names(args: Namespace, is_on_the_hub: bool) -> list[str]:
    """What clients may call the model. Replies show the first, which is never a path on this machine."""
    if args.name:
        return [args.name, args.name.rpartition("/")[2]]
    last_part = Path(os.path.abspath(args.model)).name
    return [args.model, last_part] if is_on_the_hub else [last_part, args.model]


def _cache_bytes(gigabytes: float | None) -> int | None:
    if gigabytes is None:
        return None
    return int(checks.real("--cache-gb", gigabytes, 1e-6, 1e6) * 1e9)


def _url(host: str, port: int) -> str:
    is_ipv6 = ":" in host
    return f"http://[{host}]:{port}/v1" if is_ipv6 else f"http://{host}:{port}/v1"


def run(args: Namespace) -> None:
    with checks.importing("serve", "serve"):
        from intelgemm._server.access import Access, is_loopback
        from intelgemm._server.app import App
        from intelgemm._server.listening import drain, listening
    keys = _keys(args)
    max_requests = checks.integer("--max-requests", args.max_requests, 1, 1 << 16)
    grace_seconds = checks.real("--grace-seconds", args.grace_seconds, 0, 1e6)
    cache_bytes = _cache_bytes(args.cache_gb)
    with _bound(args.host, checks.integer("--port", args.port, 0, 65535)) as bound:
        host, port = bound.getsockname()[:2]
        if not (is_loopback(host) or keys or args.no_api_key):
            advice = f"give --api-key or {_KEY_VARIABLE}, or --no-api-key to let anyone use the model"
            raise ValueError(f"other machines can reach {args.host}, so it needs an API key: {advice}")
        origins = tuple(origin.rstrip("/") for origin in args.allow_origin)
        access = Access(
            keys, hosts=(args.host, *args.allow_host), origins=origins, is_local=is_loopback(host)
        )
        app = App(access, max_requests)
        with listening(app, bound) as has_ended:
            model = speaking.OpenedModel(args)
            model.prompter.set_defaults(speaking.sampling_options(args))
            names = _names(args, isinstance(model.checkpoint.place, Hub))
            app.open(model.load(cache_bytes), names)
            with suppress(KeyboardInterrupt):  # Ctrl-C ends it at once, and so does a second signal
                try:
                    terminal.note(f"Serving {names[0]} at {_url(host, port)}")
                    has_ended.wait()
                    raise OSError("the server has failed")
                except terminal.Terminated:
                    drain(app, grace_seconds)
