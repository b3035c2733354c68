"""Qwen's XML: <tool_call><function=f><parameter=a>1</parameter></function></tool_call>.

It has no escapes, so a string may hold any of its tags, and only what follows a tag can tell what it is.
"""

import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from legato.engine.schema import Schema
from legato.server.parsing.cursor import Cursor, MalformedError, Reading
from legato.server.parsing.parameters import Parameters, ToolCall, Tools
from legato.server.parsing.values import load_scalar, read_json

_TAGS = ("<function=", "</function>", "<parameter=", "</parameter>", "</tool_call>")
_NAME = re.compile(r"[^<>\n]*")
_BETWEEN_CALLS = "\n</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function="  # as templates write it
_UNKNOWN = Parameters(Schema(True))


class _End(NamedTuple):
    value: int
    next_tag: int  # the next parameter's, or the one that closes the call


def write_xml(calls: Sequence[ToolCall]) -> str:
    return "\n".join(map(_write_call, calls))


def _write_call(call: ToolCall) -> str:
    lines = ["<tool_call>", f"<function={call.name}>"]
    for name, value in call.arguments.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        lines += f"<parameter={name}>", text, "</parameter>"
    return "\n".join([*lines, "</function>", "</tool_call>"])


def read_xml(cursor: Cursor, tools: Tools) -> Reading[list[ToolCall]]:
    yield from cursor.accept("<tool_call>")
    yield from cursor.expect("<function=")
    name = yield from cursor.read_run(_NAME)
    yield from cursor.expect(">")
    parameters = tools.get(name, _UNKNOWN)  # read to its end, so that no call in its values is made
    arguments = (yield from read_json(cursor)) if (yield from cursor.next_is("{")) else {}
    while (yield from cursor.accept("<parameter=")):
        key = yield from cursor.read_run(_NAME)
        yield from cursor.expect(">")
        arguments[key] = None  # it is in use from here on
        arguments[key] = yield from _read_value(cursor, key, parameters, arguments)
    closed = yield from cursor.accept("</function>")
    if not (yield from cursor.accept("</tool_call>")) and not closed:
        raise MalformedError
    return [ToolCall(name, arguments)]


def _read_value(cursor: Cursor, key: str, parameters: Parameters, used: dict[str, Any]) -> Reading[Any]:
    start, parameter = cursor.at, parameters[key]
    literal, literal_end = None, start
    if parameter.types != {"string"} and (yield from cursor.next_is("[", "{")):
        with suppress(MalformedError):
            literal, literal_end = (yield from read_json(cursor, python=True)), cursor.at
    end = yield from _find_end(cursor, start, "string" in parameter.types, parameters, used)
    cursor.back_to(end.next_tag)
    text = cursor.between(start, end.value).removeprefix("\n").removesuffix("\n")
    if literal is not None and not cursor.between(literal_end, end.value).strip():
        return parameter.choose(text, literal)
    try:
        return parameter.choose(text, load_scalar(text))
    except MalformedError:
        return text


def _find_end(
    cursor: Cursor, start: int, is_string: bool, parameters: Parameters, used: dict[str, Any]
) -> Reading[_End]:
    """A string ends where a new parameter opens, or else at the last closing tags that no call in it opened.

    Tags that are out of place, or seem to close a call in the string, count only if nothing else ends it.
    """
    best: _End | None = None
    doubtful: _End | None = None
    limit = math.inf
    depth = 0  # of the calls that the string shows
    closer: int | None = None  # where the tag before this one starts, if it is </parameter>
    left_open = True
    while tag := (yield from cursor.find(_TAGS, limit=limit)):
        at = cursor.at
        cursor.at += len(tag)
        closed = closer is not None and not cursor.between(closer + len("</parameter>"), at).strip()
        here = _End(closer if closer is not None and closed else at, at)
        closer = at if tag == "</parameter>" else None
        if closed and not is_string and tag != "</parameter>":
            return here
        lead = cursor.between(here.value - 1, at)
        inline = cursor.between(start, start + 1) != "\n"

        if tag == "</parameter>":
            left_open = False
        elif tag == "<function=":
            yield from cursor.read_run(_NAME)
            depth += (yield from cursor.accept(">")) and (
                yield from cursor.next_is("<parameter=", "</function>", "{")
            )
        elif tag == "<parameter=":
            name = yield from cursor.read_run(_NAME)
            known = name in parameters.declared or (closed and parameters.allows_others)
            placed = "\n" in lead[closed:] or (closed and inline)
            if (
                placed
                and known
                and name not in used
                and not (depth and (best or doubtful))
                and (yield from cursor.sees(">"))
            ):
                return here
        elif tag == "</function>" or closed:
            wrapped = tag == "</tool_call>" or (yield from cursor.accept("</tool_call>"))
            if depth:
                depth -= 1
            elif (
                ("\n" in lead or inline) if closed else (left_open and wrapped and lead == "\n" and not best)
            ):
                best, limit = here, at + cursor.lookahead_left
                read = cursor.between(here.value - 1, cursor.at)
                if _BETWEEN_CALLS.startswith(read) and (yield from cursor.sees(_BETWEEN_CALLS[len(read) :])):
                    return here
            if best or not (closed or left_open):
                continue
            if (yield from cursor.next_is("")):
                best = doubtful or here
                if cursor.at - best.next_tag > cursor.lookahead_left and doubtful:
                    raise MalformedError
            elif not doubtful and (yield from cursor.next_is("<tool_call>", "<function=")):
                doubtful = here
    if best is None:
        raise MalformedError
    cursor.lookahead_left = max(0, cursor.lookahead_left - int(min(cursor.at, limit) - best.next_tag))
    return best
