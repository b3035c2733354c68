"""The fields of a chat request."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from legato.server.dialects.openai.schema import FAIL_FAST, Fields, GenerationBody, LogprobCount, Unsupported

_MAX_TOOLS = 2048  # OpenAI takes 128


class Function(Fields):
    name: str = Field(min_length=1)
    parameters: dict[str, Any] = Field(default={"type": "object", "additionalProperties": False})
    strict: bool = False


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class ChatBody(GenerationBody):
    unsupported: ClassVar[Unsupported] = GenerationBody.unsupported | {
        "add_special_tokens": (False,),
        "audio": (),
        "chat_template": (),
        "echo": (False,),
        "function_call": ("none",),
        "functions": ([],),
        "modalities": (["text"],),
        "moderation": (),
        "prompt_logprobs": (),
        "reasoning_effort": ("none", "medium"),
        "return_prompt_text": (False,),
        "store": (False,),
        "verbosity": ("medium",),
        "web_search_options": (),
    }

    messages: Annotated[list[dict[str, Any]], FAIL_FAST]
    max_tokens: int | None = None
    max_completion_tokens: int | None = Field(default=None, ge=1)
    logprobs: bool = False
    top_logprobs: LogprobCount = 0
    tools: Annotated[list[Tool], FAIL_FAST] = Field(default=[], max_length=_MAX_TOOLS)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    include_reasoning: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default={})
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    documents: list[Any] | None = None
