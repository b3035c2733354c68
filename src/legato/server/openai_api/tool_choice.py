"""Which tools a reply may call, and whether it must."""

from typing import NamedTuple

from legato.server.errors import ApiError
from legato.server.openai_api.chat_body import ChatBody
from legato.server.parsing.tool_formats import Tools


class ToolChoice(NamedTuple):
    tools: Tools
    required: bool
    parallel: bool


def tool_choice(body: ChatBody) -> ToolChoice:
    offered = {tool.function.name: tool.function.parameters for tool in body.tools}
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
    return choice


def _pick(offered: Tools, mentions: list[object]) -> Tools:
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
