"""Lets work on a thread stop between two steps, once its client has left."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Executor
from contextvars import ContextVar, copy_context
from typing import TypeVar

_Result = TypeVar("_Result")

_abandoned: ContextVar[threading.Event] = ContextVar("abandoned")


async def run_cancellable(threads: Executor, work: Callable[[], _Result]) -> _Result:
    """Cancelling it drops work that waits, and stops work that has begun at its next `check_wanted`."""
    context, abandoned = copy_context(), threading.Event()
    context.run(_abandoned.set, abandoned)
    try:
        return await asyncio.wrap_future(threads.submit(context.run, work))
    finally:
        abandoned.set()


def check_wanted() -> None:
    """Raises if nobody waits for the result any longer."""
    if (abandoned := _abandoned.get(None)) and abandoned.is_set():
        raise CancelledError
