"""One request for completions, from its body to the end of its reply, within limits of time and memory."""

import asyncio
import threading
from collections.abc import Awaitable
from contextlib import suppress

from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Send

from intelgemm._engine.job import Job
from intelgemm._server.dialect import Exchange
from intelgemm._server.errors import CLIENT_LEFT, HttpError, as_http
from intelgemm._text.replies import Piece

MAX_BODY_BYTES = 8 << 20
MAX_HELD_BYTES = 1 << 30
BODY_SECONDS = 60
SENDING_SECONDS = 60  # that a client may keep its reply waiting, in all
KEEP_ALIVE_SECONDS = 5  # a stream is never silent for twice as long
_WATCH_SECONDS = 1
_PART_BYTES = 1 << 16
_PIECES_AT_ONCE = 64  # before other requests get their turn
# What Python takes for each.
_BYTES_A_PROMPT_TOKEN = 40
_BYTES_A_PIECE = 300
_BYTES_A_LOGPROB = 160
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would collect the events
]


class Ledger:
    """Counts what all requests hold outside the caches: bodies, prompts, grammars and unsent replies."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._limit = MAX_HELD_BYTES
        self._held: dict[Connection, int] = {}
        self._ended: set[Connection] = set()  # which free what they hold within a second
        self._lock = threading.Lock()

    def open(self, connection: "Connection") -> None:
        with self._lock:
            self._held[connection] = 0

    def connections(self) -> list["Connection"]:
        with self._lock:
            return list(self._held)

    def add(self, connection: "Connection", size: int) -> None:
        """Counts more bytes for it, or fewer. Past the limit, the request that holds the most is ended."""
        with self._lock:
            if connection not in self._held or connection in self._ended:
                return
            self._held[connection] += size
            self.nbytes += size
            if self.nbytes <= self._limit:
                return
            largest = max(self._held, key=self._held.__getitem__)
            self.nbytes -= self._held[largest]
            self._held[largest] = 0
            self._ended.add(largest)
        largest.abort(HttpError(503, f"prompts and unsent replies may take {self._limit >> 20} MB in all"))

    def close(self, connection: "Connection") -> None:
        with self._lock:
            self.nbytes -= self._held.pop(connection, 0)
            self._ended.discard(connection)


def _queued_bytes(piece: Piece) -> int:
    logprobs = sum(1 + len(each.top) for each in (piece.logprob, *piece.prompt_logprobs) if each)
    return _BYTES_A_PIECE + logprobs * _BYTES_A_LOGPROB


class Connection:
    def __init__(self, request: Request, send: Send, ledger: Ledger) -> None:
        self.jobs: list[Job] = []
        self.has_begun_to_reply = False
        self._request = request
        self._send = send
        self._ledger = ledger
        self._loop = asyncio.get_running_loop()
        self._pieces = asyncio.Queue[tuple[int, Piece] | None]()  # None stands for `_error`
        self._error: Exception | None = None
        self._is_sending = False
        self._writes = 0

    def abort(self, error: Exception) -> None:
        """Ends the request with this error. Any thread may call it."""
        if self._error is None:
            self._error = error
            self.cancel_jobs()
            self._put(None)

    def cancel_jobs(self) -> None:
        for job in self.jobs:
            job.cancel()

    def require_not_aborted(self) -> None:
        if self._error:
            raise self._error

    def tell(self, index: int, piece: Piece | Exception) -> None:
        """Queues a piece of an answer, on the engine's thread."""
        if isinstance(piece, Exception):
            self.abort(piece)
        else:
            self._ledger.add(self, _queued_bytes(piece))
            self._put((index, piece))

    def _put(self, item: tuple[int, Piece] | None) -> None:
        with suppress(RuntimeError):  # the loop has ended
            self._loop.call_soon_threadsafe(self._pieces.put_nowait, item)

    async def body(self) -> bytes:
        try:
            return await asyncio.wait_for(self._read_body(), BODY_SECONDS)
        except asyncio.TimeoutError:
            raise HttpError(408, f"the body did not arrive within {BODY_SECONDS} s") from None

    async def _read_body(self) -> bytes:
        too_large = HttpError(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MB")
        if int(self._request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise too_large
        body = bytearray()
        async for part in self._request.stream():
            body += part
            self._ledger.add(self, len(part))
            self.require_not_aborted()
            if len(body) > MAX_BODY_BYTES:
                raise too_large
        return bytes(body)

    def hold_prompts(self, exchange: Exchange) -> None:
        """Counts its prompts and grammars. The answers to one prompt share those."""
        one_for_each_prompt = {id(each.request.prompt): each for each in exchange.answers}
        for answer in one_for_each_prompt.values():
            grammar_bytes = answer.constraint.nbytes if answer.constraint else 0
            self._ledger.add(self, _BYTES_A_PROMPT_TOKEN * len(answer.request.prompt) + grammar_bytes)
        self.require_not_aborted()

    async def reply(self, exchange: Exchange) -> None:
        """Sends the reply. Raises any error that ends it, even if the stream has told the client."""
        await self._while_it_listens(self._stream(exchange) if exchange.streams else self._whole(exchange))

    async def reply_with(self, data: bytes) -> None:
        await self._while_it_listens(self._send_json(data))

    async def _while_it_listens(self, sending: Awaitable[None]) -> None:
        replying = asyncio.ensure_future(sending)
        watchers = [asyncio.ensure_future(each) for each in (self._until_it_leaves(), self._until_too_slow())]
        try:
            await asyncio.wait([replying, *watchers], return_when=asyncio.FIRST_COMPLETED)
            if not replying.done():
                raise HttpError(CLIENT_LEFT, "the client has left, or stopped reading")
            replying.result()
        finally:
            for task in (replying, *watchers):
                task.cancel()

    async def _until_it_leaves(self) -> None:
        with suppress(ClientDisconnect):
            while (await self._request.receive())["type"] != "http.disconnect":
                pass

    async def _until_too_slow(self) -> None:
        """Ends when the client has kept its reply waiting too long, or keeps an error waiting.

        A send gives way to this task only while it waits for the client, so `_is_sending` shows that.
        """
        waited = 0
        while waited < SENDING_SECONDS and not (self._error and self._is_sending):
            await asyncio.sleep(_WATCH_SECONDS)
            if self._is_sending:
                waited += _WATCH_SECONDS

    async def _next_piece(self) -> tuple[int, Piece]:
        if self._pieces.qsize() % _PIECES_AT_ONCE == _PIECES_AT_ONCE - 1:
            await asyncio.sleep(0)
        item = await self._pieces.get()
        if item is None:
            assert self._error
            raise self._error
        index, piece = item
        self._ledger.add(self, -_queued_bytes(piece))
        return index, piece

    async def _send_watched(self, message: Message) -> None:
        self._is_sending = True
        await self._send(message)
        self._is_sending = False

    async def _begin(self, headers: list[tuple[bytes, bytes]]) -> None:
        self.has_begun_to_reply = True
        await self._send_watched({"type": "http.response.start", "status": 200, "headers": headers})

    async def _write(self, data: bytes, is_last: bool = False) -> None:
        if not (data or is_last):
            return
        self._writes += 1
        await self._send_watched({"type": "http.response.body", "body": data, "more_body": not is_last})

    async def _keep_alive(self, event: bytes) -> None:
        """A proxy gives up on a silent server, and a long prompt takes minutes."""
        while True:
            writes = self._writes
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if writes == self._writes and not self._is_sending:
                await self._write(event)

    async def _stream(self, exchange: Exchange) -> None:
        await self._begin(_STREAM_HEADERS)
        await self._write(exchange.first_events())
        keeping_alive = asyncio.ensure_future(self._keep_alive(exchange.keep_alive))
        try:
            await self._write_events(exchange)
        except Exception as error:
            refusal = as_http(error)
            await self._write(exchange.error_event(refusal), is_last=True)
            raise refusal from None
        finally:
            keeping_alive.cancel()

    async def _write_events(self, exchange: Exchange) -> None:
        unfinished = len(exchange.answers)
        while unfinished:
            index, piece = await self._next_piece()
            if piece.ending:
                unfinished -= 1
            await self._write(exchange.event(index, piece))
        await self._write(exchange.last_events(), is_last=True)

    async def _whole(self, exchange: Exchange) -> None:
        unfinished = len(exchange.answers)
        while unfinished:
            index, piece = await self._next_piece()
            if piece.ending:
                unfinished -= 1
            self._ledger.add(self, 2 * exchange.keep(index, piece))  # it is copied once, at the end
        await self._send_json(exchange.whole())

    async def _send_json(self, data: bytes) -> None:
        await self._begin([(b"content-type", b"application/json"), (b"content-length", b"%d" % len(data))])
        for start in range(0, len(data), _PART_BYTES):
            await self._write(data[start : start + _PART_BYTES], is_last=start + _PART_BYTES >= len(data))
