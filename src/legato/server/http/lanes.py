"""Where requests are prepared. Templates, tokenizers and schemas can take seconds, so few run on the loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import TypeVar

from legato.engine.cancellation import check_wanted, run_unless
from legato.server.http.body import Json, parse_object
from legato.server.http.limits import HUGE_BODY_BYTES, LARGE_BODY_BYTES, TINY_BODY_BYTES

_Result = TypeVar("_Result")


class Lanes:
    """A request waits only behind its own kind: plain, with a schema or several prompts, large, or huge."""

    def __init__(self) -> None:
        self._plain, self._complex, self._large, self._huge = (
            ThreadPoolExecutor(threads, "legato-prepare") for threads in (2, 4, 2, 2)
        )
        self._parsing = threading.Lock()  # each parse holds the GIL, and the loop must run between two

    async def prepare(
        self, body: bytes, is_plain: Callable[[Json], bool], work: Callable[[Json], _Result]
    ) -> _Result:
        if len(body) > LARGE_BODY_BYTES:
            lane = self._huge if len(body) > HUGE_BODY_BYTES else self._large
            return await run_cancellable(lane, lambda: work(self.parse(body)))
        plain = is_plain(data := parse_object(body))
        if plain and len(body) <= TINY_BODY_BYTES:
            return work(data)
        return await run_cancellable(self._plain if plain else self._complex, partial(work, data))

    def parse(self, body: bytes) -> Json:
        """For work in a lane."""
        with self._parsing:
            data = parse_object(body)
        check_wanted()
        return data


async def run_cancellable(threads: Executor | None, work: Callable[[], _Result]) -> _Result:
    """Cancelling it drops work that waits, and stops work that has begun at its next `check_wanted`."""
    loop, waiting = asyncio.get_running_loop(), True
    try:
        return await loop.run_in_executor(threads, copy_context().run, run_unless, lambda: not waiting, work)
    finally:
        waiting = False
