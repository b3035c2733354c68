"""A prompt and its parameters, checked against the model and ready to run."""

import dataclasses
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from legato.backends.protocol import Draw
from legato.checkpoint.checkpoint import Checkpoint
from legato.engine import checks
from legato.engine.params import SamplingParams
from legato.engine.tokenizer import Tokenizer
from legato.errors import InputError

Prompt = str | Mapping[str, Sequence[int]]

_NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
_GREEDY_BELOW = 1e-5  # dividing logits by a smaller temperature could overflow float32


@dataclass(frozen=True)
class Filters:
    top_k: int
    top_p: float
    min_p: float


@dataclass(eq=False)
class Request:
    prompt: str | None
    prompt_token_ids: list[int]
    max_tokens: int
    draw: Draw
    filters: Filters | None  # None if no token is ruled out
    stop: Sequence[str]
    stop_token_ids: Sequence[int]  # the caller's; the draw also has the model's end tokens
    token_ids: list[int] = field(default_factory=list)  # generated so far
    pages: list[int] = field(default_factory=list)  # if any, they hold the KV of all before `position`

    @property
    def position(self) -> int:
        """Where the newest token stands. It is the next input."""
        return len(self.prompt_token_ids) + len(self.token_ids) - 1

    @property
    def tokens_left(self) -> int:
        return self.max_tokens - len(self.token_ids)


class RequestBuilder:
    """Knows what one model accepts, and what it assumes where the caller is silent."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer | None, max_model_len: int) -> None:
        self._tokenizer = tokenizer
        self._max_model_len = max_model_len
        self._vocab = checkpoint.spec.vocab
        self._vocab_limit = min(self._vocab, tokenizer.id_limit) if tokenizer else self._vocab
        self._end_tokens = {*checkpoint.end_tokens, *(tokenizer.end_tokens if tokenizer else ())}
        self._defaults: dict[str, Any] = {**_NEUTRAL, **checkpoint.sampling_defaults}

    def from_prompt(self, prompt: object, params: SamplingParams | None) -> Request:
        match prompt:
            case "":
                raise InputError("the prompt is empty")
            case str(text):
                return self._build(text, self._text().encode(text, add_special_tokens=True), params)
            case {"prompt_token_ids": token_ids}:
                return self._build(None, token_ids, params)
        raise checks.must_be("a prompt", 'a string or {"prompt_token_ids": [...]}', prompt)

    def from_chat(
        self, messages: object, params: SamplingParams | None, variables: Mapping[str, Any] | None
    ) -> Request:
        text = self._text().render_chat(messages, variables or {})
        # The template writes BOS itself, if the model wants one.
        return self._build(text, self._text().encode(text, add_special_tokens=False), params)

    def check_prompt(self, token_ids: object, reply_tokens: int) -> list[int]:
        """The ids as a list, if they are in the vocabulary and leave room for `reply_tokens`."""
        ids = checks.token_ids("the prompt", token_ids, self._vocab)
        if not ids:
            raise InputError("the prompt is empty")
        room = self._max_model_len - len(ids)
        if room < reply_tokens:
            sizes = f"the prompt has {len(ids):,} tokens and the context holds {self._max_model_len:,}"
            if room > 0:
                raise InputError(f"{sizes}, so max_tokens can be at most {room:,}, not {reply_tokens:,}")
            raise InputError(f"{sizes}, which leaves no room for a reply" if room == 0 else sizes)
        return ids

    def _text(self) -> Tokenizer:
        if self._tokenizer is None:
            raise InputError('this model has no tokenizer, so a prompt must be {"prompt_token_ids": [...]}')
        return self._tokenizer

    def _build(self, text: str | None, token_ids: object, params: SamplingParams | None) -> Request:
        params = self._with_defaults(SamplingParams() if params is None else params)
        ids = self.check_prompt(token_ids, params.max_tokens or 1)
        max_tokens = params.max_tokens or self._max_model_len - len(ids)
        stop = params.stop or ()
        if stop and self._tokenizer is None:
            raise InputError("this model has no tokenizer, so use stop_token_ids instead of stop")
        stop_token_ids = checks.token_ids("stop_token_ids", params.stop_token_ids or (), self._vocab)
        draw = self._draw(params)
        filters = self._filters(params) if draw.temperature else None
        return Request(text, ids, max_tokens, draw, filters, stop, stop_token_ids)

    def _with_defaults(self, params: object) -> SamplingParams:
        """A copy, checked anew, since the caller may have changed a field after making it."""
        if not isinstance(params, SamplingParams):
            raise checks.must_be("sampling_params", "a SamplingParams", params)
        unset = {name: value for name, value in self._defaults.items() if getattr(params, name) is None}
        return dataclasses.replace(params, **unset)

    def _draw(self, params: SamplingParams) -> Draw:
        temperature = params.temperature or 0.0
        stop_tokens = {*(params.stop_token_ids or ()), *(() if params.ignore_eos else self._end_tokens)}
        return Draw(
            vocab_limit=self._vocab_limit,
            temperature=temperature if temperature >= _GREEDY_BELOW else 0.0,
            seed=secrets.randbits(64) if params.seed is None else params.seed % 2**64,
            stop_tokens=tuple(sorted(stop_tokens)),
        )

    def _filters(self, params: SamplingParams) -> Filters | None:
        top_k = params.top_k if params.top_k and 0 < params.top_k < self._vocab_limit else 0
        filters = Filters(top_k, params.top_p or 1.0, params.min_p or 0.0)
        return None if filters == Filters(0, 1.0, 0.0) else filters
