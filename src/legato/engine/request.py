"""A prompt and its parameters, checked against the model and ready to run."""

import dataclasses
import hashlib
import logging
import math
import random
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from legato.backends.protocol import SamplingMetadata
from legato.checkpoint.checkpoint import Checkpoint
from legato.config import EngineConfig
from legato.engine.bad_words import BadWords, Words
from legato.engine.params import SamplingParams, TextPrompt, TokensPrompt
from legato.engine.prompts.conventions import TAGS, thinking_of
from legato.engine.prompts.reply_start import thinking_after
from legato.engine.prompts.tokenizer import Tokenizer
from legato.engine.prompts.truncation import Truncation, special_tokens
from legato.engine.structured.grammar import Grammar, GrammarCompiler
from legato.engine.thinking import CLOSER, OPENER, Thinking
from legato.errors import InputError, TooLongError, checks

_log = logging.getLogger("legato")

Prompt = str | TextPrompt | TokensPrompt | Mapping[str, str | Sequence[int]]

NEUTRAL: dict[str, Any] = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
NEUTRAL |= {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}

_NOT_TEXT = ("multi_modal_data", "prompt_embeds")
_GREEDY_BELOW = 1e-5  # dividing logits by a smaller temperature could overflow float32
_HOTTEST = 1e9  # as good as uniform; the inverse of a far larger one is 0 in float32, which means greedy


@dataclass(frozen=True, eq=False)
class Request:
    prompt: (
        str | None
    )  # None if it was given as token ids; a text that was truncated is None too, but not a chat
    packed_prompt: "array[int]"  # its token ids. Copying a long list would delay the first token.
    max_tokens: int  # 0 if the prompt is only scored
    params: SamplingParams  # a copy, with the model's defaults filled in
    sampling: SamplingMetadata  # of the first choice
    grammar: Grammar | None  # each choice follows a copy
    tokenizer: Tokenizer | None
    end_tokens: frozenset[int] = frozenset()  # the model's own
    bad_words: BadWords | None = None
    cache_salt: str = ""  # requests share cached pages and grammars only if their salts are equal
    thinking: Thinking | None = None
    markers: frozenset[str] = frozenset()  # special tokens that the text keeps despite skip_special_tokens
    # Of a chat: where the reply's header begins, and so where the next turn's prompt may part from this one.
    generation_prompt_start: int | None = None
    priority: int = 0  # of one caller's requests, the lowest is started first and preempted last
    caller: str = ""

    @cached_property
    def prompt_token_ids(self) -> list[int]:
        return self.packed_prompt.tolist()

    @property
    def prompt_length(self) -> int:
        return len(self.packed_prompt)

    @cached_property
    def token_text(self) -> Callable[[int], str] | None:
        """Bound once, since each position's logprobs hold it."""
        return self.tokenizer.token_text if self.tokenizer else None

    def with_priority(self, priority: object) -> "Request":
        plain = checks.integer("priority", priority)
        return self if plain == self.priority else dataclasses.replace(self, priority=plain)

    def token_bytes(self, token: int) -> bytes:
        return self.tokenizer.token_bytes(token, skip_special=False) if self.tokenizer else b""

    def sampling_for(self, choice: int) -> SamplingMetadata:
        """Seeds are hashed, not counted up, so that no choice repeats the reply to a neighbouring seed."""
        if choice == 0:
            return self.sampling
        digest = hashlib.blake2b(f"{self.sampling.seed} {choice}".encode(), digest_size=8).digest()
        return dataclasses.replace(self.sampling, seed=int.from_bytes(digest))


