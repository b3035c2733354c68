"""The events of all the prompts of one HTTP request, in the order of their arrival."""

import asyncio
import pickle
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence

from legato.engine.async_llm import AsyncLLM, EventStream
from legato.engine.events import ErrorEvent, Event, FinishEvent, PromptEvent, TokenEvent
from legato.engine.request import Request
from legato.server.http.budget import Claim
from legato.server.http.request_log import Record
from legato.server.metrics import Metrics

Batch = list[tuple[int, PromptEvent | TokenEvent | FinishEvent]]  # each event with the index of its prompt

_BATCH_ENTRIES = 256  # tokens and logprobs, so that one batch holds the loop only briefly
_TOKEN_ENTRIES = 4  # what a token costs by itself, in logprobs
_SLICE_SECONDS = 0.002


class Generation:
    """Events are taken and timed as they come, however slowly the client reads. Closing cancels the rest.

    A prompt's logprobs come as several `PromptEvent`s, each with the next positions.
    """

    def __init__(
        self, llm: AsyncLLM, requests: Sequence[Request], claim: Claim, metrics: Metrics, record: Record
    ) -> None:
        params = requests[0].params
        listed = max(params.logprobs or 0, params.prompt_logprobs or 0, len(params.logprob_token_ids or ()))
        self._batch_size = max(2, _BATCH_ENTRIES // (_TOKEN_ENTRIES + listed))
        self._claim = claim
        self._metrics = metrics
        self._record = record
        self._cached_tokens = [0] * len(requests)
        self._unfinished = params.n * len(requests)
        self._error: Exception | None = None
        self._next: Batch = []
        # Pickled, since the garbage collector would pause the loop to walk as many objects.
        self._backlog: deque[bytes] = deque()
        self._changed = asyncio.Event()
        self._streams: list[EventStream] = []
        self._readers: list[asyncio.Task[None]] = []
        try:
            self._streams.extend(map(llm.submit, requests))
        except Exception:
            self._stop()
            raise
        record.prompt_tokens = sum(request.prompt_length for request in requests)
        self._readers += (asyncio.create_task(self._read(*pair)) for pair in enumerate(self._streams))

    async def batches(self) -> AsyncIterator[Batch]:
        """Whatever has piled up, each time. The engine's error is raised after the events before it."""
        while True:
            await self._changed.wait()
            self._changed.clear()
            while self._next:
                batch, self._next = self._next, self._from_backlog()
                yield batch
                if self._next:
                    await self._claim.budget.take_turns()
            if self._error:
                raise self._error
            if not self._unfinished:
                return

    def close(self) -> None:
        self._stop()
        self._backlog.clear()
        self._record.cached_tokens = sum(self._cached_tokens)
        if self._unfinished:
            self._count_ends("error" if self._error else "cancelled", self._unfinished)

    def _stop(self) -> None:
        for stream in self._streams:
            stream.close()
        for reader in self._readers:
            reader.cancel()

    async def _read(self, prompt: int, stream: EventStream) -> None:
        latest: dict[int, float] = {}  # when each choice's newest token came
        async for first in stream:
            now = resumed = time.perf_counter()
            for events in self._cut([first, *stream.take()]):
                batch: Batch = []
                for event in events:
                    if isinstance(event, ErrorEvent):
                        self._error = event.error
                        self._stop()
                    else:
                        self._count(prompt, event, now, latest)
                        batch.append((prompt, event))
                self._keep(batch)
                self._changed.set()
                if time.perf_counter() - resumed > _SLICE_SECONDS:
                    await asyncio.sleep(0)
                    resumed = time.perf_counter()

    def _cut(self, events: list[Event]) -> Iterator[list[Event]]:
        size = self._batch_size
        if isinstance(events[0], PromptEvent):
            positions, events = events[0].packed, events[1:]
            for at in range(0, len(positions), size):
                yield [PromptEvent(positions[at : at + size])]
        for at in range(0, len(events), size):
            yield events[at : at + size]

    def _keep(self, batch: Batch) -> None:
        if not self._next:
            self._next = batch
        elif batch:
            self._backlog.append(pickled := _pickle(batch))
            self._claim.add(len(pickled))

    def _from_backlog(self) -> Batch:
        batch: Batch = []
        while self._backlog and len(batch) < self._batch_size // 2:
            self._claim.add(-len(self._backlog[0]))
            batch += pickle.loads(self._backlog.popleft())
            if isinstance(batch[-1][1], PromptEvent):
                break
        return batch

    def _count(self, prompt: int, event: Event, now: float, latest: dict[int, float]) -> None:
        record = self._record
        if isinstance(event, TokenEvent):
            histogram = self._metrics.inter_token if event.choice in latest else self._metrics.first_token
            histogram.observe(now - latest.get(event.choice, record.arrival))
            record.first_token = record.first_token or now
            record.generated_tokens += 1
            latest[event.choice] = now
        elif isinstance(event, FinishEvent):
            self._unfinished -= 1
            self._metrics.end_to_end.observe(now - record.arrival)
            self._cached_tokens[prompt] = event.usage.cached_tokens
            self._count_ends(event.finish_reason, 1)

    def _count_ends(self, reason: str, choices: int) -> None:
        self._metrics.finished.labels(reason).inc(choices)
        self._record.ends[reason] += choices


def _pickle(batch: Batch) -> bytes:
    for _, event in batch:
        if not isinstance(event, FinishEvent) and event.packed:
            for position in event.packed if isinstance(event, PromptEvent) else [event.packed]:
                position.spell = None  # or the tokenizer would go along
    return pickle.dumps(batch)
