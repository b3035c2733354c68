"""Gives Ray's proxy, which is where clients connect, the server's limits on connections and memory."""

import asyncio
from contextlib import suppress

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.config import HTTP_PROTOCOLS

from legato.errors import QueueFullError
from legato.server.dialects.openai.errors import error_body
from legato.server.http.budget import Budget
from legato.server.http.connections import http_protocol

_MESSAGE_BYTES = 256  # besides its body


def guard() -> list[Middleware]:
    """For RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH, which Ray calls before it starts uvicorn."""
    HTTP_PROTOCOLS["auto"] = http_protocol(error_body)  # type: ignore[assignment]
    return [Middleware(_BoundedReplies)]


class _BoundedReplies:
    """A replica never waits for a slow reader, so its reply would pile up in Ray. Here it is counted."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._budget = Budget()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        unsent: asyncio.Queue[Message | None] = asyncio.Queue()

        async def keep(message: Message) -> None:
            unsent.put_nowait(message)
            claim.add(_size(message))

        async def answer() -> None:
            await self._app(scope, receive, keep)
            unsent.put_nowait(None)

        with suppress(QueueFullError):  # the reply is cut short
            async with self._budget.claim() as claim, asyncio.TaskGroup() as tasks:
                tasks.create_task(answer())
                while message := await unsent.get():
                    await send(message)
                    claim.add(-_size(message))


def _size(message: Message) -> int:
    return _MESSAGE_BYTES + len(message.get("body", b""))
