"""What a caller asks for: a prompt, how its reply is sampled, and when that ends."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NotRequired, TypedDict

from legato.errors import InputError, checks
from legato.plan.abi import MAX_LOGPROB_TOKEN_IDS, MAX_LOGPROBS

_MAX_CHOICES = 1024
_MAX_BIAS = 100
_MAX_BAD_WORDS, _MAX_BAD_WORD_LENGTH = 1024, 256


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: Sequence[int]
    cache_salt: NotRequired[str]


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """The form that a reply must take. Give exactly one field."""

    json: str | Mapping[str, Any] | None = None  # a JSON schema
    json_object: bool | None = False  # any JSON object
    choice: Sequence[str] | None = None  # one of these texts
    regex: str | None = None  # which the whole reply matches
    grammar: str | None = None  # in GBNF, or in llguidance's dialect of Lark

    def __post_init__(self) -> None:
        if not isinstance(self.json, str | Mapping | None):
            raise checks.must_be("json", "a JSON schema, as a dict or a string", self.json)
        if self.json_object is not None:
            checks.flag("json_object", self.json_object)
        if self.choice is not None and not _texts("choice", self.choice):
            raise InputError("choice must have at least one text")
        for name in ("regex", "grammar"):
            if (value := getattr(self, name)) is not None:
                _text(name, value)
        forms = self.json, self.json_object or None, self.choice, self.regex, self.grammar
        if sum(form is not None for form in forms) != 1:
            raise InputError(
                "structured output needs exactly one of json, json_object, choice, regex and grammar"
            )


@dataclass(kw_only=True)
class SamplingParams:
    """`temperature`, the filters and the penalties, left as None, come from generation_config.json.

    Where that file is silent too, the model's own distribution is sampled: temperature 1, no filter.
    """

    n: int = 1
    temperature: float | None = None  # 0 is greedy
    top_p: float | None = None  # 1 is off, and 0 is greedy
    top_k: int | None = None  # 0 or -1 is off
    min_p: float | None = None  # 0 is off
    seed: int | None = None  # None or -1 draws a new one for each request
    repetition_penalty: float | None = None  # 1 is off
    presence_penalty: float | None = None  # 0 is off
    frequency_penalty: float | None = None  # 0 is off
    logit_bias: Mapping[int, float] | None = None
    bad_words: Sequence[str] | None = None  # the reply never completes the tokens of one of these
    max_tokens: int | None = 16  # None runs to the end of the context
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False  # and the text of a stop token
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # False refuses a tokenizer that would write any
    logprobs: int | None = None  # how many of the likeliest tokens to report beside the chosen one
    logprob_token_ids: Sequence[int] | None = None  # the tokens to report in place of the likeliest
    prompt_logprobs: int | None = None
    structured_outputs: StructuredOutputsParams | None = None
    thinking_token_budget: int | None = None  # -1 is no limit
    truncate_prompt_tokens: int | None = None  # keep so many; -1 keeps what fits beside `max_tokens`
    truncation_side: Literal["left", "right"] = "left"  # where tokens are dropped
    add_special_tokens: bool | None = None  # such as BOS; None adds them to a text, and not to a chat

    def __post_init__(self) -> None:
        self._check_sampling()
        self._check_adjustments()
        self._check_ending()
        self._check_output()
        self._check_prompt()

    def _check_sampling(self) -> None:
        self.n = checks.integer("n", self.n, 1, _MAX_CHOICES)
        if self.temperature is not None:
            self.temperature = checks.number("temperature", self.temperature, 0)
        if self.top_p is not None:
            self.top_p = checks.number("top_p", self.top_p, 0, 1)
        if self.top_k is not None:
            self.top_k = checks.integer("top_k", self.top_k, -1)
        if self.min_p is not None:
            self.min_p = checks.number("min_p", self.min_p, 0, 1)
        if self.seed is not None:
            self.seed = None if (seed := checks.integer("seed", self.seed)) == -1 else seed

    def _check_adjustments(self) -> None:
        if self.repetition_penalty is not None:
            self.repetition_penalty = checks.number(
                "repetition_penalty", self.repetition_penalty, 0.001, 1000
            )
        if self.presence_penalty is not None:
            self.presence_penalty = checks.number("presence_penalty", self.presence_penalty, -2, 2)
        if self.frequency_penalty is not None:
            self.frequency_penalty = checks.number("frequency_penalty", self.frequency_penalty, -2, 2)
        if self.logit_bias is not None:
            if not isinstance(self.logit_bias, Mapping):
                raise checks.must_be("logit_bias", "a dict from token ids to numbers", self.logit_bias)
            tokens = checks.integers("the keys of logit_bias", [*self.logit_bias])
            biases = (
                checks.number("a logit_bias", b, -_MAX_BIAS, _MAX_BIAS) for b in self.logit_bias.values()
            )
            self.logit_bias = dict(zip(tokens, biases, strict=True))
        if self.bad_words is not None:
            self.bad_words = words = _texts("bad_words", self.bad_words)
            if len(words) > _MAX_BAD_WORDS or not all(
                0 < len(w.lstrip()) <= _MAX_BAD_WORD_LENGTH for w in words
            ):
                limits = (
                    f"at most {_MAX_BAD_WORDS} words, not blank, of up to {_MAX_BAD_WORD_LENGTH} characters"
                )
                raise checks.must_be("bad_words", limits, words)

    def _check_ending(self) -> None:
        if self.max_tokens is not None:
            self.max_tokens = checks.integer("max_tokens", self.max_tokens, 1)
        self.min_tokens = checks.integer("min_tokens", self.min_tokens, 0, self.max_tokens)
        if self.stop is not None:
            stop = [self.stop] if isinstance(self.stop, str) else self.stop
            if not isinstance(stop, Sequence) or not all(isinstance(text, str) and text for text in stop):
                raise checks.must_be("stop", "a non-empty string or a list of them", self.stop)
            self.stop = list(stop)
        if self.stop_token_ids is not None:
            self.stop_token_ids = checks.integers("stop_token_ids", self.stop_token_ids)
        checks.flag("ignore_eos", self.ignore_eos)
        if self.thinking_token_budget is not None:
            budget = checks.integer("thinking_token_budget", self.thinking_token_budget, -1)
            self.thinking_token_budget = None if budget == -1 else budget

    def _check_output(self) -> None:
        for name in ("include_stop_str_in_output", "skip_special_tokens", "spaces_between_special_tokens"):
            checks.flag(name, getattr(self, name))
        if self.logprob_token_ids is not None:
            self.logprob_token_ids = named = checks.integers("logprob_token_ids", self.logprob_token_ids)
            if len(named) > MAX_LOGPROB_TOKEN_IDS:
                raise InputError(
                    f"logprob_token_ids must be at most {MAX_LOGPROB_TOKEN_IDS} ids, not {len(named):,}"
                )
        if self.logprobs is not None:
            most = max(MAX_LOGPROBS, len(self.logprob_token_ids or ()))  # vLLM's callers give their number
            self.logprobs = checks.integer("logprobs", self.logprobs, 0, most)
        if self.prompt_logprobs is not None:
            self.prompt_logprobs = checks.integer("prompt_logprobs", self.prompt_logprobs, 0, MAX_LOGPROBS)
        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            raise checks.must_be("structured_outputs", "a StructuredOutputsParams", self.structured_outputs)

    def _check_prompt(self) -> None:
        if self.truncate_prompt_tokens is not None:
            self.truncate_prompt_tokens = checks.integer(
                "truncate_prompt_tokens", self.truncate_prompt_tokens, -1
            )
            if not self.truncate_prompt_tokens:
                raise checks.must_be("truncate_prompt_tokens", "above 0, or -1 for what fits", 0)
        checks.one_of("truncation_side", self.truncation_side, ("left", "right"))
        if self.add_special_tokens is not None:
            checks.flag("add_special_tokens", self.add_special_tokens)


def _text(name: str, value: object) -> str:
    if isinstance(value, str):
        with suppress(UnicodeEncodeError):
            value.encode()
            return value
    raise checks.must_be(name, "a string of valid Unicode", value)


def _texts(name: str, values: object) -> list[str]:
    if not isinstance(values, list | tuple):
        raise checks.must_be(name, "a list of strings", values)
    return [_text(f"each of {name}", value) for value in values]
