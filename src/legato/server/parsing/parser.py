"""Splits one choice's text into reasoning, content and tool calls."""

from dataclasses import dataclass, field
from enum import Enum, auto

from legato.server.parsing.cursor import Cursor, MalformedError, Reading
from legato.server.parsing.tool_formats import ToolCall, ToolFormat, Tools

THINK_OPENER, THINK_CLOSER = "<think>", "</think>"


class Thinking(Enum):
    NEVER = auto()
    MAYBE = auto()  # if the reply opens with it
    BEGUN = auto()  # the prompt has opened it


@dataclass(slots=True)
class Parsed:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """Text passes as soon as it cannot be a marker. A call comes whole, or as content if it is malformed."""

    def __init__(self, thinking: Thinking, tool_format: ToolFormat | None, tools: Tools) -> None:
        self._tools = tools
        self._cursor = Cursor()
        self._parsed = Parsed()
        self._reading = self._read(thinking, tool_format)

    def feed(self, text: str, last: bool = False) -> Parsed:
        """What `text` adds to the reply."""
        self._cursor.text += text
        self._cursor.ended = last
        self._parsed = Parsed()
        next(self._reading, None)
        return self._parsed

    def _read(self, thinking: Thinking, tool_format: ToolFormat | None) -> Reading[None]:
        cursor = self._cursor
        if thinking is not Thinking.NEVER:
            opened = yield from cursor.accept(THINK_OPENER)
            if opened or thinking is Thinking.BEGUN:
                yield from self._read_thought()
        if tool_format is None:
            yield from cursor.pass_on(self._add_content, ())
            return
        if tool_format.may_open_bare:
            yield from self._read_calls(tool_format, opener="")
        while opener := (yield from cursor.pass_on(self._add_content, tool_format.openers)):
            yield from self._read_calls(tool_format, opener)

    def _read_thought(self) -> Reading[None]:
        yield from self._cursor.skip_space()
        yield from self._cursor.pass_on(self._add_reasoning, (THINK_CLOSER,))
        yield from self._cursor.accept(THINK_CLOSER)
        yield from self._cursor.skip_space()

    def _read_calls(self, tool_format: ToolFormat, opener: str) -> Reading[None]:
        cursor = self._cursor
        start = cursor.at
        if opener:
            yield from cursor.expect(opener)
        body = cursor.at
        try:
            calls = yield from tool_format.read(cursor, self._tools)
        except MalformedError:
            self._add_content(cursor.text[start:body])
            cursor.at = body
        else:
            self._parsed.calls += calls
            yield from cursor.skip_space()

    def _add_reasoning(self, text: str) -> None:
        self._parsed.reasoning += text

    def _add_content(self, text: str) -> None:
        self._parsed.content += text
