"""The events of all the prompts of one HTTP request, as one stream."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence

from legato.engine.async_llm import AsyncLLM, EventStream
from legato.engine.events import ErrorEvent, Event, FinishEvent, TokenEvent
from legato.engine.request import Request
from legato.server.metrics import Metrics

Batch = list[tuple[int, Event]]  # each event with the index of its prompt

MAX_BATCH = 64  # so that a reader who catches up on a backlog holds the loop only briefly


class Generation:
    """Events are taken and timed as they come, however slowly the client reads. Closing cancels the rest."""

    def __init__(
        self, llm: AsyncLLM, requests: Sequence[Request], choices: int, metrics: Metrics, arrival: float
    ) -> None:
        self._metrics = metrics
        self._arrival = arrival
        self._unfinished = choices
        self._error: Exception | None = None
        self._backlog: deque[tuple[int, Event]] = deque()
        self._news = asyncio.Event()
        self._streams: list[EventStream] = []
        self._readers: list[asyncio.Task[None]] = []
        try:
            self._streams.extend(map(llm.submit, requests))
        except Exception:
            self._stop()
            raise
        self._readers += (asyncio.create_task(self._read(*pair)) for pair in enumerate(self._streams))

    async def batches(self) -> AsyncIterator[Batch]:
        """Whatever has piled up, each time. The engine's error is raised after the events before it."""
        while True:
            await self._news.wait()
            self._news.clear()
            while self._backlog:
                yield [self._backlog.popleft() for _ in range(min(len(self._backlog), MAX_BATCH))]
                if self._backlog:
                    await asyncio.sleep(0)
            if self._error:
                raise self._error
            if not self._unfinished:
                return

    def close(self) -> None:
        self._stop()
        if self._unfinished:
            self._metrics.finished.labels("error" if self._error else "cancelled").inc(self._unfinished)

    def _stop(self) -> None:
        for stream in self._streams:
            stream.close()
        for reader in self._readers:
            reader.cancel()

    async def _read(self, prompt: int, stream: EventStream) -> None:
        latest: dict[int, float] = {}  # when each choice's newest token came
        async for first in stream:
            now = time.perf_counter()
            for event in (first, *stream.take()):
                if isinstance(event, ErrorEvent):
                    self._error = event.error
                    self._stop()
                else:
                    self._count(event, now, latest)
                    self._backlog.append((prompt, event))
            self._news.set()

    def _count(self, event: Event, now: float, latest: dict[int, float]) -> None:
        if isinstance(event, TokenEvent):
            histogram = self._metrics.inter_token if event.choice in latest else self._metrics.first_token
            histogram.observe(now - latest.get(event.choice, self._arrival))
            latest[event.choice] = now
        elif isinstance(event, FinishEvent):
            self._unfinished -= 1
            self._metrics.end_to_end.observe(now - self._arrival)
            self._metrics.finished.labels(event.finish_reason).inc()
