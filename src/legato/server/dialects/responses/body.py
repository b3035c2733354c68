"""The fields of a request, and their translation for the chat layer."""

from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator

from legato.engine.prompts.messages import MAX_TURNS
from legato.server.chat.request import ChatRequest
from legato.server.dialects.fields import CHAT_ONLY, Body, Effort, Fields, LogprobCount, Unsupported
from legato.server.dialects.responses.history import read_history
from legato.server.dialects.responses.tools import ToolList, Toolset
from legato.server.errors import FieldError

_MAX_ITEMS = 3 * MAX_TURNS  # a turn may be reasoning, a message and a call


class _Format(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    definition: dict[str, Any] | None = Field(default=None, alias="schema")

    def answer_schema(self) -> dict[str, Any] | None:
        if self.type == "json_schema" and self.definition is None:
            raise FieldError("text.format", "text.format needs its schema")
        return {"text": None, "json_object": {"type": "object"}, "json_schema": self.definition}[self.type]


class _Text(Fields):
    format: _Format = _Format()
    verbosity: Literal["low", "medium", "high"] = "medium"


class _Reasoning(Fields):
    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None


class ResponsesBody(Body):
    unsupported: ClassVar[Unsupported] = {
        **Body.unsupported,
        **CHAT_ONLY,
        "background": (False,),
        "conversation": (),
        "max_tokens": (),
        "moderation": (),
        "prompt": (),
    }
    instead: ClassVar[dict[str, str]] = {
        "max_completion_tokens": "max_output_tokens",
        "max_tokens": "max_output_tokens",
        "reasoning_effort": "reasoning.effort",
        "response_format": "text.format",
    }

    input: list[Any] = Field(default=[], max_length=_MAX_ITEMS)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int | None = Field(default=None, ge=1)
    tools: ToolList = Field(default=[])
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning: _Reasoning = _Reasoning()
    include_reasoning: bool = True
    text: _Text = _Text()
    include: list[Any] = Field(default=[])
    top_logprobs: LogprobCount = 0
    chat_template_kwargs: dict[str, Any] = Field(default={})
    context_management: list[Any] = Field(default=[])
    truncation: Literal["auto", "disabled"] = "disabled"

    def ignored(self, toolset: Toolset) -> set[str]:
        asked = {
            "context_management": self.context_management,
            "text.verbosity": self.text.verbosity != "medium",
            "truncation": self.truncation == "auto",
        }
        return toolset.ignored | {name for name, value in asked.items() if value}

    def chat_request(self, items: list[Any], toolset: Toolset) -> ChatRequest:
        """`items` are `input`, with what it takes from the store."""
        if not (items or self.instructions):
            raise FieldError("input", "input is missing or empty")
        with_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        return ChatRequest(
            messages=read_history(self.instructions, items),
            tools=toolset.tools,
            tool_choice=toolset.choice(self.tool_choice, self.parallel_tool_calls),
            sampling=self.sampling_params(
                self.text.format.answer_schema(),
                max_tokens=self.max_output_tokens,
                logprobs=self.top_logprobs if with_logprobs else None,
            ),
            reasoning_effort=self.reasoning.effort,
            include_reasoning=self.include_reasoning,
            cut_max_tokens=True,
            chat_template_kwargs=self.chat_template_kwargs,
        )

    @field_validator("input", mode="before")
    @classmethod
    def _as_items(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given
