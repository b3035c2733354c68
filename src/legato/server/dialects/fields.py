"""The fields that all dialects share. Their types are checked here, and their ranges by `SamplingParams`."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from legato.engine.params import SamplingParams, StructuredOutputsParams
from legato.plan.abi import MAX_LOGPROBS
from legato.server.errors import FieldError, UnsupportedError
from legato.server.http.body import Json
from legato.server.http.limits import MAX_LISTED_TOKENS, MAX_SALT_LENGTH, MAX_STOP_LENGTH, MAX_STOP_STRINGS


def whole_number(value: Any) -> Any:
    """5.0 is an integer, as in JSON Schema."""
    return int(value) if isinstance(value, float) and abs(value) < 2**53 and value % 1 == 0 else value


FAIL_FAST = Field(fail_fast=True)  # or a long list of wrong items would make as many errors
_StopString = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
StopStrings = Annotated[list[_StopString], FAIL_FAST, Field(max_length=MAX_STOP_STRINGS)]
Effort = Annotated[str, Field(max_length=32)]
TokenIds = Annotated[list[Annotated[int, BeforeValidator(whole_number)]], FAIL_FAST]
LogprobCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
NO_PARAMETERS = {"type": "object", "additionalProperties": False}

# Fields that would change the reply, each with the values that ask for nothing.
Unsupported = dict[str, tuple[object, ...]]
# Those of chat completions, which a program that has moved to another dialect may still send.
CHAT_ONLY: Unsupported = {
    "chat_template": (),
    "logprob_token_ids": ([],),
    "max_completion_tokens": (),
    "n": (1,),
    "prompt_logprobs": (),
    "reasoning_effort": (),
    "response_format": ({"type": "text"},),
    "return_token_ids": (False,),
}


def is_plain(data: Json, *own: str) -> bool:
    """Whether a body has none of the fields, shared or the dialect's `own`, that can be slow to prepare."""
    return not any(map(data.get, ("tools", "structured_outputs", "bad_words", *own)))


class Fields(BaseModel):
    """Unknown fields are ignored, and null means the default."""

    model_config = ConfigDict(strict=True, frozen=True)  # frozen defaults are not copied for each request
    unsupported: ClassVar[Unsupported] = {}
    instead: ClassVar[dict[str, str]] = {}  # for some of those, the field that does their job here

    @classmethod
    def parse(cls, data: Json, within: str = "") -> Self:
        """`within` is the path to `data`, with a dot at its end, if that is not the whole body."""
        for name, harmless in cls.unsupported.items():
            if name in data and data[name] not in (None, *harmless):
                way_out = f": this API has {cls.instead[name]} for that" if name in cls.instead else ""
                raise UnsupportedError(within + name, f"{within}{name} is not supported{way_out}")
        try:
            return cls.model_validate(data)
        except ValidationError as errors:
            error = errors.errors(include_input=False)[0]
            param = within + ".".join(map(str, error["loc"]))
            raise FieldError(param, f"{param}: {error['msg']}") from None

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {name: whole_number(value) for name, value in data.items() if value is not None}


class _StructuredOutputs(Fields):
    unsupported: ClassVar[Unsupported] = {
        "disable_additional_properties": (False,),
        "disable_any_whitespace": (False,),
        "structural_tag": (),
        "whitespace_pattern": (),
    }

    definition: Any = Field(default=None, alias="json")
    json_object: bool = False
    choice: Annotated[list[str], FAIL_FAST] | None = None
    regex: str | None = None
    grammar: str | None = None


class Body(Fields):
    """A request to generate. As in vLLM, any dialect may set any field of `SamplingParams` that it lacks."""

    unsupported: ClassVar[Unsupported] = {
        "allowed_token_ids": (),
        "ec_transfer_params": ({},),
        "guided_choice": (),
        "guided_grammar": (),
        "guided_json": (),
        "guided_regex": (),
        "guided_whitespace_pattern": (),
        "kv_transfer_params": ({},),
        "length_penalty": (1,),  # only beam search reads it
        "logits_processors": ([],),
        "repetition_detection": ({},),
        "structural_tag": (),
        "use_beam_search": (False,),
        "vllm_xargs": ({},),
        "watermarking": (False,),
    }

    model: str | None = None
    stream: bool = False
    cache_salt: str = Field(default="", min_length=1, max_length=MAX_SALT_LENGTH)
    priority: int = 0
    structured_outputs: dict[str, Any] | None = None

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, Any] = Field(default={}, max_length=MAX_LISTED_TOKENS)
    min_tokens: int = 0
    stop: StopStrings = Field(default=[])
    stop_token_ids: TokenIds = Field(default=[], max_length=MAX_LISTED_TOKENS)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    bad_words: Annotated[list[str], FAIL_FAST] | None = Field(default=None, max_length=MAX_LISTED_TOKENS)
    thinking_token_budget: int | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: str = "left"
    add_special_tokens: bool | None = None

    def salt(self, caller: str) -> str:
        """Of all that is cached for this request. All callers' names are of one length."""
        return caller + self.cache_salt

    def sampling_params(self, schema: Mapping[str, Any] | None, **specific: Any) -> SamplingParams:
        """`schema` is the answer's, if the dialect's own field for that gives one."""
        shared = {name: getattr(self, name) for name in _SAMPLING_FIELDS}
        return SamplingParams(**shared | specific, structured_outputs=self._structure(schema))

    def _structure(self, schema: Mapping[str, Any] | None) -> StructuredOutputsParams | None:
        if self.structured_outputs is None:
            return None if schema is None else StructuredOutputsParams(json=schema)
        if schema is not None:
            raise FieldError("structured_outputs", "give structured_outputs or a format, and not both")
        form = _StructuredOutputs.parse(self.structured_outputs, "structured_outputs.")
        return StructuredOutputsParams(
            json=form.definition,
            json_object=form.json_object,
            choice=form.choice,
            regex=form.regex,
            grammar=form.grammar,
        )

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [] if stop == "" else [stop] if isinstance(stop, str) else stop  # forms send a blank field

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _by_token_id(cls, biases: Any) -> Any:
        return {int(token): bias for token, bias in biases.items()} if isinstance(biases, dict) else biases


_SAMPLING_FIELDS = (
    Body.model_fields.keys() - {"structured_outputs"}
) & SamplingParams.__dataclass_fields__.keys()
