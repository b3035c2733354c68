"""Lets work on a thread stop between two steps, once its client has left."""

from collections.abc import Callable
from concurrent.futures import CancelledError
from contextvars import ContextVar
from typing import TypeVar

_Result = TypeVar("_Result")

_abandoned = ContextVar[Callable[[], bool]]("abandoned", default=lambda: False)


def run_unless(abandoned: Callable[[], bool], work: Callable[[], _Result]) -> _Result:
    """Once `abandoned()`, the work stops at its next `check_wanted`."""
    token = _abandoned.set(abandoned)
    try:
        return work()
    finally:
        _abandoned.reset(token)


def check_wanted() -> None:
    """Raises if nobody waits for the result any longer."""
    if _abandoned.get()():
        raise CancelledError
