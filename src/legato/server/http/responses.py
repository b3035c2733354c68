"""Sends a generation to its client, whole or as server-sent events, for as long as the client stays."""

import asyncio
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Protocol

from pydantic_core import to_json
from starlette.types import Receive, Send

from legato.engine.request import Request
from legato.server.http.budget import Claim
from legato.server.http.errors import ErrorBody, HttpError
from legato.server.http.generation import Batch, Generation
from legato.server.http.lanes import run_cancellable

IGNORED_HEADER = "x-legato-ignored"

_WRITE_BYTES = 128 * 2**10
_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold tokens back
]


class Translation(Protocol):
    """One HTTP request in some API's dialect: what the engine is to run, and how to write its events."""

    requests: Sequence[Request]  # none, if it only asks about the model
    streamed: bool
    blocks: bool  # `take` may wait for something, and so must not run on the loop
    held: int  # the bytes that it keeps for later
    ignored: Collection[str]  # the tools and fields that it is served without, in the server's own words

    def take(self, events: Batch) -> Iterable[bytes]:
        """The next part of a stream. A reply that is not streamed keeps it. The first batch is empty."""

    def whole(self) -> Iterable[bytes]:
        """The JSON reply, once all events are taken."""

    def closing(self, error: HttpError | None) -> bytes:
        """The last part of a stream. What was kept is dropped."""


class Answer:
    """The translation of a request that the engine need not run."""

    streamed = blocks = False

    def __init__(self, value: object, ignored: Collection[str] = ()) -> None:
        self.ignored = ignored
        self.requests: Sequence[Request] = ()
        self._json = to_json(value)
        self.held = len(self._json)

    def take(self, events: Batch) -> Iterable[bytes]:
        return ()

    def whole(self) -> Iterable[bytes]:
        return [self._json]

    def closing(self, error: HttpError | None) -> bytes:
        return b""


class Responder:
    def __init__(self, translation: Translation, claim: Claim, send: Send) -> None:
        self._translation = translation
        self._claim = claim
        self._send = send
        self._started = False
        self._held = 0

    async def reply(self, generation: Generation | None) -> None:
        translation, take = self._translation, self._translation.take
        if translation.streamed:
            await self._start(200, _STREAM_HEADERS)
        await self._pass_on(take([]))
        if generation:
            async for batch in generation.batches():
                await self._pass_on(
                    await run_cancellable(None, partial(take, batch)) if translation.blocks else take(batch)
                )
        if translation.streamed:
            await self._end(translation.closing(None))
        else:
            await self._end(await self._write(translation.whole()))

    async def fail(self, error: HttpError, error_body: ErrorBody) -> None:
        """A whole reply that has begun can only be cut short."""
        last = self._translation.closing(error)
        if not self._started:
            response = error.response(error_body)
            await self._start(error.status, response.raw_headers)
            await self._end(bytes(response.body))
        elif self._translation.streamed:
            await self._end(last)

    async def _pass_on(self, pieces: Iterable[bytes]) -> None:
        if (held := self._translation.held) != self._held:
            self._claim.add(held - self._held)
            self._held = held
        if rest := await self._write(pieces):
            await self._send({"type": "http.response.body", "body": rest, "more_body": True})

    async def _write(self, pieces: Iterable[bytes]) -> bytes:
        """Sends a long text in slices, at its reader's pace, and returns the last slice unsent."""
        pending = bytearray()
        for piece in pieces:
            pending += piece
            while len(pending) > _WRITE_BYTES:
                if not self._started:
                    await self._start(200, _JSON_HEADERS)
                body = bytes(pending[:_WRITE_BYTES])
                del pending[:_WRITE_BYTES]
                await self._send({"type": "http.response.body", "body": body, "more_body": True})
                await self._claim.budget.take_turns()
        return bytes(pending)

    async def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        if ignored := self._translation.ignored:
            headers = [*headers, (IGNORED_HEADER.encode(), ", ".join(sorted(ignored)).encode())]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        self._started = True

    async def _end(self, body: bytes) -> None:
        if not self._started:
            await self._start(200, [*_JSON_HEADERS, (b"content-length", b"%d" % len(body))])
        await self._send({"type": "http.response.body", "body": body})


@contextmanager
def until_disconnected(receive: Receive, claim: Claim) -> Iterator[None]:
    """Ends the claim if the client leaves. With the body read, nothing else can come from it."""

    async def watch() -> None:
        await receive()
        claim.end(HttpError("the client left", 499))

    watching = asyncio.create_task(watch())
    try:
        yield
    finally:
        watching.cancel()
