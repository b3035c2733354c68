"""Reads `tools` and `tool_choice`."""

from legato.server.chat.reply_form import Tool, ToolChoice
from legato.server.dialects.openai.chat_body import ChatBody
from legato.server.http.errors import ApiError


def tool_choice(body: ChatBody, has_format: bool) -> ToolChoice:
    """`has_format` is whether we know how the model writes a call of its own accord."""
    functions = [tool.function for tool in body.tools]
    offered = {function.name: Tool(function.parameters, function.strict) for function in functions}
    if len(offered) < len(body.tools):
        raise ApiError("two tools have the same name", param="tools")
    parallel = body.parallel_tool_calls
    match body.tool_choice:
        case "none":
            choice = ToolChoice({}, False, parallel)
        case "auto" | "required" as mode:
            choice = ToolChoice(offered, mode == "required", parallel)
        case {"type": "function"} as named:
            choice = ToolChoice(_pick(offered, [named]), True, False)
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(allowed)}}:
            choice = ToolChoice(_pick(offered, allowed), mode == "required", parallel)
        case _:
            raise _refusal('must be "none", "auto", "required", a function or allowed_tools')
    if choice.required and not choice.tools:
        raise _refusal("requires a call, but there are no tools")
    if choice.tools and not (choice.required or has_format):
        message = (
            'this model has no known format for tool calls: set tool_choice to "required" or a function, '
            "or start the server with --tool-call-parser"
        )
        raise ApiError(message, param="tools", code="unsupported_parameter")
    return choice


def _pick(offered: dict[str, Tool], mentions: list[object]) -> dict[str, Tool]:
    picked = {}
    for mention in mentions:
        match mention:
            case {"function": {"name": str(name)}} if name in offered:
                picked[name] = offered[name]
            case _:
                raise _refusal("must name a function that is among the tools")
    return picked


def _refusal(reason: str) -> ApiError:
    return ApiError(f"tool_choice {reason}", param="tool_choice")
