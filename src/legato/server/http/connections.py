"""Bounds how many connections there are, and how long one may keep the server waiting."""

import asyncio
import resource
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from legato.server.http.errors import ErrorBody, HttpError
from legato.server.http.limits import MAX_CONNECTIONS, READ_SECONDS, SEND_SECONDS

_SPARE_DESCRIPTORS = 256  # for files, and for connections that are about to be refused
# Read at a time. Only a body of a declared length is sure to parse quickly, and not in one-byte chunks.
_FEW_BYTES, _MANY_BYTES = 4 * 2**10, 256 * 2**10


def http_protocol(error_body: ErrorBody) -> Callable[..., asyncio.Protocol]:
    """For uvicorn's `http`. It raises the process's limit on descriptors, as far as it may."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        soft = hard
    return partial(
        Connection, min(MAX_CONNECTIONS, max(soft - _SPARE_DESCRIPTORS, soft // 2)), {}, error_body
    )


class Connection(H11Protocol, asyncio.BufferedProtocol):
    """uvicorn times only the gap between two requests. Of its parsers, h11 is the one that bounds headers."""

    def __init__(
        self, most: int, idle: dict["Connection", None], error_body: ErrorBody, **arguments: Any
    ) -> None:
        super().__init__(**arguments)
        self._most = most
        self._error_body = error_body
        self._idle = idle  # the server's connections that have yet to send a whole request, oldest first
        self._declared = 0  # the bytes that are yet to come of such a body, at least
        self._timers: dict[str, asyncio.TimerHandle] = {}

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so that any unsent byte pauses writing
        self._update_state()
        if len(self.connections) > self._most:
            next(iter(self._idle))._refuse()  # this one, if all others have requests running

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._idle.pop(self, None)
        for name in [*self._timers]:
            self._stop_timer(name)

    def get_buffer(self, sizehint: int) -> bytearray:
        self._buffer = bytearray(max(_FEW_BYTES, min(self._declared, _MANY_BYTES)))
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(bytes(self._buffer[:nbytes]))
        del self._buffer

    def data_received(self, data: bytes) -> None:
        before = self.cycle
        super().data_received(data)
        if self.cycle is not before:
            headers = dict(self.headers)
            self._declared = 0 if b"transfer-encoding" in headers else int(headers.get(b"content-length", 0))
        self._declared -= len(data)
        self._update_state()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._update_state(timed=False)  # uvicorn's timer runs until the next byte

    def pause_writing(self) -> None:
        super().pause_writing()
        self._timers["reading"] = self.loop.call_later(READ_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_timer("reading")

    def _update_state(self, timed: bool = True) -> None:
        """A body is timed where it is read. This times headers, and the rest of a body that was refused."""
        answering = self.cycle and not self.cycle.response_complete
        if answering:
            self._stop_timer("sending")
        elif timed and "sending" not in self._timers:
            self._timers["sending"] = self.loop.call_later(SEND_SECONDS, self.transport.close)
        if answering and not self.cycle.more_body:
            self._idle.pop(self, None)
        elif self in self.connections:
            self._idle[self] = None

    def _stop_timer(self, name: str) -> None:
        if timer := self._timers.pop(name, None):
            timer.cancel()

    def _refuse(self) -> None:
        del self._idle[self]
        if not (self.transport.is_closing() or self.transport.get_write_buffer_size()):
            message = f"the server has its limit of {self._most:,} connections: try again"
            refusal = HttpError(message, 503, {"Connection": "close", "Retry-After": "1"})
            response = refusal.response(self._error_body)
            head = [b"HTTP/1.1 503 Service Unavailable", *map(b": ".join, response.raw_headers)]
            self.transport.write(b"\r\n".join([*head, b"", response.body]))
        self.transport.abort()
