"""Where requests are prepared. Templates, tokenizers and schemas can take seconds, so few run on the loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, TypeVar

from legato.server.http.body import parse_object
from legato.server.http.limits import HUGE_BODY_BYTES, LARGE_BODY_BYTES, TINY_BODY_BYTES

_Json = dict[str, Any]
_Result = TypeVar("_Result")

_abandoned: ContextVar[threading.Event] = ContextVar("abandoned")


class Lanes:
    """A request waits only behind its own kind: plain, with a schema or several prompts, large, or huge."""

    def __init__(self) -> None:
        self._plain, self._complex, self._large, self._huge = (
            ThreadPoolExecutor(threads, "legato-prepare") for threads in (2, 4, 2, 2)
        )
        self._parsing = threading.Lock()  # each parse holds the GIL, and the loop must run between two

    async def prepare(
        self, body: bytes, is_plain: Callable[[_Json], bool], work: Callable[[_Json], _Result]
    ) -> _Result:
        """Cancelling it drops work that waits, and stops work that has begun at its next `check_wanted`."""
        if len(body) > LARGE_BODY_BYTES:
            lane = self._huge if len(body) > HUGE_BODY_BYTES else self._large
            return await _run(lane, lambda: work(self._parse(body)))
        plain = is_plain(data := parse_object(body))
        if plain and len(body) <= TINY_BODY_BYTES:
            return work(data)
        return await _run(self._plain if plain else self._complex, partial(work, data))

    def _parse(self, body: bytes) -> _Json:
        with self._parsing:
            data = parse_object(body)
        check_wanted()
        return data


def check_wanted() -> None:
    """Call it between the steps of a preparation. It raises if nobody waits for the result any longer."""
    if (abandoned := _abandoned.get(None)) and abandoned.is_set():
        raise CancelledError


async def _run(lane: ThreadPoolExecutor, work: Callable[[], _Result]) -> _Result:
    context, abandoned = copy_context(), threading.Event()
    context.run(_abandoned.set, abandoned)
    try:
        return await asyncio.wrap_future(lane.submit(context.run, work))
    finally:
        abandoned.set()
