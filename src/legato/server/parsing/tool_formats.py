"""The ways in which models write a tool call."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from legato.server.parsing.cursor import Cursor, MalformedError, Reading, load_json

Tools = Mapping[str, Mapping[str, Any]]  # by name, the JSON schema of each tool's arguments

_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}  # as Jinja writes them


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class ToolFormat:
    read: Callable[[Cursor, Tools], Reading[list[ToolCall]]]  # what follows an opener
    openers: tuple[str, ...] = ()
    closers: tuple[str, ...] = ()
    may_open_bare: bool = False  # a reply may begin with its calls, and no opener


def _read_json_call(cursor: Cursor, tools: Tools) -> Reading[ToolCall]:
    call = yield from cursor.read_object()
    name, arguments = call.get("name"), call.get("arguments", call.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = load_json(arguments)
    if not isinstance(name, str) or name not in tools or not isinstance(arguments, dict):
        raise MalformedError
    return ToolCall(name, arguments)


def _read_hermes(cursor: Cursor, tools: Tools) -> Reading[list[ToolCall]]:
    """<tool_call>{"name": "f", "arguments": {...}}</tool_call>"""
    call = yield from _read_json_call(cursor, tools)
    yield from cursor.accept("</tool_call>")
    return [call]


def _read_llama3(cursor: Cursor, tools: Tools) -> Reading[list[ToolCall]]:
    """{"name": "f", "parameters": {...}}; {"name": "g", ...}"""
    calls = [(yield from _read_json_call(cursor, tools))]
    while True:
        yield from cursor.accept(";")
        yield from cursor.skip_space()
        if not (yield from cursor.sees("{")):
            return calls
        calls.append((yield from _read_json_call(cursor, tools)))


def _read_list(cursor: Cursor, tools: Tools) -> Reading[list[ToolCall]]:
    """[{"name": "f", "arguments": {...}}, ...]"""
    yield from cursor.expect("[")
    calls = [(yield from _read_json_call(cursor, tools))]
    while (yield from cursor.accept(",")):
        calls.append((yield from _read_json_call(cursor, tools)))
    yield from cursor.expect("]")
    return calls


def _read_qwen_xml(cursor: Cursor, tools: Tools) -> Reading[list[ToolCall]]:
    """<tool_call><function=f><parameter=x>1</parameter></function></tool_call>"""
    yield from cursor.expect("<function=")
    name = yield from cursor.read_until(">")
    if name not in tools:
        raise MalformedError
    arguments = {}
    while (yield from cursor.accept("<parameter=")):
        key = yield from cursor.read_until(">")
        text = yield from cursor.read_until("</parameter>")
        arguments[key] = _typed(text.removeprefix("\n").removesuffix("\n"), _types(tools[name], key))
    yield from cursor.expect("</function>")
    yield from cursor.accept("</tool_call>")
    return [ToolCall(name, arguments)]


def _types(parameters: Mapping[str, Any], key: str) -> list[object]:
    match parameters.get("properties"):
        case dict(properties):
            return _declared_types(properties.get(key))
    return []


def _declared_types(schema: object) -> list[object]:
    match schema:
        case {"type": list(names)}:
            return names
        case {"type": name}:
            return [name]
        case {"anyOf": list(options)} | {"oneOf": list(options)}:
            return [name for option in options for name in _declared_types(option)]
    return []


def _typed(text: str, types: list[object]) -> Any:
    """XML has no quotes, so only the schema can tell the string "1" from the number."""
    try:
        value = _PYTHON_CONSTANTS[text] if text in _PYTHON_CONSTANTS else load_json(text)
    except MalformedError:
        return text
    return value if "string" not in types or (value is None and "null" in types) else text


TOOL_FORMATS = {
    "hermes": ToolFormat(_read_hermes, ("<tool_call>",), ("</tool_call>",)),
    "qwen3_xml": ToolFormat(_read_qwen_xml, ("<tool_call>",), ("</tool_call>",)),
    "llama3_json": ToolFormat(_read_llama3, ("<|python_tag|>",), may_open_bare=True),
    # Granite is told to write the special token, and 3.1 often spells the other opener or none.
    "granite": ToolFormat(_read_list, ("<|tool_call|>", "<tool_call>"), may_open_bare=True),
}
BARE_LIST = ToolFormat(_read_list, may_open_bare=True)  # what structured output makes any model write
