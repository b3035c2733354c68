"""What the replies to chats and completions share: the envelope, the choices' ends, and usage."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from typing import ClassVar, assert_never

from pydantic_core import to_json

from legato.engine.events import FinishEvent, PromptEvent, TokenEvent
from legato.engine.request import Request
from legato.errors import InputError
from legato.server.dialects.encoding import compact, encode, join, size
from legato.server.dialects.openai.errors import error_body
from legato.server.dialects.openai.fields import GenerationBody
from legato.server.dialects.openai.logprobs import TokenNames, ranked_logprobs
from legato.server.http.body import Json
from legato.server.http.errors import HttpError
from legato.server.http.generation import Batch
from legato.server.http.limits import COUNTED_TOKENS, MAX_REPLY_ENTRIES

_LOOSE_PARTS = 32  # of a whole reply's choice, before they are joined to save memory


class OpenAiTranslation(ABC):
    """An event becomes a part of a choice. A stream sends the parts, and a whole reply joins them."""

    id_prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]
    blocks = False
    ignored: Collection[str] = ()

    def __init__(
        self,
        body: GenerationBody,
        model: str,
        requests: Sequence[Request],
        prompt_entries: int = 0,
        once: int = 0,
    ) -> None:
        """`prompt_entries` are the prompts' tokens and logprobs that each choice lists; `once`, the reply."""
        _check_size(requests, prompt_entries, once)
        self.requests: Sequence[Request] = [request.with_priority(body.priority) for request in requests]
        self.choices = body.n * len(requests)
        self.streamed = body.stream
        self.held = 0
        self._n = body.n
        self._with_token_ids = body.return_token_ids
        self._with_prompt_logprobs = body.prompt_logprobs is not None
        self._names = TokenNames(requests[0].token_bytes, body.return_tokens_as_token_ids)
        self._stream_options = body.stream_options
        envelope = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_kind if body.stream else self.whole_kind,
            "created": int(time.time()),
            "model": model,
        }
        self._envelope = b"".join(encode(envelope)).removesuffix(b"}")  # encoded once
        self._head = self._envelope + b',"choices":['
        self._last_tokens: dict[int, Json | None] = {}  # each goes out with its choice's finish_reason
        self._begun: set[int] = set()  # in a stream
        self._joined: defaultdict[int, list[Json]] = defaultdict(list)  # in a whole reply, by choice
        self._loose: defaultdict[int, list[Json]] = defaultdict(list)  # the parts after those
        self._openings: defaultdict[int, list[Json]] = defaultdict(list)  # what is said of each prompt
        self._prompt_tokens = sum(request.prompt_length for request in requests)
        self._cached_tokens = [0] * len(requests)
        self._completion_tokens = 0
        self._drafted = self._accepted = 0  # by the choices that have finished

    @abstractmethod
    def _part(self, index: int, event: TokenEvent | FinishEvent) -> Json | None:
        """What the event adds to choice `index`."""

    def _whole_choice(self, choice: Json) -> Json:
        return choice

    def _about_prompt(self, request: Request) -> Json:
        """What is said of a prompt before any of its logprobs is known. The first token has none."""
        part: Json = {"prompt_logprobs": [None]} if self._with_prompt_logprobs else {}
        return part | {"prompt_token_ids": request.prompt_token_ids} if self._with_token_ids else part

    def _prompt_part(self, prompt: int, event: PromptEvent) -> Json:
        """What the next positions of a prompt add to that."""
        if not self._with_prompt_logprobs:
            return {}
        spell = tokenizer.token_text if (tokenizer := self.requests[prompt].tokenizer) else None
        return {"prompt_logprobs": [ranked_logprobs(packed.unpack(), spell) for packed in event.packed]}

    def _start(self) -> Iterator[bytes]:
        """The JSON of a whole reply, up to its first choice."""
        yield self._head

    def take(self, events: Batch) -> Iterable[bytes]:
        if self.streamed:
            return chain.from_iterable([self._chunk(part) for part in self._parts(events)])
        for part in self._parts(events):
            self._keep(part)
        return ()

    def whole(self) -> Iterator[bytes]:
        yield from self._start()
        for index in range(self.choices):
            choice = self._whole_choice(join([self._opening(index), *self._joined.pop(index)]))
            yield from encode(choice, b"," if index else b"")
        yield from encode(self._usage(), b'],"usage":', b"}")

    def closing(self, error: HttpError | None) -> bytes:
        for kept in (self._joined, self._loose, self._openings):
            kept.clear()
        last: Iterable[bytes] = ()
        if error:
            last = encode(error_body(error), b"data: ", b"\n\n")
        elif self._stream_options.include_usage:
            last = encode(self._usage(), b'data: %b],"usage":' % self._head, b"}\n\n")
        return b"".join([*last, b"data: [DONE]\n\n"])

    def _chunk(self, part: Json) -> Iterator[bytes]:
        if self._openings and part["index"] not in self._begun:
            self._begun.add(part["index"])
            part = join([self._opening(part["index"]), part])
        usage = b""
        if self._stream_options.include_usage:
            so_far = self._usage() if self._stream_options.continuous_usage_stats else None
            usage = b',"usage":' + to_json(so_far)
        return self._event(part, b"]%b}\n\n" % usage)

    def _event(self, part: Json, end: bytes) -> Iterator[bytes]:
        return encode(part, b"data: " + self._head, end)

    def _keep(self, part: Json) -> None:
        loose = self._loose[part["index"]]
        loose.append(part | {key: compact(part[key]) for key in ("logprobs", "token_ids") if part.get(key)})
        if len(loose) == _LOOSE_PARTS or part["finish_reason"]:
            self._joined[part["index"]].append(joined := join(loose))
            self.held += size(joined)
            loose.clear()

    def _opening(self, index: int) -> Json | None:
        if not (parts := self._openings.get(index // self._n)):
            return None
        parts[:] = [opening := join(parts)]  # once for all the prompt's choices
        return opening  # type: ignore[no-any-return]

    def _parts(self, events: Batch) -> Iterator[Json]:
        for prompt, event in events:
            match event:
                case TokenEvent():
                    index = prompt * self._n + event.choice
                    self._completion_tokens += 1
                    part = self._part(index, event)
                    if event.last:
                        self._last_tokens[index] = part
                    elif part is not None:
                        yield {"index": index, "logprobs": None, "finish_reason": None, **part}
                case FinishEvent():
                    index = prompt * self._n + event.choice
                    self._cached_tokens[prompt] = event.usage.cached_tokens
                    self._drafted += event.acceptance.drafted
                    self._accepted += event.acceptance.accepted
                    end = join([self._last_tokens.pop(index, None), self._part(index, event)])
                    yield {"index": index, "logprobs": None, "stop_reason": event.stop_reason, **end}
                case PromptEvent():
                    self._openings[prompt].append(opening := compact(self._prompt_part(prompt, event)))
                    self.held += size(opening)
                case _:
                    assert_never(event)

    def _token_ids(self, event: TokenEvent) -> Json:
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


def listed_of_prompt(request: Request, body: GenerationBody, echo: bool = False) -> int:
    """The tokens and logprobs of a prompt that the reply lists."""
    if not (echo or body.return_token_ids or body.prompt_logprobs is not None):
        return 0
    return request.prompt_length * (1 + (request.params.prompt_logprobs or 0))


def _check_size(requests: Sequence[Request], prompt_entries: int, once: int) -> None:
    params = requests[0].params
    listed = len(params.logprob_token_ids or ()) or params.logprobs or 0
    tokens = sum(min(request.max_tokens, COUNTED_TOKENS) for request in requests)
    if (entries := once + params.n * (prompt_entries + tokens * (1 + listed))) > MAX_REPLY_ENTRIES:
        raise InputError(
            f"the reply could list {entries:,} tokens and logprobs, of at most {MAX_REPLY_ENTRIES:,}: "
            "ask for fewer choices or logprobs, or set a lower max_tokens"
        )
