"""Other ways to say what a chat template cannot show. Each gives new messages, and loses nothing."""

import hashlib
import json
import re
from collections import deque
from itertools import groupby
from typing import Any

from legato.engine.prompts.control_tokens import MARK
from legato.engine.prompts.messages import CallWriter, Chat, Message, ToolCall, function_of
from legato.engine.thinking import Thinking

_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")
VEIL = "9" + MARK[:0:-1] + "0"  # like MARK, but it leaves the prompt before the tokenizer reads it


def tools_as_variable(chat: Chat) -> Chat:
    """As SmolLM3's template takes them."""
    functions = [*chat.variables.get("xml_tools", ()), *map(function_of, chat.tools)]
    return chat._replace(tools=[], variables=chat.variables | {"xml_tools": functions})


def tools_in_system(chat: Chat) -> Chat:
    """As Phi-4-mini's template takes them."""
    system, *others = _tell(chat.messages, "You can call these tools.")
    functions = json.dumps([*map(function_of, chat.tools)], ensure_ascii=False)
    return chat._replace(messages=[system | {"tools": functions}, *others], tools=[])


def with_plain_tools(tools: list[Any]) -> list[Any]:
    """gpt-oss's template joins a description, and the default of an enum or a union, to its own strings."""

    def plain(schema: Any) -> Any:
        match schema:
            case {"default": default} if not isinstance(default, str) and schema.keys() & {"enum", "oneOf"}:
                return schema | {"default": json.dumps(default, ensure_ascii=False)}
        return schema

    rewritten = []
    for tool in tools:
        function = function_of(tool) | {"description": function_of(tool).get("description") or ""}
        parameters: Any = function.get("parameters")
        match parameters:
            case {"properties": dict(properties)}:
                properties = {name: plain(schema) for name, schema in properties.items()}
                function["parameters"] = {**parameters, "properties": properties}
        rewritten.append(tool | {"function": function})
    return rewritten


def with_thinking_field(message: Message) -> Message:
    reasoning = message.get("reasoning_content")
    return {"thinking": reasoning} | message if reasoning else message


def with_tags_veiled(message: Message, thinking: Thinking, prompt_opens: bool) -> Message:
    """Templates cut a reply at any tag of the thinking, though only a block at its start is thinking."""
    tags = thinking.markers or (thinking.opener, thinking.closer)
    block, closer, answer = message["content"].partition(thinking.closer)
    opened = block.lstrip().startswith(thinking.opener)
    # Where the prompt opens the block, a reply as the model wrote it has only the closer, on its own line.
    raw = prompt_opens and thinking.opener not in block and block.endswith("\n") and answer[:1] in "\n"
    if not (closer and (opened or raw)):
        block, closer, answer = "", "", message["content"]
    elif thinking.message_end:  # Harmony's template refuses a reply as the model wrote it
        message = {"reasoning_content": block.lstrip().removeprefix(thinking.opener)} | message
        block = closer = ""

    def veiled(text: str) -> str:
        for tag in tags:
            text = text.replace(tag, tag[0] + VEIL + tag[1:])
        return text

    if isinstance(reasoning := message.get("reasoning_content"), str):
        message = message | {"reasoning_content": veiled(reasoning)}
    return message | {"content": block + closer + veiled(answer)}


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


def stray_results_as_user(messages: list[Message]) -> list[Message]:
    """Those that follow no call, as in a history that was shortened."""
    rewritten: list[Message] = []
    called = False
    for message in messages:
        if message["role"] != "tool":
            called = "tool_calls" in message
        rewritten += results_as_user([message]) if message["role"] == "tool" and not called else [message]
    return messages if rewritten == messages else merge(rewritten, "user")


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


def text_before_calls(messages: list[Message], alternate: bool, move_reasoning: bool) -> list[Message]:
    """What came with calls becomes a turn before them. An empty one of the user's lets roles `alternate`."""
    rewritten = []
    for message in messages:
        if "tool_calls" in message and message["content"].strip():
            moved = (
                "tool_calls",
                *(("reasoning", "reasoning_content", "thinking") if move_reasoning else ()),
            )
            rewritten.append({key: value for key, value in message.items() if key not in moved})
            rewritten += [{"role": "user", "content": ""}] * alternate
            rewritten.append(
                {"role": "assistant", "content": ""} | {k: message[k] for k in moved if k in message}
            )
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
    first, *others = messages
    if first["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [first | {"content": f"{first['content']}\n\n{text}"}, *others]


def _lines(values: list[Any]) -> str:
    return "\n".join(json.dumps(value, ensure_ascii=False) for value in values)


def _without_calls(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "tool_calls"}


def _short(call_id: object) -> str:
    text = str(call_id).replace(MARK, "")  # so that marks change no id
    return text if _SHORT_ID.fullmatch(text) else hashlib.sha256(ascii(text).encode()).hexdigest()[:9]
