"""Runs the app on a thread of its own, so that the main thread can load the model, and then take signals."""

import logging
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from intelgemm._server.app import App

_BACKLOG = 2048
_SECONDS_FOR_LAST_WORDS = 3  # for the errors that end open requests
_POLL_SECONDS = 0.05


@contextmanager
def listening(app: App, bound: socket.socket) -> Iterator[threading.Event]:
    """Gives an event that is set if the server ends by itself. At the end, open requests get an error."""
    config = uvicorn.Config(
        app,
        log_config=None,
        log_level="warning",
        lifespan="off",
        ws="none",
        backlog=_BACKLOG,
        timeout_graceful_shutdown=_SECONDS_FOR_LAST_WORDS,
    )
    server = uvicorn.Server(config)
    has_ended = threading.Event()

    def run() -> None:
        try:
            server.run([bound])
        finally:
            has_ended.set()

    logging.root.addHandler(app.log)
    bound.listen(_BACKLOG)
    threading.Thread(target=run, name="intelgemm server", daemon=True).start()
    try:
        yield has_ended
    finally:
        app.close()
        app.end_all()
        server.should_exit = True
        has_ended.wait(_SECONDS_FOR_LAST_WORDS + 1)
        logging.root.removeHandler(app.log)
        app.log.finish()


def drain(app: App, seconds: float) -> None:
    """Refuses new requests, and waits up to so long for the open ones to end."""
    app.close()
    deadline = time.monotonic() + seconds
    while app.open_requests and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
