"""Shares a backend, which runs one call at a time, among all unfinished requests."""

import threading
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import contextmanager

import torch

from legato.backends.protocol import Backend, Row
from legato.engine.memory import explain_out_of_memory
from legato.engine.pages import PageAllocator, pages_for
from legato.engine.request import Request
from legato.ops.sampling import sample
from legato.plan.abi import PAGE_POSITIONS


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
        self._paused: list[Request] = []  # those that hold pages, longest idle first
        self._released: deque[Request] = deque()

    def next_token(self, request: Request) -> int:
        """Append a token to an unfinished request. Whatever happens, `release` it in the end."""
        with self._turn():
            if self._running is None or self._running[0] is not request:
                self._pause()
                self._running = request, self._tokens(request)
            token = next(self._running[1])
            request.token_ids.append(token)
            return token

    def release(self, request: Request) -> None:
        """Stop a request's work and free its pages.

        The garbage collector calls this for a dropped stream, maybe on the thread that holds the
        lock. So it never waits, and leaves the job to whoever does hold it.
        """
        self._released.append(request)
        self._reap()

    def logits(self, token_ids: list[int]) -> torch.Tensor:
        table: list[int] = []
        with self._turn():
            self._pause()
            try:
                self._claim(table, needed=len(token_ids), wanted=len(token_ids))
                return self._backend.logits(Row(0, table), token_ids).cpu()
            finally:
                self.pages.shrink(table, 0)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        try:
            with self._lock, explain_out_of_memory("running the model"):
                yield
        finally:
            self._reap()

    def _reap(self) -> None:
        while self._released and self._lock.acquire(blocking=False):
            try:
                while self._released:
                    self._forget(self._released.popleft())
            finally:
                self._lock.release()

    def _forget(self, request: Request) -> None:
        try:
            if self._running and self._running[0] is request:
                self._pause()
        finally:
            if request in self._paused:
                self._paused.remove(request)
            self.pages.shrink(request.pages, 0)

    def _pause(self) -> None:
        if self._running:
            request, tokens = self._running
            self._running = None
            self._paused.append(request)
            tokens.close()
            self.pages.shrink(request.pages, pages_for(request.position))

    def _claim(self, table: list[int], needed: int, wanted: int) -> None:
        """Cover `needed` positions, evicting paused requests if it must, and up to `wanted` if it can."""
        while len(table) + self.pages.free < pages_for(needed):
            self.pages.shrink(self._paused.pop(0).pages, 0)
        self.pages.grow(table, pages_for(wanted))

    def _tokens(self, request: Request) -> Generator[int, None, None]:
        if request in self._paused:
            self._paused.remove(request)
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
