"""The engine for asyncio programs, such as the server."""

import asyncio
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from legato.engine.base import BaseLLM
from legato.engine.events import ErrorEvent, Event, FinishEvent
from legato.engine.params import SamplingParams
from legato.engine.prompts.counting import TokenCounter
from legato.engine.prompts.messages import Conversation, Tools
from legato.engine.request import Prompt, Request
from legato.engine.sequence_group import KeyedEvent, SequenceGroup
from legato.errors import checks


class _EventQueue:
    """One request's unread events. Only its event loop touches it."""

    def __init__(self, choices: int) -> None:
        self.events: deque[Event] = deque()
        self.changed = asyncio.Event()
        self.choices_left = choices
        self.listener: Callable[[list[Event]], None] | None = None  # takes them, in place of a reader

    def put(self, event: Event) -> None:
        if not self.choices_left:
            return
        self.events.append(event)
        if isinstance(event, FinishEvent):
            self.choices_left -= 1
        elif isinstance(event, ErrorEvent):
            self.choices_left = 0

    def announce(self) -> None:
        if not self.listener:
            self.changed.set()
        elif self.events:
            self.listener(self.take())

    def take(self) -> list[Event]:
        events = [*self.events]
        self.events.clear()
        return events

    def shut(self) -> None:
        self.choices_left, self.listener = 0, None
        self.events.clear()
        self.changed.set()


@dataclass(frozen=True)
class _LoopCallback:
    """Those of one loop are equal, so the engine wakes it once a step, however many streams it reads."""

    loop: asyncio.AbstractEventLoop

    def __call__(self, events: list[KeyedEvent]) -> None:
        with suppress(RuntimeError):  # the loop is closed, and its readers are gone
            self.loop.call_soon_threadsafe(_deliver, events)


def _deliver(events: list[KeyedEvent]) -> None:
    for queue, event in events:
        queue.put(event)
    # A turn later, so that a loop that has fallen behind hands on several steps' events at once.
    asyncio.get_running_loop().call_soon(_announce, events)


def _announce(events: list[KeyedEvent]) -> None:
    for queue, _ in events:
        queue.announce()


class EventStream:
    """One request's events, for `async for`. Closing or dropping it cancels the request at once."""

    def __init__(self, llm: "AsyncLLM", request: Request) -> None:
        self._llm = llm  # a stream keeps its engine running
        self._queue = _EventQueue(request.params.n)
        groups = [SequenceGroup(request, _LoopCallback(asyncio.get_running_loop()), self._queue)]
        llm._engine.submit(groups)
        self._cancel = weakref.finalize(self, llm._engine.cancel, groups)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        """Ends after the last choice's FinishEvent, or an ErrorEvent. It does not raise the error."""
        self._llm._engine.check_process()
        queue = self._queue
        while not queue.events:
            if not queue.choices_left:
                raise StopAsyncIteration
            queue.changed.clear()
            await queue.changed.wait()
        return queue.events.popleft()

    def take(self) -> list[Event]:
        """The events that have already arrived, without waiting: to send several in one write."""
        self._llm._engine.check_process()
        return self._queue.take()

    def _listen(self, listener: Callable[[list[Event]], None]) -> None:
        """In place of `async for`, which wakes a task for each token. The listener must not raise."""
        self._queue.listener = listener

    def close(self) -> None:
        """Idempotent, and never blocks. `with stream:` calls it."""
        self._cancel()
        self._queue.shut()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncLLM(BaseLLM):
    """Takes the arguments of LLM. Loading blocks, and needs no event loop."""

    def prompt_request(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None, *, score_only: bool = False
    ) -> Request:
        """Check and tokenize a prompt, or raise InputError.

        Any thread may call it: a long prompt or a schema takes milliseconds. The request has `prompt`
        (None for ids), `prompt_token_ids` and `max_tokens`. With `score_only` the prompt may fill the
        context, and each choice finishes with "length" and no token.
        """
        return self._requests.from_prompt(prompt, sampling_params, checks.flag("score_only", score_only))

    def chat_request(
        self,
        messages: Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
    ) -> Request:
        """The same for messages in OpenAI's form. The request's `prompt` is the rendered template."""
        return self._requests.from_chat(messages, sampling_params, tools, chat_template_kwargs, cache_salt)

    @property
    def token_counter(self) -> TokenCounter:
        """Tokenizes as requests do, and makes none. Raises InputError if the model has no tokenizer."""
        return TokenCounter(self._tokenizer, self.max_model_len)

    def submit(self, request: Request, *, priority: int | None = None) -> EventStream:
        """Queue a request, from the running loop. Raises QueueFullError or EngineClosedError at once.

        A lower `priority` goes first. None keeps the request's own, which is 0 unless it was replaced.
        """
        return EventStream(self, request if priority is None else request.with_priority(priority))

    def token_bytes(self, token_id: int) -> bytes:
        """A token's bytes in the middle of a text, special tokens spelled out; empty without a tokenizer."""
        return self._tokenizer.token_bytes(token_id, skip_special=False) if self._tokenizer else b""

    def check_health(self) -> None:
        """Raise EngineClosedError, with the cause, unless the engine takes requests or only sleeps."""
        self._engine.check_health()

    async def sleep(self, level: int = 1, mode: str = "abort") -> None:
        """These four are as in LLM."""
        await asyncio.wrap_future(self._engine.sleep(level, mode))

    async def wake_up(self, tags: Sequence[str] | None = None) -> bool:
        return await asyncio.wrap_future(self._engine.wake_up(tags))

    async def is_sleeping(self) -> bool:
        return self.stats().sleeping

    async def reset_prefix_cache(self) -> bool:
        await asyncio.wrap_future(self._engine.reset_prefix_cache())
        return True

    async def drain(self) -> None:
        """Refuse new requests, and wait for the others to end. Bound it with `asyncio.timeout`."""
        await asyncio.wrap_future(self._engine.drain())
        if unchecked := [*map(asyncio.wrap_future, self._engine.scheduler.events.checks)]:
            await asyncio.wait(unchecked)
