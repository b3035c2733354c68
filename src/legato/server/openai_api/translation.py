"""What the replies to chats and completions share: the envelope, the choices' ends, and usage."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, ClassVar

from pydantic_core import to_json

from legato.engine.events import FinishEvent, PromptEvent, TokenEvent
from legato.engine.request import Request
from legato.server.errors import ApiError
from legato.server.generation import Batch
from legato.server.openai_api.schema import GenerationBody

Json = dict[str, Any]


class OpenAiTranslation(ABC):
    """An event becomes a part of a choice. A stream sends the parts, and a whole reply joins them."""

    id_prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(self, body: GenerationBody, model: str, requests: Sequence[Request]) -> None:
        self.requests = requests
        self.choices = body.n * len(requests)
        self.streamed = body.stream
        self._n = body.n
        self._with_token_ids = body.return_token_ids
        self._stream_options = body.stream_options
        self._envelope = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_kind if body.stream else self.whole_kind,
            "created": int(time.time()),
            "model": model,
        }
        self._last_tokens: dict[int, Json | None] = {}  # each goes out with its choice's finish_reason
        self._prompt_logprobs: dict[int, PromptEvent] = {}
        self._prompt_tokens = sum(len(request.prompt_token_ids) for request in requests)
        self._cached_tokens = [0] * len(requests)
        self._completion_tokens = 0
        self._drafted = self._accepted = 0  # by the choices that have finished

    @staticmethod
    def is_plain(data: Json) -> bool:
        match data:
            case {"prompt": [str() | list(), _, *_]}:
                return False
        return not (data.get("response_format") or data.get("tools"))

    @abstractmethod
    def _token_part(self, index: int, event: TokenEvent) -> Json | None:
        """What a token adds to choice `index`."""

    @abstractmethod
    def _finish_part(self, index: int, event: FinishEvent) -> Json: ...

    def _whole_choice(self, choice: Json) -> Json:
        return choice

    def whole(self, events: Batch) -> bytes:
        parts: list[list[Json]] = [[] for _ in range(self.choices)]
        for part in self._parts(events):
            parts[part["index"]].append(part)
        choices = [self._whole_choice(join(each)) for each in parts]
        return to_json({**self._envelope, "choices": choices, "usage": self._usage()})

    def chunks(self, events: Batch) -> bytes:
        return b"".join(map(self._chunk, self._parts(events)))

    def closing(self, error: ApiError | None) -> bytes:
        last = b""
        if error:
            last = _event(error.body())
        elif self._stream_options.include_usage:
            last = _event({**self._envelope, "choices": [], "usage": self._usage()})
        return last + b"data: [DONE]\n\n"

    def _chunk(self, part: Json) -> bytes:
        chunk: Json = {**self._envelope, "choices": [part]}
        if self._stream_options.include_usage:
            chunk["usage"] = self._usage() if self._stream_options.continuous_usage_stats else None
        return _event(chunk)

    def _parts(self, events: Batch) -> Iterator[Json]:
        for prompt, event in events:
            if isinstance(event, TokenEvent):
                index = prompt * self._n + event.choice
                part = self._token_part(index, event)
                if event.last:
                    self._last_tokens[index] = part
                elif part is not None:
                    yield {"index": index, "logprobs": None, "finish_reason": None, **part}
            elif isinstance(event, FinishEvent):
                index = prompt * self._n + event.choice
                self._cached_tokens[prompt] = event.usage.cached_tokens
                self._drafted += event.acceptance.drafted
                self._accepted += event.acceptance.accepted
                part = join([self._last_tokens.pop(index, None), self._finish_part(index, event)])
                yield {"index": index, "logprobs": None, "stop_reason": event.stop_reason, **part}
            elif isinstance(event, PromptEvent):
                self._prompt_logprobs[prompt] = event

    def _count(self, event: TokenEvent) -> Json:
        """Counts a token that the reply includes, and gives the fields that every such token has."""
        self._completion_tokens += 1
        return {"token_ids": [event.token_id]} if self._with_token_ids else {}

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached_tokens)},
            "completion_tokens_details": {
                "accepted_prediction_tokens": self._accepted,
                "rejected_prediction_tokens": self._drafted - self._accepted,
            },
        }


def join(parts: Sequence[Any]) -> Any:
    """Put parts together as a client would: texts and lists grow, field by field."""
    match values := [part for part in parts if part is not None]:
        case []:
            return None
        case [str(), *_]:
            return "".join(values)
        case [list(), *_]:
            return list(chain.from_iterable(values))
        case [dict(), *_]:
            keys = dict.fromkeys(chain.from_iterable(values))
            return {key: join([value.get(key) for value in values]) for key in keys}
    return values[-1]


def _event(data: Json) -> bytes:
    # As ASCII, since some clients would also break a line at U+0085 or U+2028.
    return b"data: " + to_json(data, ensure_ascii=True) + b"\n\n"
