"""What a client is told when its request fails."""

import logging
from collections.abc import Mapping

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from intelgemm._engine.requests import ContextError

CLIENT_LEFT = 499
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class HttpError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message.encode(errors="backslashreplace").decode())
        self.status = status
        self.param = param
        self.code = code
        self.headers = headers or _HEADERS.get(status)


def as_http(error: Exception) -> HttpError:
    """Only the errors that a request can cause show their text. Others may name this machine's files."""
    if isinstance(error, HttpError):
        return error
    if isinstance(error, HTTPException):
        return HttpError(error.status_code, error.detail, headers=error.headers)
    if isinstance(error, ClientDisconnect):
        return HttpError(CLIENT_LEFT, "the client has left")
    if isinstance(error, RecursionError):
        return HttpError(400, "the request is nested too deeply")
    if isinstance(error, TypeError | ValueError):
        code = "context_length_exceeded" if isinstance(error, ContextError) else None
        return HttpError(400, f"{error!s:.500}", code=code)
    if isinstance(error, MemoryError):
        return HttpError(503, "the server is out of memory")
    logging.getLogger("intelgemm").error("A request failed", exc_info=error)
    return HttpError(500, "the server failed; its log has the cause")
