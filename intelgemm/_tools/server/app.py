"""The routes, their limits, and the way of pieces from the scheduler's thread to a client."""

import asyncio
import json
import logging
import secrets
import socket
import time
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
import prometheus_client
import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from intelgemm._text.job import Job, Piece
from intelgemm._text.llm import LLM
from intelgemm._text.tokenizer import ContextError
from intelgemm._tools.server.metrics import Metrics
from intelgemm._tools.server.protocol import Exchange, HttpError, require_model

MAX_BODY_BYTES, _BODY_SECONDS = 8 << 20, 60
_EVENT_STREAM = b"text/event-stream; charset=utf-8"
_CLIENT_LEFT = 499
Events = asyncio.Queue[tuple[int, Piece | Exception]]


def _json(data: Any, status: int = 200) -> Response:
    headers = {503: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}.get(status)
    return Response(json.dumps(data), status, headers, "application/json")


def _as_http(error: Exception) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, HTTPException):
        return HttpError(error.status_code, error.detail)
    if isinstance(error, ClientDisconnect):
        return HttpError(_CLIENT_LEFT, "the client has left")
    if isinstance(error, RecursionError):
        return HttpError(400, "the request is nested too deeply")
    if isinstance(error, TypeError | ValueError):
        code = "context_length_exceeded" if isinstance(error, ContextError) else None
        return HttpError(400, f"{error!s:.500}", code=code)
    if isinstance(error, MemoryError):
        return HttpError(503, str(error) or "the server is out of memory")
    logging.getLogger("intelgemm").error("A request failed", exc_info=error)
    return HttpError(500, "the server failed; its log has the cause")


async def _refusal(request: Request, error: Exception) -> Response:
    own = _as_http(error)
    return _json(own.body, own.status)


async def _body_of(request: Request) -> bytearray:
    too_large = HttpError(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MB")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return body


async def _watch(receive: Receive, events: Events) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    events.put_nowait((0, ClientDisconnect()))


async def _pieces(events: Events, count: int) -> AsyncIterator[tuple[int, Piece]]:
    while count:
        index, piece = await events.get()
        if isinstance(piece, Exception):
            raise piece
        count -= piece.is_last
        yield index, piece


async def _stream(exchange: Exchange, jobs: list[Job], events: Events, send: Send) -> int:
    """Returns the status. The reply starts with the first token, so that an earlier error has its own."""

    async def event(data: Any) -> None:
        text = data if isinstance(data, str) else json.dumps(data)
        await send({"type": "http.response.body", "body": f"data: {text}\n\n".encode(), "more_body": True})

    status = 0
    try:
        async for index, piece in _pieces(events, len(jobs)):
            if not status:
                headers = [(b"content-type", _EVENT_STREAM), (b"cache-control", b"no-cache")]
                await send({"type": "http.response.start", "status": (status := 200), "headers": headers})
            await event(exchange.chunk(index, piece, jobs[index].answer))
        if exchange.streams_usage:
            await event(exchange.framed([], [job.answer for job in jobs]))
        await event("[DONE]")
    except Exception as error:
        if not status:
            raise
        own = _as_http(error)
        status = own.status
        await event(own.body)
    await send({"type": "http.response.body"})
    return status


class Service:
    """It is itself the ASGI application of the two routes for completions."""

    def __init__(self, llm: LLM, names: Sequence[str], key: str | None, max_requests: int) -> None:
        self._llm, self._names, self._key, self._max_requests = llm, names, key, max_requests
        self._metrics, self._started = Metrics(llm._scheduler), int(time.time())
        self._open = set[Events]()
        self._readers = ThreadPoolExecutor(4, "intelgemm reader")  # they render templates and tokenize

    def application(self) -> Starlette:
        routes = [Route(f"/v1/{kind}completions", self, methods=["POST"]) for kind in ("", "chat/")]
        routes += [Route(f"/v1/models{name}", self._models) for name in ("", "/{name:path}")]
        routes += [Route("/health", self._health), Route("/metrics", self._exposition)]
        return Starlette(routes=routes, exception_handlers={HTTPException: _refusal, HttpError: _refusal})

    def end_all(self) -> None:
        self._max_requests = 0
        for events in self._open:
            events.put_nowait((0, HttpError(503, "the server is shutting down")))

    def _require_key(self, request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        is_right = secrets.compare_digest(given.encode("latin-1"), (self._key or "").encode())
        if self._key and not (is_right and scheme.lower() == "bearer"):
            raise HttpError(401, "the API key is missing or wrong", code="invalid_api_key")

    async def _health(self, request: Request) -> Response:
        return _json({"status": "ok"})

    async def _exposition(self, request: Request) -> Response:
        self._require_key(request)
        text = prometheus_client.generate_latest(self._metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def _models(self, request: Request) -> Response:
        self._require_key(request)
        model = {"id": self._names[0], "object": "model", "created": self._started, "owned_by": "intelgemm"}
        require_model(name := request.path_params.get("name"), self._names)
        return _json(model if name else {"object": "list", "data": [model]})

    def _read(self, body: bytearray, is_chat: bool) -> Exchange:
        try:
            given = msgspec.json.decode(body)
        except (msgspec.MsgspecError, UnicodeError) as error:
            raise ValueError(f"the body is not valid JSON: {error}") from None
        return Exchange(given, is_chat, self._names, self._llm._requests)

    async def _answer(self, request: Request, events: Events, jobs: list[Job], send: Send) -> int:
        loop = asyncio.get_running_loop()
        try:
            body = await asyncio.wait_for(_body_of(request), _BODY_SECONDS)
        except asyncio.TimeoutError:
            raise HttpError(408, f"the body did not arrive within {_BODY_SECONDS} s") from None
        is_chat = "/chat/" in request.scope["path"]
        exchange = await loop.run_in_executor(self._readers, self._read, body, is_chat)

        def tell(index: int, piece: Piece | Exception) -> None:
            if exchange.streams or isinstance(piece, Exception) or piece.is_last:
                with suppress(RuntimeError):  # the loop has ended
                    loop.call_soon_threadsafe(events.put_nowait, (index, piece))

        jobs += (self._llm._job(each, partial(tell, index)) for index, each in enumerate(exchange.requests))
        self._llm._scheduler.submit(jobs)
        watcher = asyncio.create_task(_watch(request.receive, events))
        try:
            if exchange.streams:
                return await _stream(exchange, jobs, events, send)
            async for _ in _pieces(events, len(jobs)):
                pass
        finally:
            watcher.cancel()
        await _json(exchange.whole([job.answer for job in jobs]))(request.scope, request.receive, send)
        return 200

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, events, jobs = Request(scope, receive), Events(), list[Job]()
        try:
            self._require_key(request)
            if len(self._open) >= self._max_requests:
                raise HttpError(503, f"the server is full: it takes {self._max_requests} requests at a time")
            self._open.add(events)
            status = await self._answer(request, events, jobs, send)
        except Exception as error:
            reply = await _refusal(request, error)
            status = reply.status_code
            await reply(scope, receive, send)
        finally:
            self._open.discard(events)
            for job in jobs:
                job.is_cancelled = True
                self._metrics.count(job)
        self._metrics.replies.labels(status).inc()


def serve(service: Service, bound: socket.socket) -> None:
    """Until SIGTERM or Ctrl-C."""

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            service.end_all()
            await super().shutdown(sockets)

    app = service.application()
    config = uvicorn.Config(app, log_level="warning", lifespan="off", timeout_graceful_shutdown=3)
    with suppress(KeyboardInterrupt):  # uvicorn raises the signal again once it has ended
        Server(config).run([bound])
