"""Shares a backend, which runs one call at a time, among all unfinished requests."""

import threading
from collections import deque
from collections.abc import Callable, Generator
from typing import TypeVar

import torch

from legato.backends.protocol import Backend, Row
from legato.engine.memory import explain_out_of_memory
from legato.engine.pages import PageAllocator, pages_for
from legato.engine.request import Request
from legato.ops.sampling import sample
from legato.plan.abi import PAGE_POSITIONS

_Result = TypeVar("_Result")


class Scheduler:
    """The request that asks for a token gets the backend, and the one that had it is paused.

    A paused request resumes from its last delivered token. It keeps its pages until another needs
    them, and is then prefilled again.
    """

    def __init__(self, backend: Backend, pool_pages: int) -> None:
        self.pages = PageAllocator(pool_pages)
        self._backend = backend
        self._lock = threading.Lock()
        self._running: tuple[Request, Generator[int, None, None]] | None = None
        self._holders: list[Request] = []  # the requests that may hold pages, longest idle first
        self._released: deque[Request] = deque()

    def next_token(self, request: Request) -> int:
        """Append a token to an unfinished request. Whatever happens, `release` it in the end."""
        return self._in_turn(lambda: self._advance(request))

    def logits(self, token_ids: list[int]) -> torch.Tensor:
        return self._in_turn(lambda: self._teacher_force(token_ids))

    def release(self, request: Request) -> None:
        """Stop a request's work and free its pages.

        The garbage collector calls this for a dropped stream, maybe on the thread that holds the
        lock. So if the lock is held, the job is left to its holder.
        """
        self._released.append(request)
        self._reap()

    def _in_turn(self, work: Callable[[], _Result]) -> _Result:
        # Only a bare `with` is sure to unlock wherever Ctrl-C lands, so this is no context manager.
        try:
            with self._lock, explain_out_of_memory("running the model"):
                return work()
        finally:
            self._reap()

    def _reap(self) -> None:
        while self._released and not self._lock.locked():
            with self._lock:
                while self._released:
                    self._forget(self._released[0])
                    self._released.popleft()

    def _advance(self, request: Request) -> int:
        if self._running is None or self._running[0] is not request:
            self._pause()
            self._running = request, self._tokens(request)
        token = next(self._running[1])
        request.token_ids.append(token)
        return token

    def _teacher_force(self, token_ids: list[int]) -> torch.Tensor:
        self._pause()
        table: list[int] = []
        try:
            self._claim(table, needed=len(token_ids), wanted=len(token_ids))
            return self._backend.logits(Row(0, table), token_ids).cpu()
        finally:
            self.pages.shrink(table, 0)

    def _forget(self, request: Request) -> None:
        if self._running and self._running[0] is request:
            self._pause()
        self.pages.shrink(request.pages, 0)
        self._holders = [other for other in self._holders if other is not request]

    def _pause(self) -> None:
        if self._running:
            request, tokens = self._running
            tokens.close()
            self._running = None
            self.pages.shrink(request.pages, pages_for(request.position))

    def _claim(self, table: list[int], needed: int, wanted: int) -> None:
        """Cover `needed` positions, evicting paused requests if it must, and up to `wanted` if it can."""
        for holder in self._holders:
            if len(table) + self.pages.free < pages_for(needed) and holder.pages is not table:
                self.pages.shrink(holder.pages, 0)
        self.pages.grow(table, pages_for(wanted))

    def _tokens(self, request: Request) -> Generator[int, None, None]:
        self._holders = [*(other for other in self._holders if other is not request), request]
        while request.tokens_left:
            position, cached = request.position, bool(request.pages)
            self._claim(request.pages, needed=position + 1, wanted=position + request.tokens_left)
            pages = tuple(request.pages)
            *earlier, token = request.prompt_token_ids + request.token_ids
            if earlier and not cached:
                self._backend.prefill(Row(0, pages), earlier)
            steps = min(request.tokens_left, len(pages) * PAGE_POSITIONS - position)
            yield from self._decode(request, Row(position, pages), token, steps)

    def _decode(self, request: Request, row: Row, token: int, steps: int) -> Generator[int, None, None]:
        filters = request.filters
        if filters is None:
            yield from self._backend.decode(row, token, steps, request.draw)
            return
        # The decode loop cannot filter, so each token comes back here to be picked.
        for position in range(row.position, row.position + steps):
            logits = self._backend.logits(Row(position, row.pages), [token])[0]
            token = sample(logits, request.draw, position, filters.top_k, filters.top_p, filters.min_p)
            yield token
