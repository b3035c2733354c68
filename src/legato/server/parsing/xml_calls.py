"""Qwen's XML: <tool_call><function=f><parameter=a>1</parameter></function></tool_call>.

It has no escapes, so a string may hold any of its tags, and only what follows a tag can tell what it is.
"""

import json
import math
import re
from collections.abc import Container, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from legato.engine.prompts.messages import ToolCall
from legato.server.parsing.cursor import Cursor, MalformedError, Reading
from legato.server.parsing.parameters import UNKNOWN_TOOL, Parameters, Tools
from legato.server.parsing.values import load_value, read_json

_CLOSER = "</parameter>"
_TAGS = ("<function=", "</function>", "<parameter=", _CLOSER, "</tool_call>")
_NAME = re.compile(r"[^<>\n]*")
# As templates write it. A string that holds this cannot be told from two calls, so it settles the first.
_BETWEEN_CALLS = "\n</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function="


class _End(NamedTuple):
    value: int
    tag: int  # where the next parameter starts, or what closes the call

    @property
    def closed(self) -> bool:
        """Whether </parameter> stands between the two."""
        return self.value < self.tag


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
    parameters = tools.get(name, UNKNOWN_TOOL)  # read to its end, so that no call in its values is made
    arguments = (yield from read_json(cursor, level=1)) if (yield from cursor.next_is("{")) else {}
    while (yield from cursor.accept("<parameter=")):
        key = yield from cursor.read_run(_NAME)
        yield from cursor.expect(">")
        arguments[key] = None  # it is in use from here on
        arguments[key] = yield from _read_value(cursor, key, parameters, arguments)
    closed = yield from cursor.accept("</function>")
    if not (yield from cursor.accept("</tool_call>")) and not closed:
        raise MalformedError
    return [ToolCall(name, arguments)]


def _read_value(cursor: Cursor, key: str, parameters: Parameters, used: Container[str]) -> Reading[Any]:
    start, parameter = cursor.at, parameters[key]
    search = _EndSearch(cursor, parameters, used, inline=(yield from cursor.peek()) not in ("\r", "\n"))
    literal, literal_end = None, start
    may_be_string = "string" in parameter.types
    brackets = "[{" if may_be_string else "[{("  # a string's parentheses make no tuple
    if parameter.types != {"string"} and (yield from cursor.next_is(*brackets)):
        with suppress(MalformedError):
            literal, literal_end = (yield from read_json(cursor, level=2, python=True)), cursor.at
    end = yield from search.run(may_hold_tags=may_be_string)
    cursor.back_to(end.tag)
    text = _without_layout(cursor.between(start, end.value))
    if literal is not None and not cursor.between(literal_end, end.value).strip():
        return parameter.choose(text, literal)
    try:
        return parameter.choose(text, load_value(text, loosely=not may_be_string))
    except MalformedError:
        return text


def _without_layout(text: str) -> str:
    """The line breaks that put a value's tags on lines of their own, and the closing tag's indent."""
    line_break = "\r\n" if text.startswith("\r\n") else "\n"
    text = text.removeprefix(line_break)
    before, found, indent = text.rpartition(line_break)
    return before if found and not indent.strip(" \t") else text


class _EndSearch:
    """A string ends where a new parameter opens, or else at the last closing tags that are not its own.

    Tags that are out of place, or that close a call which the string shows, count only if the reply ends
    with nothing better. So a call that is cut short is never made with a part of its value.
    """

    def __init__(self, cursor: Cursor, parameters: Parameters, used: Container[str], inline: bool) -> None:
        self._cursor, self._parameters, self._used = cursor, parameters, used
        self._inline = inline  # the value starts on its tag's line, so other tags need no line of their own
        self._left_open = True  # no </parameter> has come
        self._shown = 0  # the calls that have begun in the string and not ended
        self._best: _End | None = None
        self._doubtful: _End | None = None

    def run(self, may_hold_tags: bool) -> Reading[_End]:
        cursor, closer = self._cursor, None
        while tag := (yield from cursor.find(_TAGS, limit=self._limit())):
            at = cursor.at
            cursor.at += len(tag)
            if tag == _CLOSER:
                closer, self._left_open = at, False
                continue
            end = _End(at, at)
            if closer is not None and not cursor.between(closer + len(_CLOSER), at).strip():
                end = _End(closer, at)
            closer = None
            if (end.closed and not may_hold_tags) or (yield from self._settles(tag, end)):
                return end
        if self._best is None:
            raise MalformedError
        cursor.lookahead_left -= int(min(cursor.at, self._limit())) - self._best.tag
        return self._best

    def _limit(self) -> float:
        return self._best.tag + self._cursor.lookahead_left if self._best else math.inf

    def _settles(self, tag: str, end: _End) -> Reading[bool]:
        cursor = self._cursor
        if tag == "<parameter=":
            return (yield from self._opens_parameter(end))
        if tag == "<function=":
            yield from cursor.read_run(_NAME)
            if (yield from cursor.accept(">")):
                self._shown += yield from cursor.next_is("<parameter=", "</function>", "{")
            return False
        return (tag == "</function>" or end.closed) and (yield from self._closes_call(tag, end))

    def _opens_parameter(self, end: _End) -> Reading[bool]:
        cursor, parameters = self._cursor, self._parameters
        if self._shown and (self._best or self._doubtful):
            return False  # it belongs to what may be the next call
        name = yield from cursor.read_run(_NAME)
        known = name in parameters.declared or (end.closed and parameters.allows_others)
        space = cursor.between(end.value if end.closed else end.tag - 1, end.tag)
        placed = "\n" in space or (end.closed and self._inline)
        return placed and known and name not in self._used and (yield from cursor.sees(">"))

    def _closes_call(self, tag: str, end: _End) -> Reading[bool]:
        cursor = self._cursor
        wrapped = tag == "</tool_call>" or (yield from cursor.accept("</tool_call>"))
        placed = "\n" in cursor.between(end.value - 1, end.tag) or self._inline
        if self._shown:
            self._shown -= 1
        elif placed and (end.closed or (self._left_open and wrapped and not self._best)):
            self._best = end
            read = cursor.between(end.value - 1, cursor.at)
            return _BETWEEN_CALLS.startswith(read) and (yield from cursor.sees(_BETWEEN_CALLS[len(read) :]))
        if not self._best and (end.closed or self._left_open):
            if (yield from cursor.next_is("")):
                if self._doubtful and cursor.at - self._doubtful.tag > cursor.lookahead_left:
                    raise MalformedError
                self._best = self._doubtful or end
            elif self._inline or (yield from cursor.sees("\n")):
                before_call = yield from cursor.next_is("<tool_call>", "<function=")
                self._doubtful = self._doubtful or (end if before_call else None)
        return False
