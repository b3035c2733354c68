"""Sends a generation to its client, whole or as server-sent events, for as long as the client stays."""

import asyncio
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from legato.engine.events import PromptEvent
from legato.engine.request import Request
from legato.server.errors import ApiError, as_api_error
from legato.server.generation import MAX_BATCH, Batch, Generation

if TYPE_CHECKING:
    from legato.server.service import Service

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold tokens back
]


class Translation(Protocol):
    """One HTTP request in some API's dialect: what the engine is to run, and how to write its events."""

    def __init__(self, service: "Service", data: dict[str, Any]) -> None: ...

    @staticmethod
    def is_plain(data: dict[str, Any]) -> bool:
        """Whether a body has one prompt and no schema, so that its size bounds the time to prepare it."""

    @property
    def requests(self) -> Sequence[Request]: ...

    @property
    def choices(self) -> int:
        """Over all requests."""

    @property
    def streamed(self) -> bool: ...

    def whole(self, events: Batch) -> bytes:
        """The JSON reply, from all events."""

    def chunks(self, events: Batch) -> bytes:
        """The next part of the stream, which may be empty."""

    def closing(self, error: ApiError | None) -> bytes:
        """The last part of the stream."""


class GenerationResponse(Response):
    """Writes straight to ASGI, since this is the path of every token."""

    def __init__(self, generation: Generation, translation: Translation) -> None:
        super().__init__()
        self._generation = generation
        self._translation = translation

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = self._stream(send) if self._translation.streamed else self._send_whole(scope, receive, send)
        sending = asyncio.create_task(reply)
        leaving = asyncio.ensure_future(receive())  # with the body read, only a disconnection can come
        try:
            await asyncio.wait([sending, leaving], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
        finally:
            self._generation.close()
            sending.cancel()
            leaving.cancel()

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            events = [event async for batch in self._generation.batches() for event in batch]
            body = await _write(self._translation.whole, events)
            response = Response(body, media_type="application/json")
        except Exception as error:
            response = as_api_error(error).response()
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        failure = None
        try:
            async for batch in self._generation.batches():
                if body := await _write(self._translation.chunks, batch):
                    await send({"type": "http.response.body", "body": body, "more_body": True})
        except Exception as error:
            failure = as_api_error(error)
        await send({"type": "http.response.body", "body": self._translation.closing(failure)})


async def _write(translate: Callable[[Batch], bytes], events: Batch) -> bytes:
    """On the loop if it is brief. A `PromptEvent` is as long as its prompt."""
    if len(events) > MAX_BATCH or any(isinstance(event, PromptEvent) for _, event in events):
        return await asyncio.to_thread(translate, events)
    return translate(events)
