"""The routes, and who gets a place."""

import asyncio
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import prometheus_client
import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from intelgemm._server.access import Access
from intelgemm._server.connection import Connection, Ledger
from intelgemm._server.dialect import Dialect, Served
from intelgemm._server.errors import HttpError, as_http
from intelgemm._server.metrics import Metrics
from intelgemm._server.openai.chat import ChatCompletion
from intelgemm._server.openai.exchange import error_body
from intelgemm._server.openai.text import TextCompletion
from intelgemm._text.service import Service

_DIALECTS: dict[str, Dialect] = {"/v1/chat/completions": ChatCompletion, "/v1/completions": TextCompletion}
_PREPARERS = 4  # threads that render templates, tokenize and compile schemas


def _refusal(error: Exception) -> Response:
    refusal = as_http(error)
    return Response(error_body(refusal), refusal.status, refusal.headers, "application/json")


async def _handle(request: Request, error: Exception) -> Response:
    return _refusal(error)


@dataclass
class _Completions:
    """The ASGI application of one dialect's path."""

    app: "App"
    dialect: Dialect

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.app.complete(self.dialect, Request(scope, receive), send)


class App:
    def __init__(self, service: Service, names: list[str], access: Access, max_requests: int) -> None:
        self._service = service
        self._served = Served(service.prompter, names)
        self._access = access
        self._max_requests = max_requests
        self._ledger = Ledger()
        self._metrics = Metrics(service.worker)
        self._started = int(time.time())
        self._preparers = ThreadPoolExecutor(_PREPARERS, "intelgemm preparer")
        routes = [Route(path, _Completions(self, each), methods=["POST"]) for path, each in _DIALECTS.items()]
        routes += [Route("/v1/models", self._models), Route("/v1/models/{name:path}", self._models)]
        routes += [Route("/health", self._health), Route("/metrics", self._exposition)]
        handlers = {HTTPException: _handle, HttpError: _handle}
        self._routes: ASGIApp = Starlette(routes=routes, exception_handlers=handlers)
        if access.origins:
            self._routes = CORSMiddleware(
                self._routes, access.origins, allow_methods=["*"], allow_headers=["*"]
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._access.require_own_site(Headers(scope=scope))
        except HttpError as error:
            await _refusal(error)(scope, receive, send)
        else:
            await self._routes(scope, receive, send)

    def end_all(self) -> None:
        self._max_requests = 0
        for connection in self._ledger.connections():
            connection.abort(HttpError(503, "the server is shutting down"))

    async def _health(self, request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def _exposition(self, request: Request) -> Response:
        self._access.identity(request.headers)
        text = prometheus_client.generate_latest(self._metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def _models(self, request: Request) -> Response:
        self._access.identity(request.headers)
        name = request.path_params.get("name")
        self._served.require_model(name)
        model = {
            "id": self._served.names[0],
            "object": "model",
            "created": self._started,
            "owned_by": "intelgemm",
        }
        return JSONResponse(model if name else {"object": "list", "data": [model]})

    async def complete(self, dialect: Dialect, request: Request, send: Send) -> None:
        connection = Connection(request, send, self._ledger)
        try:
            status = await self._answer(dialect, request, connection)
        except Exception as error:
            refusal = _refusal(error)
            status = refusal.status_code
            if not connection.has_begun_to_reply:
                await refusal(request.scope, request.receive, send)
        finally:
            connection.cancel_jobs()
            self._ledger.close(connection)
        for job in connection.jobs:
            self._metrics.count(job.usage())
        self._metrics.replies.labels(status).inc()

    async def _answer(self, dialect: Dialect, request: Request, connection: Connection) -> int:
        identity = self._access.identity(request.headers)
        if len(self._ledger.connections()) >= self._max_requests:
            raise HttpError(503, f"the server is full: it takes {self._max_requests} requests at a time")
        self._ledger.open(connection)
        body = await connection.body()
        prepare = partial(dialect, body, self._served, identity)
        exchange = await asyncio.get_running_loop().run_in_executor(self._preparers, prepare)
        connection.hold_prompts(exchange)
        listeners = [partial(connection.tell, index) for index in range(len(exchange.answers))]
        connection.jobs = self._service.start(list(zip(exchange.answers, listeners, strict=True)))
        return await connection.reply(exchange)


def serve(app: App, listening: socket.socket) -> None:
    """Serves until SIGTERM or Ctrl-C."""

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            app.end_all()
            await super().shutdown(sockets)

    config = uvicorn.Config(app, log_level="warning", lifespan="off", ws="none", timeout_graceful_shutdown=3)
    with suppress(KeyboardInterrupt):  # uvicorn raises the signal again once it has ended
        Server(config).run([listening])
