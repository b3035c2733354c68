"""The events of all the prompts of one HTTP request, in the order of their arrival."""

import asyncio
import pickle
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence
from functools import partial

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
        # With their prompt and their arrival, if so many came at once that they take several slices of time.
        self._unread: deque[tuple[int, float, list[Event]]] = deque()
        self._latest: dict[tuple[int, int], float] = {}  # when each prompt and choice had its newest token
        self._loop = asyncio.get_running_loop()
        self._woken = self._loop.create_future()  # an asyncio.Event would cost each token twice as much
        self._streams: list[EventStream] = []
        try:
            self._streams.extend(map(llm.submit, requests))
        except Exception:
            self._stop()
            raise
        record.prompt_tokens = sum(request.prompt_length for request in requests)
        for prompt, stream in enumerate(self._streams):
            stream._listen(partial(self._receive, prompt))

    async def batches(self) -> AsyncIterator[Batch]:
        """Whatever has piled up, each time. The engine's error is raised after the events before it."""
        while True:
            await self._woken
            self._woken = self._loop.create_future()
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
        self._unread.clear()

    def _receive(self, prompt: int, events: list[Event]) -> None:
        now, is_reading = time.perf_counter(), bool(self._unread)
        for piece in self._cut(events):
            self._unread.append((prompt, now, piece))
        if not is_reading:
            self._read()

    def _read(self) -> None:
        """For a slice of time. The rest waits for the next turn of the loop."""
        deadline = time.perf_counter() + _SLICE_SECONDS
        try:
            while self._unread:
                self._add(*self._unread.popleft())
                if self._unread and time.perf_counter() > deadline:
                    self._loop.call_soon(self._read)
                    break
        except Exception as error:  # the engine's, or one that must not reach the events of other requests
            self._error = error
            self._stop()
        if not self._woken.done():
            self._woken.set_result(None)

    def _add(self, prompt: int, arrival: float, events: list[Event]) -> None:
        batch: Batch = []
        for event in events:
            if isinstance(event, ErrorEvent):
                self._keep(batch)
                raise event.error
            self._count(prompt, event, arrival)
            batch.append((prompt, event))
        self._keep(batch)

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

    def _count(self, prompt: int, event: Event, now: float) -> None:
        record = self._record
        if isinstance(event, TokenEvent):
            latest = self._latest.get(choice := (prompt, event.choice))
            histogram = self._metrics.first_token if latest is None else self._metrics.inter_token
            histogram.observe(now - (latest or record.arrival))
            record.first_token = record.first_token or now
            record.generated_tokens += 1
            self._latest[choice] = now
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
