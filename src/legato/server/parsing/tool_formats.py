"""The ways in which models write a tool call."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from legato.engine.prompts.messages import CallWriter, ToolCall, write_call_list
from legato.server.parsing.cursor import Cursor, MalformedError, Reading
from legato.server.parsing.parameters import Tools
from legato.server.parsing.values import load_json, read_json
from legato.server.parsing.xml_calls import read_xml, write_xml

_CALL_KEYS = {"name", "arguments", "parameters", "id", "type"}
_MISTRAL_NAME = re.compile(r"[^[{\n]*")


@dataclass(frozen=True)
class ToolFormat:
    name: str
    read: Callable[[Cursor, Tools], Reading[list[ToolCall]]]  # from the start of an opener
    write: CallWriter
    openers: tuple[str, ...] = ()
    closers: tuple[str, ...] = ()  # with any other marker that it must see
    may_open_bare: bool = False  # a reply may begin with its calls, and no opener
    hint: str | None = None  # what a prompt that asks for this format holds, spaces aside


def _read_object(cursor: Cursor) -> Reading[dict[str, object]]:
    if not (yield from cursor.next_is("{")):
        raise MalformedError
    return dict((yield from read_json(cursor)))


def _read_json_call(cursor: Cursor, tools: Tools, announced: bool) -> Reading[ToolCall]:
    """An answer in JSON may have a "name" too, so a call that no opener announced must be exact."""
    call = yield from _read_object(cursor)
    name, arguments = call.get("name"), call.get("arguments", call.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = load_json(arguments)
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise MalformedError
    has_arguments = "arguments" in call or "parameters" in call
    if not (call.keys() <= _CALL_KEYS or (announced and has_arguments)):
        raise MalformedError
    if not (announced or has_arguments) and name in tools and tools[name].required:
        raise MalformedError
    return ToolCall(name, arguments)


def _read_list(cursor: Cursor, tools: Tools, announced: bool = False) -> Reading[list[ToolCall]]:
    """[{"name": "f", "arguments": {...}}, ...]"""
    yield from cursor.expect("[")
    calls = [(yield from _read_json_call(cursor, tools, announced))]
    while (yield from cursor.accept(",")):
        calls.append((yield from _read_json_call(cursor, tools, announced)))
    yield from cursor.expect("]")
    return calls


def _read_hermes(cursor: Cursor, tools: Tools) -> Reading[list[ToolCall]]:
    """<tool_call>{"name": "f", "arguments": {...}}</tool_call>"""
    yield from cursor.expect("<tool_call>")
    call = yield from _read_json_call(cursor, tools, announced=True)
    yield from cursor.accept("</tool_call>")
    return [call]


def _read_llama3(cursor: Cursor, tools: Tools) -> Reading[list[ToolCall]]:
    """{"name": "f", "parameters": {...}}; {"name": "g", ...}"""
    announced = yield from cursor.accept("<|python_tag|>")
    calls = []
    while True:
        calls.append((yield from _read_json_call(cursor, tools, announced)))
        yield from cursor.accept(";")
        if not (yield from cursor.next_is("{")):
            return calls


def _read_granite(cursor: Cursor, tools: Tools) -> Reading[list[ToolCall]]:
    """It is told to write the special token, and 3.1 often spells the other opener or none."""
    announced = (yield from cursor.accept("<|tool_call|>")) or (yield from cursor.accept("<tool_call>"))
    calls = yield from _read_list(cursor, tools, announced)
    yield from cursor.accept("</tool_call>")
    return calls


def _read_mistral(cursor: Cursor, tools: Tools) -> Reading[list[ToolCall]]:
    """[TOOL_CALLS] and a list, or [TOOL_CALLS]f[CALL_ID]id[ARGS]{...}, where both inner markers may lack."""
    yield from cursor.expect("[TOOL_CALLS]")
    if (yield from cursor.next_is("[TOOL_CALLS]")):
        raise MalformedError
    if (yield from cursor.next_is("[")):
        return (yield from _read_list(cursor, tools, announced=True))
    name = yield from cursor.read_run(_MISTRAL_NAME)
    if (yield from cursor.accept("[CALL_ID]")):
        yield from cursor.read_run(_MISTRAL_NAME)
    yield from cursor.accept("[ARGS]")
    return [ToolCall(name.strip(), (yield from _read_object(cursor)))]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


_MISTRAL = ToolFormat(
    "mistral",
    _read_mistral,
    lambda calls: "".join(f"[TOOL_CALLS]{name}[ARGS]{_json(arguments)}" for name, arguments in calls),
    ("[TOOL_CALLS]",),
    ("[CALL_ID]", "[ARGS]"),
)
_FORMATS = (
    ToolFormat(
        "hermes",
        _read_hermes,
        lambda calls: "\n".join(f"<tool_call>\n{_json(call._asdict())}\n</tool_call>" for call in calls),
        ("<tool_call>",),
        ("</tool_call>",),
        hint='<tool_call>{"name"',
    ),
    ToolFormat(
        "qwen3_xml",
        read_xml,
        write_xml,
        ("<tool_call>", "<function="),
        ("</tool_call>",),
        hint="<tool_call><function=",
    ),
    ToolFormat(
        "llama3_json",
        _read_llama3,
        lambda calls: "; ".join(_json({"name": name, "parameters": arguments}) for name, arguments in calls),
        ("<|python_tag|>",),
        may_open_bare=True,
    ),
    ToolFormat(
        "granite",
        _read_granite,
        lambda calls: "<|tool_call|>" + write_call_list(calls),
        ("<|tool_call|>", "<tool_call>"),
        may_open_bare=True,
        hint="<|tool_call|>",
    ),
    _MISTRAL,
    replace(_MISTRAL, name="mistral_list", write=lambda calls: "[TOOL_CALLS]" + write_call_list(calls)),
)
TOOL_FORMATS = {each.name: each for each in _FORMATS}
# What structured output makes a model write if it has no format of its own.
BARE_LIST = ToolFormat("bare_list", _read_list, write_call_list, may_open_bare=True)
