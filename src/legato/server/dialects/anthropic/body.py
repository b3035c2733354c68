"""The fields of a request, and their translation for the chat layer."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from legato.engine.prompts.messages import MAX_TOOLS
from legato.server.chat.request import ChatRequest, Tool, ToolChoice
from legato.server.dialects.anthropic.history import read_history
from legato.server.dialects.encoding import one_line
from legato.server.dialects.fields import CHAT_ONLY, FAIL_FAST, Body, Effort, Fields, StopStrings, Unsupported
from legato.server.dialects.hosted import hosted_kind, hosted_required, unknown_tool
from legato.server.errors import FieldError
from legato.server.http.body import Json

_HOSTED = ("advisor", "code_execution", "mcp_toolset", "tool_search_tool", "web_fetch", "web_search")


class _Tool(Fields):
    name: str = Field(min_length=1)
    description: str = ""
    input_schema: dict[str, Any]
    input_examples: list[Any] = Field(default=[])
    strict: bool = False


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False

    def for_chat(self) -> ToolChoice:
        if self.type == "tool":
            return ToolChoice(True, [self.name], parallel=False)
        names = () if self.type == "none" else None
        return ToolChoice(self.type == "any", names, not self.disable_parallel_tool_use)


class _Thinking(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=0)
    display: Literal["summarized", "omitted"] = "summarized"


class _Format(Fields):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class _OutputConfig(Fields):
    effort: Effort | None = None
    format: _Format | None = None


class MessagesBody(Body):
    unsupported: ClassVar[Unsupported] = {
        **Body.unsupported,
        **CHAT_ONLY,
        "container": (),
        "parallel_tool_calls": (True,),
    }
    instead: ClassVar[dict[str, str]] = {
        "max_completion_tokens": "max_tokens",
        "parallel_tool_calls": "tool_choice.disable_parallel_tool_use",
        "reasoning_effort": "output_config.effort",
        "response_format": "output_config.format",
    }

    messages: list[Any] = Field(min_length=1)
    system: Any = None
    max_tokens: int | None = Field(default=None, ge=1)
    stop_sequences: StopStrings = Field(default=[])
    tools: Annotated[list[dict[str, Any]], FAIL_FAST] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _Thinking = _Thinking(type="disabled")
    include_reasoning: bool = True
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None  # the beta's place for it
    chat_template_kwargs: dict[str, Any] = Field(default={})
    context_management: dict[str, Any] = Field(default={})
    mcp_servers: list[Any] = Field(default=[])

    def ignored(self) -> set[str]:
        hosted = (hosted_kind(tool.get("type"), _HOSTED) for tool in self.tools)
        fields = (name for name in ("context_management", "mcp_servers") if getattr(self, name))
        return {*filter(None, hosted), *fields}

    def chat_request(self) -> ChatRequest:
        messages, options = read_history(self.system, self.messages), {}
        if messages and (last := messages[-1])["role"] == "assistant":  # the reply goes on from it
            if "tool_calls" in last:
                raise FieldError(
                    "messages", "the last message has a tool_use, and needs a tool_result after it"
                )
            if last["content"]:
                options["continue_final_message"] = True
            else:
                messages.pop()
        form, budget = self.output_config.format or self.output_format, self.thinking.budget_tokens
        return ChatRequest(
            messages=messages,
            tools=self._own_tools(),
            tool_choice=self.tool_choice.for_chat(),
            sampling=self.sampling_params(
                form.definition if form else None,
                max_tokens=self.max_tokens,
                stop=self.stop_sequences or self.stop,
                thinking_token_budget=self.thinking_token_budget if budget is None else budget,
            ),
            thinking=self.thinking.type != "disabled",
            reasoning_effort=self.output_config.effort,
            include_reasoning=self.include_reasoning,
            cut_max_tokens=True,
            chat_template_kwargs=options | self.chat_template_kwargs,
        )

    def _own_tools(self) -> list[Tool]:
        tools, hosted, choice = [], None, self.tool_choice
        for at, tool in enumerate(self.tools):
            if not (kind := hosted_kind(tool.get("type"), _HOSTED)):
                tools.append(_tool(f"tools.{at}", tool))
            elif choice.type == "tool" and choice.name == tool.get("name"):
                raise hosted_required(kind)
            else:
                hosted = kind
        if hosted and choice.type == "any" and not tools:
            raise hosted_required(hosted)
        return tools


def _tool(field: str, data: Json) -> Tool:
    if (kind := data.get("type")) not in (None, "custom"):
        raise unknown_tool(field, kind)
    tool = _Tool.parse(data, f"{field}.")
    examples = (f"Example: {one_line(each).decode()}" for each in tool.input_examples)
    return Tool(tool.name, tool.input_schema, tool.strict, "\n".join([tool.description, *examples]))