class RequestBuilder:
    """Knows what one model accepts, and what it assumes where the caller is silent."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer | None,
        max_model_len: int,
        config: EngineConfig,
        most_tokens: int | None,
    ) -> None:
        """`most_tokens` cuts every reply short."""
        self._most_tokens = most_tokens or max_model_len
        self._variables = config.default_chat_template_kwargs or {}
        self._seeds = random.SystemRandom() if config.seed is None else random.Random(config.seed)
        self._processed = config.logprobs_mode == "processed_logprobs"
        self._tokenizer = tokenizer
        self._max_model_len = max_model_len
        self._vocab = checkpoint.spec.vocab
        self._vocab_limit = min(self._vocab, tokenizer.id_limit) if tokenizer else self._vocab
        self._end_tokens = checkpoint.end_tokens.union(tokenizer.end_tokens if tokenizer else ())
        self._defaults: dict[str, Any] = {**NEUTRAL, **checkpoint.sampling_defaults}
        self._grammars = GrammarCompiler(tokenizer, self._vocab, self._end_tokens) if tokenizer else None
        self._rules = checkpoint.generation_rules
        self._bad_words = Words(self._rules.bad_words)
        if keys := ", ".join(self._rules.not_applied):
            _log.warning(f"these settings of the model's generation_config.json are not applied: {keys}")

    def from_prompt(self, prompt: object, params: SamplingParams | None, score_only: bool = False) -> Request:
        params = self._with_defaults(params)
        truncation = Truncation(params, self._max_model_len, score_only)
        match prompt:
            case {"prompt_token_ids": given}:
                text, token_ids = None, given
                if params.truncate_prompt_tokens is not None:
                    token_ids = truncation.apply(checks.integers("the prompt", given))
            case "" | {"prompt": ""}:
                raise InputError("the prompt is empty")
            case str(text) | {"prompt": str(text)}:
                tokenizer, special = self._text(), params.add_special_tokens is not False
                with truncation.reading() as most:
                    whole = tokenizer.encode_prompt(text, most, special)
                token_ids = truncation.apply(whole, tokenizer if special else None)
                text = text if len(token_ids) == len(whole) else None
            case _:
                raise checks.must_be(
                    "a prompt", 'a string or a dict with "prompt" or "prompt_token_ids"', prompt
                )
        if isinstance(prompt, Mapping) and (
            media := [key for key in _NOT_TEXT if prompt.get(key) is not None]
        ):
            raise InputError(f"a prompt is text or token ids, so it cannot have {media[0]}")
        salt = prompt.get("cache_salt") if isinstance(prompt, Mapping) else None
        request = self._build(text, token_ids, params, salt, score_only)
        if request.params.thinking_token_budget is None:
            return request
        text = text or b"".join(map(request.token_bytes, request.packed_prompt)).decode(errors="replace")
        if text.rstrip().endswith(CLOSER):
            return request
        return dataclasses.replace(
            request, thinking=_thinking(request, TAGS, text.rfind(OPENER) > text.rfind(CLOSER))
        )

    def from_chat(
        self, messages: Any, params: SamplingParams | None, tools: object, variables: Any, salt: object = None
    ) -> Request:
        tokenizer, params = self._text(), self._with_defaults(params)
        if isinstance(variables, Mapping | None):  # any other is refused below
            variables = {**self._variables, **(variables or {})}
        truncation = Truncation(params, self._max_model_len, score_only=False)
        with truncation.reading() as most:
            text, token_ids = tokenizer.encode_chat(messages, tools, variables, most)
        if params.add_special_tokens:
            before, after = special_tokens(tokenizer)
            token_ids = [*before, *token_ids, *after]
        token_ids = truncation.apply(token_ids, tokenizer if params.add_special_tokens else None)
        request = self._build(text, token_ids, params, salt)
        tags = thinking_of(tokenizer.inner.chat_template)
        thinking = thinking_after(
            _thinking(request, tags or TAGS), tokenizer.inner, text, messages, variables
        )
        if thinking and not (tags or thinking.begun or thinking.budget is not None):
            thinking = None
        return dataclasses.replace(
            request,
            thinking=thinking,
            markers=frozenset(thinking.markers if thinking else ()),
            generation_prompt_start=tokenizer.generation_prompt_start(token_ids, variables),
        )

    def check_prompt(self, token_ids: object, reply_tokens: int) -> "array[int]":
        """The ids, if all are in the vocabulary and `reply_tokens` fit too."""
        ids = checks.packed_token_ids("the prompt", token_ids, self._vocab)
        if not ids:
            raise InputError("the prompt is empty")
        room = self._max_model_len - len(ids)
        if room < reply_tokens:
            sizes = f"the prompt has {len(ids):,} tokens and the context holds {self._max_model_len:,}"
            if room > 0:
                sizes += f", so max_tokens can be at most {room:,}, not {reply_tokens:,}"
            raise TooLongError(f"{sizes}, which leaves no room for a reply" if room == 0 else sizes)
        return ids

    def _text(self) -> Tokenizer:
        if self._tokenizer is None:
            raise InputError('this model has no tokenizer, so a prompt must be {"prompt_token_ids": [...]}')
        return self._tokenizer

    def _build(
        self,
        text: str | None,
        token_ids: object,
        params: SamplingParams,
        salt: object,
        score_only: bool = False,
    ) -> Request:
        if not isinstance(salt := "" if salt is None else salt, str):
            raise checks.must_be("cache_salt", "a string", salt)
        ids = self.check_prompt(token_ids, 0 if score_only else params.max_tokens or 1)
        max_tokens = 0 if score_only else params.max_tokens or self._max_model_len - len(ids)
        max_tokens = min(max_tokens, self._most_tokens)
        if params.min_tokens > max_tokens > 0:
            raise InputError(
                f"min_tokens is {params.min_tokens:,}, and the reply has room for {max_tokens:,}"
            )
        if params.stop and self._tokenizer is None:
            raise InputError("this model has no tokenizer, so use stop_token_ids instead of stop")
        if params.thinking_token_budget is not None and self._tokenizer is None:
            raise InputError("this model has no tokenizer, which thinking_token_budget needs")
        if not (params.spaces_between_special_tokens or params.skip_special_tokens):
            self._check_spacing()
        words = self._spellings(params.bad_words) if params.bad_words else []
        sampling = self._sampling(params, len(ids), {word[0] for word in words if len(word) == 1})
        longer = Words(word for word in words if len(word) > 1)
        grammar, rules = self._grammar(params, salt), self._rules
        # The model's rules of style give way to a form, which may need just what they forbid.
        no_repeat = 0 if grammar else rules.no_repeat
        forced = rules.forced_second if len(ids) == 1 and not grammar else None
        if rules.stop_strings and self._tokenizer and not (grammar or params.ignore_eos):
            params.stop = [*(params.stop or ()), *rules.stop_strings]
        bad_words = BadWords(ids, rules.suppressed_first, longer, self._bad_words, no_repeat, forced) or None
        return Request(
            text,
            ids,
            max_tokens,
            params,
            sampling,
            grammar,
            self._tokenizer,
            self._end_tokens,
            bad_words,
            salt,
        )

    def _with_defaults(self, params: object) -> SamplingParams:
        """A copy, checked anew, since the caller may have changed a field after making it."""
        params = SamplingParams() if params is None else params
        if not isinstance(params, SamplingParams):
            raise checks.must_be("sampling_params", "a SamplingParams", params)
        unset = {name: value for name, value in self._defaults.items() if getattr(params, name) is None}
        copy = object.__new__(type(params))  # `replace` would be the slowest call before a first token
        vars(copy).update(vars(params), **unset)
        copy.__post_init__()
        return copy

    def _sampling(self, params: SamplingParams, prompt_length: int, banned: set[int]) -> SamplingMetadata:
        temperature, top_k = params.temperature or 0.0, 1 if params.top_p == 0 else params.top_k or 0
        stop_tokens = set(checks.token_ids("stop_token_ids", params.stop_token_ids or (), self._vocab))
        if params.structured_outputs or not params.ignore_eos:  # nothing can follow a grammar's end
            stop_tokens |= self._end_tokens
        own_bias = params.logit_bias or {}
        checks.token_ids("logit_bias", [*own_bias], self._vocab)
        model_bias = {token: bias + own_bias.get(token, 0) for token, bias in self._rules.bias.items()}
        named = checks.token_ids("logprob_token_ids", params.logprob_token_ids or (), self._vocab)
        # Keeping one token is greedy, but for that token's processed logprob.
        greedy = temperature < _GREEDY_BELOW or (top_k == 1 and not self._processed)
        return SamplingMetadata(
            vocab_limit=self._vocab_limit,
            temperature=0.0 if greedy else min(temperature, _HOTTEST),
            seed=self._seeds.getrandbits(64) if params.seed is None else params.seed % 2**64,
            stop_tokens=tuple(sorted(stop_tokens)),
            top_k=top_k if 0 < top_k < self._vocab_limit else 0,
            top_p=params.top_p or 1.0,
            min_p=params.min_p or 0.0,
            repetition_penalty=params.repetition_penalty or 1.0,
            presence_penalty=params.presence_penalty or 0.0,
            frequency_penalty=params.frequency_penalty or 0.0,
            logit_bias={
                **own_bias,
                **model_bias,
                **dict.fromkeys(banned | self._rules.suppressed, -math.inf),
            },
            min_position=prompt_length - 1 + params.min_tokens if params.min_tokens else 0,
            logprobs=0 if named else params.logprobs,
            logprob_token_ids=named,
            processed_logprobs=self._processed,
        )

    def _spellings(self, words: Sequence[str]) -> list[list[int]]:
        """Each word's tokens at the start of a text, and after a space."""
        if not (tokenizer := self._tokenizer):
            raise InputError("this model has no tokenizer, so use logit_bias instead of bad_words")
        texts = (space + word.lstrip() for word in words for space in ("", " "))
        spellings = (tokenizer.encode(text, add_special_tokens=False) for text in texts)
        return [tokens for tokens in spellings if tokens and max(tokens) < self._vocab]

    def _check_spacing(self) -> None:
        """Byte-level BPE and SentencePiece add no space of their own, so they need nothing done."""
        if (tokenizer := self._tokenizer) and any(
            tokenizer.token_bytes(token, skip_special=False).startswith(b" ")
            for token in tokenizer.end_tokens
        ):
            raise InputError(
                "this tokenizer puts a space before each token, so spaces_between_special_tokens cannot "
                "be false; decode the reply's token ids yourself"
            )

    def _grammar(self, params: SamplingParams, salt: str) -> Grammar | None:
        if params.structured_outputs is None:
            return None
        if self._grammars is None:
            raise InputError("this model has no tokenizer, which structured output needs")
        if params.min_tokens:
            raise InputError(
                "min_tokens cannot be kept with structured output, where the grammar ends the reply"
            )
        return self._grammars.compile(params.structured_outputs, salt)


def _thinking(request: Request, tags: Thinking, begun: bool = False) -> Thinking:
    """Under a grammar, the reply's text is the answer alone."""
    budget = request.params.thinking_token_budget
    return dataclasses.replace(tags, begun=begun, budget=budget, shown=not request.grammar)
