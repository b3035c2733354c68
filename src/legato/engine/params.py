"""How a reply is sampled, and when it ends."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from legato.errors import InputError, checks
from legato.plan.abi import MAX_LOGPROB_TOKEN_IDS, MAX_LOGPROBS

_MAX_CHOICES = 1024
_MAX_BIAS = 100


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """The form that a reply must take. Give exactly one field."""

    json: str | Mapping[str, Any] | None = None  # a JSON schema
    json_object: bool = False  # any JSON object
    grammar: str | None = None  # in llguidance's dialect of Lark

    def __post_init__(self) -> None:
        if not isinstance(self.json, str | Mapping | None):
            raise checks.must_be("json", "a JSON schema, as a dict or a string", self.json)
        if not isinstance(self.grammar, str | None):
            raise checks.must_be("grammar", "a string", self.grammar)
        checks.flag("json_object", self.json_object)
        if (self.json is not None) + self.json_object + (self.grammar is not None) != 1:
            raise InputError("structured output needs exactly one of json, json_object and grammar")


@dataclass(kw_only=True)
class SamplingParams:
    """`temperature`, the filters and `repetition_penalty`, left as None, come from generation_config.json.

    Where that file is silent too, the model's own distribution is sampled: temperature 1, no filter.
    """

    n: int = 1
    temperature: float | None = None  # 0 is greedy
    top_p: float | None = None  # 1 is off
    top_k: int | None = None  # 0 or -1 is off
    min_p: float | None = None  # 0 is off
    seed: int | None = None  # None draws a new one for each request
    repetition_penalty: float | None = None  # 1 is off
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    max_tokens: int | None = 16  # None runs to the end of the context
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None  # how many of the likeliest tokens to report beside the chosen one
    logprob_token_ids: Sequence[int] | None = None  # the tokens to report in place of the likeliest
    prompt_logprobs: int | None = None
    structured_outputs: StructuredOutputsParams | None = None
    thinking_token_budget: int | None = None  # -1 is no limit

    def __post_init__(self) -> None:
        self._check_sampling()
        self._check_adjustments()
        self._check_ending()
        self._check_output()

    def _check_sampling(self) -> None:
        self.n = checks.integer("n", self.n, 1, _MAX_CHOICES)
        if self.temperature is not None:
            self.temperature = checks.number("temperature", self.temperature, 0)
        if self.top_p is not None:
            self.top_p = checks.positive("top_p", self.top_p, 1)
        if self.top_k is not None:
            self.top_k = checks.integer("top_k", self.top_k, -1)
        if self.min_p is not None:
            self.min_p = checks.number("min_p", self.min_p, 0, 1)
        if self.seed is not None:
            self.seed = checks.integer("seed", self.seed)

    def _check_adjustments(self) -> None:
        if self.repetition_penalty is not None:
            self.repetition_penalty = checks.number(
                "repetition_penalty", self.repetition_penalty, 0.001, 1000
            )
        self.presence_penalty = checks.number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = checks.number("frequency_penalty", self.frequency_penalty, -2, 2)
        if self.logit_bias is not None:
            if not isinstance(self.logit_bias, Mapping):
                raise checks.must_be("logit_bias", "a dict from token ids to numbers", self.logit_bias)
            tokens = checks.integers("the keys of logit_bias", [*self.logit_bias])
            biases = (
                checks.number("a logit_bias", b, -_MAX_BIAS, _MAX_BIAS) for b in self.logit_bias.values()
            )
            self.logit_bias = dict(zip(tokens, biases, strict=True))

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
        checks.flag("skip_special_tokens", self.skip_special_tokens)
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
