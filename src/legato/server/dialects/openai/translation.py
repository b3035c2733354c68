"""What the replies to chats and completions share: the envelope, the choices' ends, and usage."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, ClassVar

from legato.engine.events import FinishEvent, PromptEvent, TokenEvent
from legato.engine.request import Request
from legato.server.dialects.openai.encoding import compact, encode, join, size
from legato.server.dialects.openai.schema import GenerationBody
from legato.server.http.errors import ApiError
from legato.server.http.generation import Batch
from legato.server.http.limits import COUNTED_TOKENS, MAX_REPLY_ENTRIES

Json = dict[str, Any]

_LOOSE_PARTS = 32  # of a whole reply's choice, before they are joined to save memory


class OpenAiTranslation(ABC):
    """An event becomes a part of a choice. A stream sends the parts, and a whole reply joins them."""

    id_prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]
    blocks = False

    def __init__(
        self, body: GenerationBody, model: str, requests: Sequence[Request], prompt_entries: int = 0
    ) -> None:
        """`prompt_entries` are the tokens and logprobs of the prompts that the reply lists `n` times."""
        _check_size(requests, prompt_entries)
        self.requests = requests
        self.choices = body.n * len(requests)
        self.cache_salt = body.cache_salt
        self.streamed = body.stream
        self.held = 0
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
        self._begun: set[int] = set()  # in a stream
        self._joined: defaultdict[int, list[Json]] = defaultdict(list)  # in a whole reply, by choice
        self._loose: defaultdict[int, list[Json]] = defaultdict(list)  # the parts after those
        self._openings: defaultdict[int, list[Json]] = defaultdict(list)  # what is said of each prompt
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

    def _prompt_part(self, prompt: int, event: PromptEvent) -> Json:
        """What the next positions of a prompt add to the start of each of its choices."""
        return {}

    def take(self, events: Batch) -> Iterable[bytes]:
        if self.streamed:
            return chain.from_iterable([self._chunk(part) for part in self._parts(events)])
        for part in self._parts(events):
            self._keep(part)
        return ()

    def whole(self) -> Iterator[bytes]:
        yield b"".join(encode(self._envelope)).removesuffix(b"}") + b',"choices":['
        for index in range(self.choices):
            choice = self._whole_choice(join([self._opening(index), *self._joined.pop(index)]))
            yield from encode(choice, b"," if index else b"")
        yield from encode(self._usage(), b'],"usage":', b"}")

    def closing(self, error: ApiError | None) -> bytes:
        for kept in (self._joined, self._loose, self._openings):
            kept.clear()
        last: Iterable[bytes] = ()
        if error:
            last = _event(error.body())
        elif self._stream_options.include_usage:
            last = _event({**self._envelope, "choices": [], "usage": self._usage()})
        return b"".join([*last, b"data: [DONE]\n\n"])

    def _chunk(self, part: Json) -> Iterator[bytes]:
        if self._openings and part["index"] not in self._begun:
            self._begun.add(part["index"])
            part = join([self._opening(part["index"]), part])
        chunk: Json = {**self._envelope, "choices": [part]}
        if self._stream_options.include_usage:
            chunk["usage"] = self._usage() if self._stream_options.continuous_usage_stats else None
        return _event(chunk)

    def _keep(self, part: Json) -> None:
        loose = self._loose[part["index"]]
        loose.append(part | {key: compact(part[key]) for key in ("logprobs", "token_ids") if part.get(key)})
        if len(loose) == _LOOSE_PARTS or part["finish_reason"]:
            self._joined[part["index"]].append(joined := join(loose))
            self.held += size(joined)
            loose.clear()

    def _opening(self, index: int) -> Json | None:
        parts = self._openings[index // self._n]
        parts[:] = [opening := join(parts)]  # once for all the prompt's choices
        return opening  # type: ignore[no-any-return]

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
                self._openings[prompt].append(part := compact(self._prompt_part(prompt, event)))
                self.held += size(part)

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


def _check_size(requests: Sequence[Request], prompt_entries: int) -> None:
    params = requests[0].params
    ranks = len(params.logprob_token_ids or ()) or params.logprobs or 0
    tokens = sum(min(request.max_tokens, COUNTED_TOKENS) for request in requests)
    if (entries := params.n * (prompt_entries + tokens * (1 + ranks))) > MAX_REPLY_ENTRIES:
        raise ApiError(
            f"the reply could list {entries:,} tokens and logprobs, of at most {MAX_REPLY_ENTRIES:,}: "
            "ask for fewer choices or logprobs, or set a lower max_tokens"
        )


def _event(data: Json) -> Iterator[bytes]:
    return encode(data, b"data: ", b"\n\n")
