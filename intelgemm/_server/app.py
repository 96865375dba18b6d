"""The routes, and who gets a place."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import msgspec
import prometheus_client
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from intelgemm._server import anthropic, tokens
from intelgemm._server.access import Access
from intelgemm._server.connection import Connection, Ledger
from intelgemm._server.dialect import Dialect, Query, Served
from intelgemm._server.errors import HttpError, as_http
from intelgemm._server.log import Entry, Log
from intelgemm._server.metrics import Metrics
from intelgemm._server.openai import chat, exchange, responses, text
from intelgemm._text.service import Service

_DIALECTS: dict[str, Dialect] = {
    "/v1/chat/completions": chat.ChatCompletion,
    "/v1/completions": text.TextCompletion,
    "/v1/responses": responses.Response,
    "/v1/messages": anthropic.Message,
}
_QUERIES: dict[str, Query] = {
    "/v1/messages/count_tokens": anthropic.count_tokens,
    "/tokenize": tokens.tokenize,
    "/detokenize": tokens.detokenize,
}
_PATHS = ", ".join([*_DIALECTS, *_QUERIES, "/tokenizer_info", "/v1/models", "/health", "/metrics"])
_PREPARERS = 4  # threads that render templates, tokenize and compile schemas

_Result = TypeVar("_Result")
_Work = Callable[[Connection, bytes, bytes], Awaitable[None]]  # takes the body and the client's identity


def _entry_of(request: Request) -> Entry:
    entry: Entry = request.scope["intelgemm.entry"]
    return entry


def _refusal(request: Request, error: Exception) -> Response:
    refusal = as_http(error)
    _entry_of(request).error = refusal
    is_anthropics = "/v1/messages" in request.scope["path"] or "anthropic-version" in request.headers
    body = anthropic.error_body(refusal) if is_anthropics else exchange.error_body(refusal)
    return Response(body, refusal.status, refusal.headers, "application/json")


async def _handle(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException) and error.status_code == 404:
        error = HttpError(404, f"this path is not served, and nor are embeddings. The paths are: {_PATHS}")
    return _refusal(request, error)


@dataclass
class _Post:
    """The ASGI application of a path that takes a body."""

    app: "App"
    work: _Work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.app.take(self.work, Request(scope, receive), send)


class _Model(NamedTuple):
    service: Service
    served: Served


class App:
    """It answers with 503 until it is opened, and again once it is closed."""

    def __init__(self, access: Access, max_requests: int) -> None:
        self.log = Log()
        self._loaded: _Model | None = None
        self._is_closed = False
        self._access = access
        self._max_requests = max_requests
        self._ledger = Ledger()
        self._metrics = Metrics()
        self._started = int(time.time())
        self._preparers = ThreadPoolExecutor(_PREPARERS, "intelgemm preparer")
        works: dict[str, _Work] = {path: partial(self._answer, each) for path, each in _DIALECTS.items()}
        works |= {path: partial(self._query, each) for path, each in _QUERIES.items()}
        routes = [Route(path, _Post(self, work), methods=["POST"]) for path, work in works.items()]
        routes += [Route("/v1/models", self._models), Route("/v1/models/{name:path}", self._models)]
        routes += [Route("/health", self._health), Route("/metrics", self._exposition)]
        routes += [Route("/tokenizer_info", self._tokenizer_info)]
        handlers = {HTTPException: _handle, HttpError: _handle}
        self._routes: ASGIApp = Starlette(routes=routes, exception_handlers=handlers)
        if access.origins:
            self._routes = CORSMiddleware(
                self._routes, access.origins, allow_methods=["*"], allow_headers=["*"]
            )

    def open(self, service: Service, names: list[str]) -> None:
        context = min(service.prompter.context, service.worker.engine.most_tokens)
        self._metrics.watch(service.worker)
        self._loaded = _Model(service, Served(service.prompter, names, context))

    def close(self) -> None:
        """Open requests go on."""
        self._is_closed = True

    @property
    def open_requests(self) -> int:
        return len(self._ledger.connections())

    def end_all(self) -> None:
        for connection in self._ledger.connections():
            connection.abort(HttpError(503, "the server is shutting down"))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        entry = Entry(request)
        scope["intelgemm.entry"] = entry

        async def send_noted(message: Message) -> None:
            entry.status = message.get("status", entry.status)
            await send(message)

        try:
            self._access.require_own_site(request.headers)
            await self._routes(scope, receive, send_noted)
        except HttpError as error:
            await _refusal(request, error)(scope, receive, send)
        finally:
            self.log.add(entry.line())

    @property
    def _model(self) -> _Model:
        if not self._loaded:
            raise HttpError(503, "the model is loading")
        return self._loaded

    def _require_open(self) -> _Model:
        if self._is_closed:
            raise HttpError(503, "the server is shutting down")
        return self._model

    async def _health(self, request: Request) -> Response:
        self._require_open()
        return JSONResponse({"status": "ok"})

    async def _exposition(self, request: Request) -> Response:
        self._access.identity(request.headers)
        data = prometheus_client.generate_latest(self._metrics.registry)
        return Response(data, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def _tokenizer_info(self, request: Request) -> Response:
        """lm-eval asks for it before it uses /tokenize."""
        self._access.identity(request.headers)
        prompter = self._model.served.prompter
        return JSONResponse(prompter.tokenizer.by_role | {"chat_template": prompter.template})

    async def _models(self, request: Request) -> Response:
        """Each entry has OpenAI's fields, vLLM's for the context, and Anthropic's."""
        self._access.identity(request.headers)
        name = request.path_params.get("name")
        served = self._model.served
        served.require_model(name)
        model = {
            "id": served.names[0],
            "object": "model",
            "created": self._started,
            "owned_by": "intelgemm",
            "max_model_len": served.context,
            "type": "model",
            "display_name": served.names[0],
            "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._started)),
            "lifecycle": "active",
            "max_input_tokens": served.context,
        }
        return JSONResponse(model if name else {"object": "list", "data": [model], "has_more": False})

    async def take(self, work: _Work, request: Request, send: Send) -> None:
        connection = Connection(request, send, self._ledger)
        entry = _entry_of(request)
        try:
            identity = self._access.identity(request.headers)
            self._require_open()
            if self.open_requests >= self._max_requests:
                raise HttpError(503, f"the server is full: it takes {self._max_requests} requests at a time")
            self._ledger.open(connection)
            await work(connection, await connection.body(), identity)
        except Exception as error:
            refusal = _refusal(request, error)
            if not connection.has_begun_to_reply:
                await refusal(request.scope, request.receive, send)
        finally:
            connection.cancel_jobs()
            self._ledger.close(connection)
        entry.usages = [job.usage() for job in connection.jobs]
        for usage in entry.usages:
            self._metrics.count(usage)
        self._metrics.replies.labels(entry.error.status if entry.error else entry.status).inc()

    async def _on_a_preparer(self, function: Callable[[], _Result]) -> _Result:
        return await asyncio.get_running_loop().run_in_executor(self._preparers, function)

    async def _query(self, query: Query, connection: Connection, body: bytes, identity: bytes) -> None:
        reply = await self._on_a_preparer(lambda: msgspec.json.encode(query(body, self._model.served)))
        await connection.reply_with(reply)

    async def _answer(self, dialect: Dialect, connection: Connection, body: bytes, identity: bytes) -> None:
        service, served = self._model
        asked = await self._on_a_preparer(partial(dialect, body, served, identity))
        connection.hold_prompts(asked)
        listeners = [self._metrics.timing(partial(connection.tell, at)) for at in range(len(asked.answers))]
        connection.jobs = service.start(list(zip(asked.answers, listeners, strict=True)))
        await connection.reply(asked)
