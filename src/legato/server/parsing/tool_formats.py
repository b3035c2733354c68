"""The ways in which models write a tool call."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from legato.engine.prompts.messages import CallWriter, ToolCall, write_call_list
from legato.server.parsing.cursor import Cursor, MalformedError, Reading
from legato.server.parsing.parameters import UNKNOWN_TOOL, Tools
from legato.server.parsing.values import load_nested, read_json
from legato.server.parsing.xml_calls import read_xml, write_xml

_CALL_KEYS = {"name", "arguments", "parameters", "id", "type"}
_BLANKS = re.compile(r"[ \t]*")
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


def _read_object(cursor: Cursor, level: int = 0) -> Reading[dict[str, object]]:
    if not (yield from cursor.next_is("{")):
        raise MalformedError
    value, end = (yield from read_json(cursor, level)), cursor.at
    if (yield from cursor.accept(",")) and (yield from cursor.next_is('"')):
        raise MalformedError  # a brace came too early, and more keys follow
    cursor.back_to(end)
    return dict(value)


def _expect_line_end(cursor: Cursor) -> Reading[None]:
    """With no opener before them, calls that a sentence goes on from are only shown."""
    start = cursor.at
    yield from cursor.read_run(_BLANKS)
    following = yield from cursor.peek()
    cursor.back_to(start)
    if following not in ("", "\r", "\n", "<"):  # the last begins a marker
        raise MalformedError


def _read_json_call(cursor: Cursor, tools: Tools, announced: bool) -> Reading[ToolCall]:
    """An answer in JSON may have a "name" too, so a call that no opener announced must be exact."""
    call = yield from _read_object(cursor)
    name, arguments = call.get("name"), call.get("arguments", call.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = load_nested(arguments, level=1)
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise MalformedError
    parameters, others = tools.get(name, UNKNOWN_TOOL), call.keys() - _CALL_KEYS
    if "arguments" in call or "parameters" in call:
        # An argument that stands beside the others would be lost.
        is_call = not (others & parameters.declared.keys() if announced else others)
    elif announced:
        is_call = not others
    else:
        is_call = call in ({"name": name}, {"name": name, "type": "function"}) and not parameters.required
    if not is_call:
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
    calls = [(yield from _read_json_call(cursor, tools, announced=True))]
    while (yield from cursor.next_is("{")):
        calls.append((yield from _read_json_call(cursor, tools, announced=True)))
    yield from cursor.accept("</tool_call>")
    return calls


def _read_llama3(cursor: Cursor, tools: Tools) -> Reading[list[ToolCall]]:
    """{"name": "f", "parameters": {...}}; {"name": "g", ...}"""
    announced = yield from cursor.accept("<|python_tag|>")
    calls = []
    while True:
        calls.append((yield from _read_json_call(cursor, tools, announced)))
        yield from cursor.accept(";")
        if not (yield from cursor.next_is("{")):
            break
    if not announced:
        yield from _expect_line_end(cursor)
    return calls


def _read_granite(cursor: Cursor, tools: Tools) -> Reading[list[ToolCall]]:
    """It is told to write the special token, and 3.1 often spells the other opener or none."""
    announced = (yield from cursor.accept("<|tool_call|>")) or (yield from cursor.accept("<tool_call>"))
    calls = yield from _read_list(cursor, tools, announced)
    if not announced:
        yield from _expect_line_end(cursor)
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
    return [ToolCall(name.strip(), (yield from _read_object(cursor, level=1)))]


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
