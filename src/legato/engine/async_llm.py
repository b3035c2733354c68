"""The engine for asyncio programs, such as the server."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

from transformers import PreTrainedTokenizerBase

from legato.backends.select import BackendChoice
from legato.engine.events import Event, Stats
from legato.engine.messages import Conversation
from legato.engine.params import SamplingParams
from legato.engine.request import Prompt, Request


class EventStream:
    """One request's events, for `async for`. Closing or dropping it cancels the request at once."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        """Ends after the last choice's FinishEvent, or an ErrorEvent. It does not raise the error."""
        raise NotImplementedError

    def take(self) -> list[Event]:
        """The events that have already arrived, without waiting: to send several in one write."""
        raise NotImplementedError

    def close(self) -> None:
        """Idempotent, and never blocks. `with stream:` calls it."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncLLM:
    """Loading blocks, and needs no event loop.

    Options, as for LLM: device, max_model_len, load_format, num_sms, schedule_seed, max_num_seqs,
    gpu_memory_utilization, kv_cache_memory_bytes, enable_prefix_caching, max_launch_seconds; and
    max_waiting_seqs, the queue's bound (None: no bound).
    """

    backend: BackendChoice
    max_model_len: int

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None: ...

    def prompt_request(self, prompt: Prompt, sampling_params: SamplingParams | None = None) -> Request:
        """Check and tokenize a string or {"prompt_token_ids": [...]}, or raise InputError.

        Any thread may call it: a long prompt or a schema takes milliseconds. The request has `prompt`
        (None for ids), `prompt_token_ids` and `max_tokens`.
        """
        raise NotImplementedError

    def chat_request(
        self,
        messages: Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Request:
        """The same for messages in OpenAI's form. The request's `prompt` is the rendered template."""
        raise NotImplementedError

    def submit(self, request: Request) -> EventStream:
        """Queue a request, from the running loop. Raises QueueFullError or EngineClosedError at once."""
        raise NotImplementedError

    def get_tokenizer(self) -> PreTrainedTokenizerBase | None:
        raise NotImplementedError

    def token_bytes(self, token_id: int) -> bytes:
        """A token's bytes in the middle of a text, special tokens spelled out; empty without a tokenizer."""
        raise NotImplementedError

    def stats(self) -> Stats:
        raise NotImplementedError

    def check_health(self) -> None:
        """Raise EngineClosedError, with the cause, unless the engine takes requests."""

    def warm_up(self) -> None:
        """Compile every kernel variant and run a first request. It blocks: use `asyncio.to_thread`."""

    async def drain(self) -> None:
        """Refuse new requests, and wait for the others to end. Bound it with `asyncio.timeout`."""

    def close(self) -> None:
        """End unfinished requests with an ErrorEvent (EngineClosedError), and stop the engine."""
