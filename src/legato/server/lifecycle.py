"""The server's life: it listens, warms up, serves, and drains on a signal."""

import asyncio
import socket
import sys
import time
from collections.abc import Callable
from types import FrameType

import uvicorn

from legato.errors import DeviceError
from legato.server.app import create_app
from legato.server.listener import listen
from legato.server.service import Service

_KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep a connection, so none meets a closing one
_LAST_WRITES_SECONDS = 5  # for slow readers, once the engine has stopped
_POLL_SECONDS = 0.1
# A token takes the GIL several times on its way out. By default, a busy thread keeps it 5 ms each time.
_SWITCH_SECONDS = 250e-6


class Server(uvicorn.Server):
    def __init__(self, service: Service, api_key: str | None = None, shutdown_timeout: float = 30) -> None:
        config = uvicorn.Config(
            create_app(service, api_key),
            lifespan="off",
            ws="none",
            log_level="error",  # its warnings are about clients' mistakes
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_LAST_WRITES_SECONDS,
        )
        super().__init__(config)
        self._service = service
        self._shutdown_timeout = shutdown_timeout

    async def serve_on(self, listener: socket.socket, on_ready: Callable[[], None]) -> None:
        """Serve until a signal. Meanwhile /health fails until the warm-up ends, whose error is raised.

        The loss of a rank ends it too, with an error, so that whatever supervises it can start it anew.
        """
        listen(listener)
        serving = asyncio.create_task(self.serve([listener]))
        try:
            await self._service.warm_up()
            on_ready()
        except Exception:
            if not self.should_exit:  # or else the signal has closed the engine under it
                self.should_exit = True
                raise
        finally:
            await serving
        if failure := self._service.llm._rank_failure:
            raise DeviceError(failure)

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._service.llm._rank_failure is not None

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second signal ends the drain. Unlike uvicorn's own, this lets the process exit with status 0."""
        if self.should_exit:
            self._shutdown_timeout = 0
        self.should_exit = True

    async def main_loop(self) -> None:
        usual = sys.getswitchinterval()
        sys.setswitchinterval(_SWITCH_SECONDS)
        try:
            await super().main_loop()
        finally:
            sys.setswitchinterval(usual)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """The port stays open during the drain, so that a load balancer sees /health fail."""
        start = time.monotonic()
        draining = asyncio.create_task(self._service.llm.drain())
        while not draining.done() and time.monotonic() - start < self._shutdown_timeout:
            await asyncio.wait([draining], timeout=_POLL_SECONDS)
        draining.cancel()
        await asyncio.to_thread(self._service.llm.close)
        await super().shutdown(sockets)
