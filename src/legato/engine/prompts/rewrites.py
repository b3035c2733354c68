"""Other ways to say what a chat template cannot show. Each gives new messages, and loses nothing."""

import hashlib
import json
import re
from collections import deque
from itertools import groupby
from typing import Any

from legato.engine.prompts.control_tokens import MARK
from legato.engine.prompts.messages import CallWriter, Message, ToolCall, function_of

_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


def describe_tools(messages: list[Message], tools: list[Any], write: CallWriter) -> list[Message]:
    example = write([ToolCall("NAME", {"ARGUMENT": "VALUE"})])
    return _tell(messages, f"You can call these tools:\n{_lines(tools)}\nTo call one, reply with:\n{example}")


def quote_documents(messages: list[Message], documents: list[Any]) -> list[Message]:
    return _tell(messages, f"You can use these documents:\n{_lines(documents)}")


def calls_as_text(messages: list[Message], write: CallWriter) -> list[Message]:
    def written(message: Message) -> Message:
        functions = map(function_of, message["tool_calls"])
        calls = write([ToolCall(function["name"], function["arguments"]) for function in functions])
        content = f"{message['content']}\n{calls}" if message["content"] else calls
        return _without_calls(message) | {"content": content}

    return [written(message) if "tool_calls" in message else message for message in messages]


def results_as_user(messages: list[Message]) -> list[Message]:
    names, rewritten = {}, []
    for message in with_short_ids(messages):
        names.update({call["id"]: function_of(call)["name"] for call in message.get("tool_calls", ())})
        if message["role"] == "tool":
            name = names.get(message["tool_call_id"]) or message.get("name") or "a tool"
            rewritten.append({"role": "user", "content": f"Result of {name}:\n{message['content']}"})
        else:
            rewritten.append(message)
    return merge(rewritten, "user")


def system_as_user(messages: list[Message]) -> list[Message]:
    return merge([each | {"role": "user"} if each["role"] == "system" else each for each in messages], "user")


def without_empty_replies(messages: list[Message]) -> list[Message]:
    return [each | {"content": " "} if is_empty_reply(each) else each for each in messages]


def is_empty_reply(message: Message) -> bool:
    return message["role"] == "assistant" and not (message["content"] or "tool_calls" in message)


def with_short_ids(messages: list[Message]) -> list[Message]:
    """Each call and its result get an id of nine letters and digits. Without ids, they pair up in order."""
    rewritten = [dict(message) for message in messages]
    unanswered: deque[str] = deque()
    for at, message in enumerate(rewritten):
        if calls := message.get("tool_calls"):
            ids = [_short(call.get("id") or (at, index)) for index, call in enumerate(calls)]
            message["tool_calls"] = [call | {"id": short} for call, short in zip(calls, ids, strict=True)]
            unanswered = deque(ids)
        elif message["role"] == "tool":
            next_id = unanswered.popleft() if unanswered else at
            message["tool_call_id"] = _short(message.get("tool_call_id") or next_id)
    return rewritten


def one_call_at_a_time(messages: list[Message]) -> list[Message]:
    """Each call becomes a turn of its own, which its result follows."""
    placed: list[tuple[tuple[int, int], Message]] = []
    places: dict[str, tuple[int, int]] = {}  # of the last turn's calls
    for at, message in enumerate(with_short_ids(messages)):
        if message["role"] != "tool":
            places = {}
        for index, call in enumerate(message.get("tool_calls", ())):
            rest = {"role": "assistant", "content": ""} if index else message
            places[call["id"]] = at, index
            placed.append(((at, index), rest | {"tool_calls": [call]}))
        if "tool_calls" not in message:
            placed.append((places.get(message["tool_call_id"], (at, 0)) if places else (at, 0), message))
    return [message for _, message in sorted(placed, key=lambda pair: pair[0])]


def text_before_calls(messages: list[Message], alternate: bool) -> list[Message]:
    """What came with calls becomes a turn before them. An empty one of the user's lets roles `alternate`."""
    rewritten = []
    for message in messages:
        if "tool_calls" in message and message["content"].strip():
            rewritten += [_without_calls(message), *[{"role": "user", "content": ""}] * alternate]
            rewritten.append({"role": "assistant", "content": "", "tool_calls": message["tool_calls"]})
        else:
            rewritten.append(message)
    return rewritten


def merge(messages: list[Message], role: str) -> list[Message]:
    """Neighbours with that role become one message, as many templates want roles to alternate."""
    merged = []
    for has_role, group in groupby(messages, lambda message: message["role"] == role):
        if has_role:
            merged.append({"role": role, "content": "\n\n".join(message["content"] for message in group)})
        else:
            merged.extend(group)
    return merged


def _tell(messages: list[Message], text: str) -> list[Message]:
    at = int(messages[0]["role"] == "system")
    return merge([*messages[:at], {"role": "system", "content": text}], "system") + messages[at:]


def _lines(values: list[Any]) -> str:
    return "\n".join(json.dumps(value, ensure_ascii=False) for value in values)


def _without_calls(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "tool_calls"}


def _short(call_id: object) -> str:
    text = str(call_id).replace(MARK, "")  # a result's id may have marks, and its call's has none
    return text if _SHORT_ID.fullmatch(text) else hashlib.sha256(ascii(text).encode()).hexdigest()[:9]
