"""A prompt and its parameters, checked against the model and ready to run."""

import dataclasses
import hashlib
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from legato.backends.protocol import Draw
from legato.checkpoint.checkpoint import Checkpoint
from legato.engine import checks
from legato.engine.grammar import Grammar, GrammarCompiler
from legato.engine.params import SamplingParams
from legato.engine.thinking import Thinking
from legato.engine.tokenizer import Tokenizer
from legato.errors import InputError

Prompt = str | Mapping[str, str | Sequence[int]]

_NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_GREEDY_BELOW = 1e-5  # dividing logits by a smaller temperature could overflow float32
_HOTTEST = 1e9  # as good as uniform; the inverse of a far larger one is 0 in float32, which means greedy


class TooLongError(InputError):
    """A prompt and its reply do not fit the context."""


@dataclass(frozen=True, eq=False)
class Request:
    prompt: str | None  # None if it was given as token ids
    prompt_token_ids: list[int]
    max_tokens: int  # 0 if the prompt is only scored
    params: SamplingParams  # a copy, with the model's defaults filled in
    draw: Draw  # of the first choice
    grammar: Grammar | None  # each choice follows a copy
    tokenizer: Tokenizer | None
    cache_salt: str = ""  # requests share cached pages only if their salts are equal
    thinking: Thinking | None = None
    markers: frozenset[str] = frozenset()  # special tokens that the text keeps despite skip_special_tokens

    def draw_for(self, choice: int) -> Draw:
        """Seeds are hashed, not counted up, so that no choice repeats the reply to a neighbouring seed."""
        if choice == 0:
            return self.draw
        digest = hashlib.blake2b(f"{self.draw.seed} {choice}".encode(), digest_size=8).digest()
        return dataclasses.replace(self.draw, seed=int.from_bytes(digest))


class RequestBuilder:
    """Knows what one model accepts, and what it assumes where the caller is silent."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer | None, max_model_len: int) -> None:
        self._tokenizer = tokenizer
        self._max_model_len = max_model_len
        self._vocab = checkpoint.spec.vocab
        self._vocab_limit = min(self._vocab, tokenizer.id_limit) if tokenizer else self._vocab
        self._end_tokens = {*checkpoint.end_tokens, *(tokenizer.end_tokens if tokenizer else ())}
        self._defaults: dict[str, Any] = {**_NEUTRAL, **checkpoint.sampling_defaults}
        self._grammars = GrammarCompiler(tokenizer, self._vocab, self._end_tokens) if tokenizer else None

    def from_prompt(self, prompt: object, params: SamplingParams | None, score_only: bool = False) -> Request:
        match prompt:
            case {"prompt_token_ids": token_ids}:
                text = None
            case "" | {"prompt": ""}:
                raise InputError("the prompt is empty")
            case str(text) | {"prompt": str(text)}:
                token_ids = self._encode(text, add_special_tokens=True)
            case _:
                raise checks.must_be(
                    "a prompt", 'a string or a dict with "prompt" or "prompt_token_ids"', prompt
                )
        salt = prompt.get("cache_salt") if isinstance(prompt, Mapping) else None
        if not isinstance(salt, str | None):
            raise checks.must_be("cache_salt", "a string", salt)
        return dataclasses.replace(self._build(text, token_ids, params, score_only), cache_salt=salt or "")

    def from_chat(
        self, messages: object, params: SamplingParams | None, tools: object, variables: object
    ) -> Request:
        text = self._text().render_chat(messages, tools, variables)
        # The template writes BOS itself, if the model wants one.
        return self._build(text, self._encode(text, add_special_tokens=False), params)

    def check_prompt(self, token_ids: object, reply_tokens: int) -> list[int]:
        """The ids as a list, if they are in the vocabulary and leave room for `reply_tokens`."""
        ids = checks.token_ids("the prompt", token_ids, self._vocab)
        if not ids:
            raise InputError("the prompt is empty")
        room = self._max_model_len - len(ids)
        if room < reply_tokens:
            sizes = f"the prompt has {len(ids):,} tokens and the context holds {self._max_model_len:,}"
            if room > 0:
                sizes += f", so max_tokens can be at most {room:,}, not {reply_tokens:,}"
            raise TooLongError(f"{sizes}, which leaves no room for a reply" if room == 0 else sizes)
        return ids

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if self._text().surely_exceeds(text, self._max_model_len):
            raise TooLongError(
                f"the prompt has {len(text):,} characters, "
                f"which make more tokens than the {self._max_model_len:,} that the context holds"
            )
        return self._text().encode(text, add_special_tokens)

    def _text(self) -> Tokenizer:
        if self._tokenizer is None:
            raise InputError('this model has no tokenizer, so a prompt must be {"prompt_token_ids": [...]}')
        return self._tokenizer

    def _build(
        self, text: str | None, token_ids: object, params: SamplingParams | None, score_only: bool = False
    ) -> Request:
        params = self._with_defaults(SamplingParams() if params is None else params)
        ids = self.check_prompt(token_ids, 0 if score_only else params.max_tokens or 1)
        max_tokens = 0 if score_only else params.max_tokens or self._max_model_len - len(ids)
        if params.min_tokens > max_tokens > 0:
            raise InputError(
                f"min_tokens is {params.min_tokens:,}, and the context has room for {max_tokens:,}"
            )
        if params.stop and self._tokenizer is None:
            raise InputError("this model has no tokenizer, so use stop_token_ids instead of stop")
        draw = self._draw(params, len(ids))
        return Request(text, ids, max_tokens, params, draw, self._grammar(params), self._tokenizer)

    def _with_defaults(self, params: object) -> SamplingParams:
        """A copy, checked anew, since the caller may have changed a field after making it."""
        if not isinstance(params, SamplingParams):
            raise checks.must_be("sampling_params", "a SamplingParams", params)
        unset = {name: value for name, value in self._defaults.items() if getattr(params, name) is None}
        return dataclasses.replace(params, **unset)

    def _draw(self, params: SamplingParams, prompt_length: int) -> Draw:
        temperature, top_k = params.temperature or 0.0, params.top_k or 0
        stop_tokens = set(checks.token_ids("stop_token_ids", params.stop_token_ids or (), self._vocab))
        if params.structured_outputs or not params.ignore_eos:  # nothing can follow a grammar's end
            stop_tokens |= self._end_tokens
        checks.token_ids("logit_bias", [*(params.logit_bias or ())], self._vocab)
        return Draw(
            vocab_limit=self._vocab_limit,
            temperature=min(temperature, _HOTTEST) if temperature >= _GREEDY_BELOW else 0.0,
            seed=secrets.randbits(64) if params.seed is None else params.seed % 2**64,
            stop_tokens=tuple(sorted(stop_tokens)),
            top_k=top_k if 0 < top_k < self._vocab_limit else 0,
            top_p=params.top_p or 1.0,
            min_p=params.min_p or 0.0,
            repetition_penalty=params.repetition_penalty or 1.0,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            logit_bias=params.logit_bias or {},
            min_position=prompt_length - 1 + params.min_tokens if params.min_tokens else 0,
            logprobs=params.logprobs,
        )

    def _grammar(self, params: SamplingParams) -> Grammar | None:
        if params.structured_outputs is None:
            return None
        if self._grammars is None:
            raise InputError("this model has no tokenizer, which structured output needs")
        if params.min_tokens:
            raise InputError(
                "min_tokens cannot be kept with structured output, where the grammar ends the reply"
            )
        return self._grammars.compile(params.structured_outputs)
