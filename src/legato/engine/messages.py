"""Chat messages in OpenAI's form become what chat templates expect."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from legato.engine import checks
from legato.errors import InputError

Conversation = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]]


def normalise(messages: object) -> list[dict[str, Any]]:
    """Copies of `messages`, each with a string for content and objects for tool-call arguments."""
    if not isinstance(messages, list | tuple) or not messages:
        raise checks.must_be("messages", "a non-empty list", messages)
    return [_message(message) for message in messages]


def _message(message: object) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise checks.must_be("a message", 'a dict such as {"role": "user", "content": "Hi"}', message)
    plain = {**message, "content": _text(message.get("content"))}
    # Templates ask whether the key is present, so an empty list or None has to go.
    if calls := plain.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise checks.must_be("tool_calls", "a list", calls)
        plain["tool_calls"] = [_tool_call(call) for call in calls]
    elif "content" not in message:
        raise InputError(f'a message with the role {reprlib.repr(message["role"])} has no "content"')
    return plain


def _text(content: object) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        raise checks.must_be("a message's content", "a string or a list of text parts", content)
    return "\n".join(map(_part, content))


def _part(part: object) -> str:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise InputError(f"a message has a part of type {kind!r}, and Legato reads only text")
    raise checks.must_be("a content part", 'a dict such as {"type": "text", "text": "Hi"}', part)


def _tool_call(call: Any) -> Any:
    """Templates write arguments with `tojson`, which would escape a JSON string a second time."""
    match call:
        case {"function": {"arguments": str(arguments)} as function}:
            try:
                return {**call, "function": {**function, "arguments": json.loads(arguments or "{}")}}
            except (ValueError, RecursionError):
                raise checks.must_be("a tool call's arguments", "valid JSON", arguments) from None
    return call
