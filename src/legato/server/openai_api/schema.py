"""The fields of a request. Their types are checked here, and their ranges by `SamplingParams`."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from legato.engine.params import SamplingParams, StructuredOutputsParams
from legato.plan.abi import MAX_LOGPROBS
from legato.server.errors import ApiError
from legato.server.limits import (
    MAX_CHOICES,
    MAX_LISTED_TOKENS,
    MAX_SCHEMA_CHARACTERS,
    MAX_STOP_LENGTH,
    MAX_STOP_STRINGS,
)

FAIL_FAST = Field(fail_fast=True)  # or a long list of wrong items would make as many errors
_StopString = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
LogprobCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]

# Fields of OpenAI's and vLLM's that would change the reply, each with the values that ask for nothing.
Unsupported = dict[str, tuple[object, ...]]


class Fields(BaseModel):
    """Unknown fields are ignored, null means the default, and 5.0 is an integer, as in JSON Schema."""

    model_config = ConfigDict(strict=True, frozen=True)  # frozen defaults are not copied for each request

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {
            name: int(value) if isinstance(value, float) and abs(value) < 2**53 and value % 1 == 0 else value
            for name, value in data.items()
            if value is not None
        }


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
            raise ApiError("response_format needs its json_schema", param="response_format")
        return self.json_schema.definition


class GenerationBody(Fields):
    """What chats and completions share."""

    unsupported: ClassVar[Unsupported] = {
        "allowed_token_ids": (),
        "bad_words": ([],),
        "cache_salt": (),
        "guided_choice": (),
        "guided_grammar": (),
        "guided_json": (),
        "guided_regex": (),
        "include_stop_str_in_output": (False,),
        "logits_processors": ([],),
        "priority": (0,),
        "return_tokens_as_token_ids": (False,),
        "structured_outputs": (),
        "truncate_prompt_tokens": (),
        "use_beam_search": (False,),
    }

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat()
    return_token_ids: bool = False
    best_of: int | None = None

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
    stop_token_ids: Annotated[list[int], FAIL_FAST] = Field(default=[], max_length=MAX_LISTED_TOKENS)
    ignore_eos: bool = False
    skip_special_tokens: bool = True

    @classmethod
    def parse(cls, data: dict[str, Any]) -> Self:
        for name, harmless in cls.unsupported.items():
            if data.get(name) not in (None, *harmless):
                raise ApiError(f"{name} is not supported", param=name, code="unsupported_parameter")
        try:
            body = cls.model_validate(data)
        except ValidationError as errors:
            error = errors.errors(include_input=False)[0]
            param = ".".join(map(str, error["loc"]))
            raise ApiError(f"{param}: {error['msg']}", param=param) from None
        if body.best_of not in (None, body.n):
            raise ApiError("best_of must equal n", param="best_of", code="unsupported_parameter")
        return body

    def sampling_params(
        self, structure: dict[str, Any] | StructuredOutputsParams | None, **specific: Any
    ) -> SamplingParams:
        """`structure` is the form that the reply is held to. A dict is a JSON schema."""
        shared = GenerationBody.model_fields.keys() & SamplingParams.__dataclass_fields__.keys()
        if isinstance(structure, dict):
            structure = StructuredOutputsParams(json=_schema_text(structure))
        fields = {name: getattr(self, name) for name in shared} | specific
        return SamplingParams(structured_outputs=structure, **fields)

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [] if stop == "" else [stop] if isinstance(stop, str) else stop  # forms send a blank field

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _by_token_id(cls, biases: Any) -> Any:
        return {int(token): bias for token, bias in biases.items()} if isinstance(biases, dict) else biases


def _schema_text(schema: dict[str, Any]) -> str:
    text = json.dumps(schema, ensure_ascii=False)
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise ApiError(
            f"the reply's schema has {len(text):,} characters, of at most {MAX_SCHEMA_CHARACTERS:,}"
        )
    return text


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
