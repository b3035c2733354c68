"""The fields of a request. Their types are checked here, and their ranges by `SamplingParams`."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from legato.engine.params import SamplingParams
from legato.plan.abi import MAX_LOGPROBS
from legato.server.errors import FieldError, UnsupportedError
from legato.server.http.limits import (
    MAX_CHOICES,
    MAX_LISTED_TOKENS,
    MAX_SALT_LENGTH,
    MAX_STOP_LENGTH,
    MAX_STOP_STRINGS,
)


def whole_number(value: Any) -> Any:
    """5.0 is an integer, as in JSON Schema."""
    return int(value) if isinstance(value, float) and abs(value) < 2**53 and value % 1 == 0 else value


FAIL_FAST = Field(fail_fast=True)  # or a long list of wrong items would make as many errors
_StopString = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
_TokenIds = Annotated[list[Annotated[int, BeforeValidator(whole_number)]], FAIL_FAST]
LogprobCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]

# Fields of OpenAI's and vLLM's that would change the reply, each with the values that ask for nothing.
Unsupported = dict[str, tuple[object, ...]]


class Fields(BaseModel):
    """Unknown fields are ignored, and null means the default."""

    model_config = ConfigDict(strict=True, frozen=True)  # frozen defaults are not copied for each request

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {name: whole_number(value) for name, value in data.items() if value is not None}


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Fields):
    definition: dict[str, Any] = Field(default={"type": "object"}, alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    def answer_schema(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.json_schema is None:
            raise FieldError("response_format", "response_format needs its json_schema")
        return self.json_schema.definition


class GenerationBody(Fields):
    """What chats and completions share."""

    unsupported: ClassVar[Unsupported] = {
        "allowed_token_ids": (),
        "bad_words": ([],),
        "ec_transfer_params": ({},),
        "guided_choice": (),
        "guided_grammar": (),
        "guided_json": (),
        "guided_regex": (),
        "guided_whitespace_pattern": (),
        "include_stop_str_in_output": (False,),
        "kv_transfer_params": ({},),
        "logits_processors": ([],),
        "priority": (0,),
        "repetition_detection": ({},),
        "return_tokens_as_token_ids": (False,),
        "structural_tag": (),
        "structured_outputs": (),
        "truncate_prompt_tokens": (),
        "use_beam_search": (False,),
        "vllm_xargs": ({},),
        "watermarking": (False,),
    }

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat()
    return_token_ids: bool = False
    best_of: int | None = None
    cache_salt: str = Field(default="", min_length=1, max_length=MAX_SALT_LENGTH)

    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, Any] = Field(default={}, max_length=MAX_LISTED_TOKENS)
    min_tokens: int = 0
    stop: Annotated[list[_StopString], FAIL_FAST] = Field(default=[], max_length=MAX_STOP_STRINGS)
    stop_token_ids: _TokenIds = Field(default=[], max_length=MAX_LISTED_TOKENS)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprob_token_ids: _TokenIds = Field(default=[])
    thinking_token_budget: int | None = None

    @classmethod
    def parse(cls, data: dict[str, Any]) -> Self:
        for name, harmless in cls.unsupported.items():
            if name in data and data[name] not in (None, *harmless):
                raise UnsupportedError(name, f"{name} is not supported")
        try:
            body = cls.model_validate(data)
        except ValidationError as errors:
            error = errors.errors(include_input=False)[0]
            param = ".".join(map(str, error["loc"]))
            raise FieldError(param, f"{param}: {error['msg']}") from None
        if body.best_of not in (None, body.n):
            raise UnsupportedError("best_of", "best_of must equal n")
        return body

    def sampling_params(self, **specific: Any) -> SamplingParams:
        if self.logprob_token_ids and specific["logprobs"] is None:
            raise FieldError("logprob_token_ids", "logprob_token_ids needs logprobs to be set")
        return SamplingParams(**{name: getattr(self, name) for name in _SAMPLING_FIELDS}, **specific)

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [] if stop == "" else [stop] if isinstance(stop, str) else stop  # forms send a blank field

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _by_token_id(cls, biases: Any) -> Any:
        return {int(token): bias for token, bias in biases.items()} if isinstance(biases, dict) else biases


_SAMPLING_FIELDS = GenerationBody.model_fields.keys() & SamplingParams.__dataclass_fields__.keys()


class CompletionBody(GenerationBody):
    unsupported: ClassVar[Unsupported] = GenerationBody.unsupported | {
        "add_special_tokens": (True,),
        "prompt_embeds": (),
        "suffix": ("",),
    }

    prompt: Any
    max_tokens: int = Field(default=16, ge=0)
    echo: bool = False
    logprobs: LogprobCount | None = None
    prompt_logprobs: LogprobCount | None = None
