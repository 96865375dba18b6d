"""The line that each request leaves on standard error. It never holds a request's text."""

import json
import logging
import os
import re
import sys
import threading
import time
from contextlib import suppress
from queue import Full, Queue

from starlette.requests import Request

from intelgemm._base.checks import printable
from intelgemm._engine.requests import Usage
from intelgemm._server.errors import HttpError

_MOST_WAITING_LINES = 4096
_SECONDS_TO_FLUSH = 1
# From here on a message may repeat what the request said.
_QUOTATION = re.compile(r"""(?<!\w)['"]|,? got |: |Invalid enum value|(?<=unknown field )`(?!\w+`)""")


class Entry:
    """What becomes of one request."""

    def __init__(self, request: Request) -> None:
        self.status = 0
        self.error: HttpError | None = None
        self.usages: list[Usage] = []
        self._request = request
        self._came_at = time.perf_counter()

    def _counts(self) -> dict[str, object]:
        """Tokens are summed over its answers, and the longest of their times counts."""
        tokens = {
            name: sum(getattr(usage, name) for usage in self.usages)
            for name in ("prompt_tokens", "cached_tokens", "answer_tokens")
        }
        times = {
            f"{phase}_ms": round(1e3 * max(getattr(usage, f"{phase}_seconds") for usage in self.usages))
            for phase in ("queue", "prompt", "answer")
        }
        return {**tokens, **times}

    def line(self) -> str:
        """Each value is JSON, so no request can start a line or command a terminal."""
        client = self._request.client
        fields: dict[str, object] = {
            "client": client.host[:64] if client else None,
            "request": f"{self._request.method} {self._request.scope['path']}"[:120],
            "status": self.error.status if self.error else self.status,
            "ms": round(1e3 * (time.perf_counter() - self._came_at)),
        }
        if self.usages:
            fields |= self._counts()
        if self.error:
            fields["error"] = _QUOTATION.split(str(self.error), maxsplit=1)[0].strip()[:200]
        if self.error and (self.error.param or "").isidentifier():
            fields["field"] = self.error.param
        pairs = " ".join(f"{name}={json.dumps(value)}" for name, value in fields.items())
        return f"{time.strftime('%Y-%m-%dT%H:%M:%SZ', time.gmtime())} {pairs}"


class Log(logging.Handler):
    """Writes on a thread of its own, so that a reader who stalls holds up no answer, and no exit.

    The logging module's own handlers would wait for that reader as the process ends.
    """

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._lines = Queue[str | None](_MOST_WAITING_LINES)
        self._dropped = 0
        self._thread = threading.Thread(target=self._write_all, name="intelgemm log", daemon=True)
        self._thread.start()

    def add(self, line: str) -> None:
        try:
            self._lines.put_nowait(f"{line} dropped_lines={self._dropped}" if self._dropped else line)
            self._dropped = 0
        except Full:
            self._dropped += 1

    def emit(self, record: logging.LogRecord) -> None:
        self.add(printable(self.format(record)))

    def finish(self) -> None:
        with suppress(Full):
            self._lines.put_nowait(None)
        self._thread.join(_SECONDS_TO_FLUSH)

    def _write_all(self) -> None:
        for line in iter(self._lines.get, None):
            with suppress(OSError):
                os.write(sys.stderr.fileno(), f"{line}\n".encode(errors="backslashreplace"))
