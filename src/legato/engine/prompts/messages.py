"""A caller's chat is checked and becomes what chat templates expect."""

import json
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from legato.engine.nesting import check_numbers, levels, loads
from legato.errors import InputError, checks

Conversation = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]]
Message = dict[str, Any]

ROLES = ("system", "user", "assistant", "tool")
CALL_WRITER = "write_calls"  # the key in chat_template_kwargs under which the server gives its CallWriter

# A template's work grows with each of these, and faster than linearly with some. See docs/prompts.md.
MAX_TURNS = 2**13  # messages and calls together
MAX_TOOLS = 2**11
MAX_VALUES = 2**18
MAX_NESTING = 64
MAX_VARIABLES = 256  # the reply's header is remembered for each set of switches
_MAX_ROLE_LENGTH = 256  # what a template does with a role is remembered
_LEVELS_PER_COUNT = 8  # a template indents what it writes, so a deep value counts as several

_SYNONYMS = {"developer": "system", "function": "tool", **{role: role for role in ROLES}}


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


CallWriter = Callable[[Sequence[ToolCall]], str]  # gives the text in which a model makes these calls


class Chat(NamedTuple):
    """Each message has a string for content, and each call an object for arguments."""

    messages: list[Message]
    tools: list[dict[str, Any]]
    variables: dict[str, Any]
    write_calls: CallWriter | None = None


def read_chat(messages: object, tools: object, variables: object) -> Chat:
    if not isinstance(variables, Mapping | None):
        raise checks.must_be("chat_template_kwargs", "a dict", variables)
    _limit(len(variables or ()), MAX_VARIABLES, "variables for its template")
    options = {"add_generation_prompt": True, **(variables or {})}
    if "chat_template" in options:  # transformers would run it, and a server's client may have sent it
        raise InputError(
            "chat_template_kwargs holds the template's variables, and cannot replace the template"
        )
    write_calls, tools_among_variables = options.pop(CALL_WRITER, None), options.pop("tools", None)
    tools = tools or tools_among_variables or []
    if not isinstance(tools, list | tuple) or not all(isinstance(tool, dict) for tool in tools):
        raise checks.must_be("tools", "a list of dicts", tools)
    _limit(len(tools), MAX_TOOLS, "tools")
    chat = Chat(normalise(messages), list(tools), options, write_calls)
    _limit_values(chat)
    return chat


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """Templates also take a call whose name and arguments stand at its top."""
    function: dict[str, Any] = call.get("function", call)
    return function


def write_call_list(calls: Sequence[ToolCall]) -> str:
    return json.dumps([call._asdict() for call in calls], ensure_ascii=False)


def _limit(count: int, most: int, what: str) -> None:
    if count > most:
        raise InputError(f"a chat may have at most {most:,} {what}")


def _limit_values(chat: Chat) -> None:
    count = 0
    for depth, level in enumerate(levels(*chat.messages, *chat.tools, chat.variables), 1):
        count += sum(map(len, level)) * (1 + depth // _LEVELS_PER_COUNT)
        _limit(count, MAX_VALUES, "values in its messages, tools and variables, where deep ones count more")
        _limit(depth, MAX_NESTING, "levels of nesting")


def normalise(messages: object) -> list[Message]:
    if not isinstance(messages, list | tuple) or not messages:
        raise checks.must_be("messages", "a non-empty list", messages)
    _limit(len(messages), MAX_TURNS, "messages and tool calls")
    plain = [_message(message) for message in messages]
    calls = [call for message in plain for call in message.get("tool_calls", ())]
    _limit(len(plain) + len(calls), MAX_TURNS, "messages and tool calls")
    # Templates write arguments with `tojson`, which would escape a JSON string a second time.
    unread = [each for each in map(function_of, calls) if isinstance(each.get("arguments"), str)]
    # json.loads holds the GIL, for a time that goes by these marks.
    marks = sum(function["arguments"].count(mark) for function in unread for mark in ",[{")
    _limit(marks, MAX_VALUES, "commas and opening brackets in the arguments of its calls")
    for function in unread:
        function["arguments"] = _arguments(function["arguments"])
    check_numbers("the arguments of the calls", calls)
    for function in map(function_of, calls):
        if not isinstance(function.get("name"), str):
            raise checks.must_be("a tool call's name", "a string", function.get("name"))
    return plain


def _arguments(text: str) -> dict[str, Any]:
    """Templates take only an object, and a call that was cut off or broken comes back as it was sent."""
    try:
        value = loads(text.strip() or "null")
    except ValueError:
        value = text
    except RecursionError:
        raise checks.must_be("a tool call's arguments", "valid JSON", text) from None
    return {} if value is None else value if isinstance(value, dict) else {"invalid_json": text}


def _message(message: object) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise checks.must_be("a message", 'a dict such as {"role": "user", "content": "Hi"}', message)
    role: str = _SYNONYMS.get(message["role"].strip().lower()) or message["role"]
    _limit(len(role), _MAX_ROLE_LENGTH, "characters in a role")
    content = _text(message.get("content")) or _text(message.get("refusal"))
    plain = {**message, "role": role, "content": content}
    if message.get("audio"):
        raise InputError('a message has "audio", and Legato reads only text')
    if message.get("reasoning") and not message.get("reasoning_content"):
        plain["reasoning_content"] = message["reasoning"]
    # Templates ask whether the key is present, so an empty list or None has to go.
    calls = plain.pop("tool_calls", None) or []
    if not isinstance(calls, list | tuple):
        raise checks.must_be("tool_calls", "a list", calls)
    if function := plain.pop("function_call", None):
        calls = [*calls, {"type": "function", "function": function}]
    if calls and role != "assistant":
        raise InputError(f"a message with the role {reprlib.repr(role)} cannot have tool calls")
    if calls:
        plain["tool_calls"] = [_call(call) for call in calls]
    elif "content" not in message and not (content or plain.get("reasoning_content")):
        raise InputError(f'a message with the role {reprlib.repr(role)} has no "content"')
    return plain


def _text(content: object) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        raise checks.must_be("a message's content", "a string or a list of text parts", content)
    return "\n".join(map(_part, content))


def _part(part: object) -> str:
    match part:
        case str(text) | {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise InputError(f"a message has a part of type {reprlib.repr(kind)}, and Legato reads only text")
    raise checks.must_be("a content part", 'a dict such as {"type": "text", "text": "Hi"}', part)


def _call(call: Any) -> dict[str, Any]:
    """A copy, down to its function."""
    match call.model_dump() if hasattr(call, "model_dump") else call:  # as OpenAI's client returns it
        case {"function": Mapping() as function} as nested:
            return {**nested, "function": {**function, "arguments": function.get("arguments") or {}}}
        case {"name": _} as flat if "function" not in flat:
            return {**flat, "arguments": flat.get("arguments") or {}}
    raise checks.must_be("a tool call", 'a dict such as {"function": {"name": "f", "arguments": "{}"}}', call)
